"""Which launcher the settings ask for."""

from trainlane.launch.base import Launcher
from trainlane.launch.kubernetes import here
from trainlane.launch.kubernetes.launcher import KubernetesLauncher
from trainlane.launch.kubernetes.pytorchjob import PyTorchJob
from trainlane.launch.local import LocalLauncher
from trainlane.settings import Settings


def launcher_name(settings: Settings) -> str:
    if settings.cluster.launcher != "auto":
        return settings.cluster.launcher
    return "pytorchjob" if here.is_step() else "local"


def launcher_for(settings: Settings) -> Launcher:
    if launcher_name(settings) == "local":
        return LocalLauncher()
    return KubernetesLauncher(PyTorchJob(), settings.cluster.namespace)
