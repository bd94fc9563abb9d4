"""The launchers by name. Nothing outside `launch` imports one directly."""

import functools
from collections.abc import Callable

from trainlane import console
from trainlane.errors import TrainlaneError
from trainlane.launch.base import Delegate, Launcher
from trainlane.launch.follow import retry
from trainlane.launch.kubernetes import here
from trainlane.launch.kubernetes.api import Api
from trainlane.launch.kubernetes.launcher import KubernetesLauncher, NotQueued
from trainlane.launch.kubernetes.pytorchjob import PyTorchJob
from trainlane.launch.kubernetes.trainjob import TrainJob
from trainlane.launch.local import LocalLauncher
from trainlane.launch.slurm.launcher import SlurmLauncher
from trainlane.settings import Settings
from trainlane.workspace import RunFolder

LAUNCHERS: dict[str, Callable[[Settings], Launcher]] = {
    "local": lambda _: LocalLauncher(),
    "pytorchjob": lambda settings: KubernetesLauncher(PyTorchJob(), settings.cluster.namespace),
    "trainjob": lambda settings: KubernetesLauncher(TrainJob(), settings.cluster.namespace),
}
DELEGATES: dict[str, Delegate] = {"slurm": SlurmLauncher()}


def launcher_name(settings: Settings) -> str:
    if settings.cluster.launcher != "auto":
        return settings.cluster.launcher
    if not here.is_step():
        return "local"
    api = Api()
    for kind in (PyTorchJob, TrainJob):
        if retry(functools.partial(api.serves, kind.version, kind.plural), 60):
            return kind.kind.lower()
    raise TrainlaneError(
        f"This cluster has no PyTorchJob and no TrainJob. Install {PyTorchJob.operator}, or {TrainJob.operator}."
    )


def launcher_for(settings: Settings) -> Launcher | Delegate:
    name = launcher_name(settings)
    return DELEGATES.get(name) or LAUNCHERS[name](settings)


def resolve(settings: Settings, run: RunFolder) -> Settings:
    """Settle the launcher, the accelerator and the number of processes, and raise if the job would be refused."""
    chosen = settings.replace(cluster={"launcher": launcher_name(settings)})
    try:
        return launcher_for(chosen).resolve(chosen, run)
    except NotQueued:
        may_change = settings.cluster.launcher == "auto" and chosen.cluster.launcher == "pytorchjob"
        if not (may_change and retry(lambda: Api().serves(TrainJob.version, TrainJob.plural), 60)):
            raise
    console.note("Kueue does not manage PyTorchJobs here, so the job is a TrainJob")
    return resolve(settings.replace(cluster={"launcher": "trainjob"}), run)
