"""Which launcher the settings ask for."""

from trainlane.launch.base import Delegate, Launcher
from trainlane.launch.kubernetes import here, kinds
from trainlane.launch.local import LocalLauncher
from trainlane.launch.slurm.launcher import SlurmLauncher
from trainlane.settings import Settings


def launcher_name(settings: Settings) -> str:
    if settings.cluster.launcher != "auto":
        return settings.cluster.launcher
    return kinds.offered() if here.is_step() else "local"


def launcher_for(settings: Settings) -> Launcher | Delegate:
    name = launcher_name(settings)
    if name == "local":
        return LocalLauncher()
    if name == "slurm":
        return SlurmLauncher()
    return kinds.launcher(name, settings.cluster.namespace)
