"""Settles where a run's nodes go: the launcher, the accelerator and the number of processes."""

from trainlane import console, host
from trainlane.errors import InputError
from trainlane.launch.base import job_for
from trainlane.launch.choose import launcher_for, launcher_name
from trainlane.launch.follow import retry
from trainlane.launch.kubernetes import here
from trainlane.node.cgroup import Cgroup
from trainlane.settings import Settings, limits
from trainlane.tasks.ask import ask
from trainlane.workspace import RunFolder

_MAX_LOCAL_PROCESSES = 256
_PROCESS_BYTES = 300 * 10**6  # less than torch takes to import


def place(settings: Settings, run: RunFolder) -> Settings:
    """A job that the cluster would refuse is found here, before anything is downloaded."""
    settings = settings.replace(cluster={"launcher": launcher_name(settings)})
    if settings.cluster.launcher == "local":
        _check_room(settings)
        settings = _fit_to_machine(settings)
        limits.check(settings)
        return settings
    if settings.cluster.accelerator == "auto":
        console.note("the nodes get no GPUs; set cluster.accelerator to nvidia or amd for that")
    settings = for_cluster(settings)
    if settings.cluster.on_kubernetes:
        settings = here.inherit(settings, run.workspace.root)
    launcher, job = launcher_for(settings), job_for(run.attempt("train-1"), settings)
    retry(lambda: launcher.check(job), 60)
    return settings


def for_cluster(settings: Settings) -> Settings:
    """A cluster's GPUs cost money, so they are never taken unasked."""
    cluster = settings.cluster
    accelerator = cluster.accelerator if cluster.has_gpus else "cpu"
    return settings.replace(cluster={"accelerator": accelerator, "procs_per_node": cluster.processes})


def _check_room(settings: Settings) -> None:
    cluster, memory = settings.cluster, Cgroup().memory_limit()
    needed = (cluster.nodes + cluster.world_size) * _PROCESS_BYTES
    if cluster.world_size > _MAX_LOCAL_PROCESSES or (cluster.world_size > 2 and needed > memory):
        raise InputError(
            f"This machine cannot run {cluster.world_size:,} processes: the limit is {_MAX_LOCAL_PROCESSES}, and "
            f"they need over {console.size(needed)} of its {console.size(memory)}. Lower cluster.nodes or "
            "cluster.procs_per_node, or set cluster.launcher for a cluster."
        )


def _fit_to_machine(settings: Settings) -> Settings:
    cluster = settings.cluster
    accelerator: str = cluster.accelerator
    processes = cluster.procs_per_node or 1
    if accelerator != "cpu":
        kind, count = ask("gpus") if host.has_gpu_driver() else ("", 0)
        processes = cluster.procs_per_node or max(count // cluster.nodes, 1)
        needed = cluster.nodes * processes
        found = f"{console.count(count, f'{kind} GPU'.strip())} for {console.count(needed, 'process', 'processes')}"
        if count >= needed and accelerator in ("auto", kind):
            accelerator = kind
        elif accelerator != "auto":
            raise InputError(f"cluster.accelerator is {accelerator}, but this machine has {found}.")
        else:
            accelerator = "cpu"
            if count:
                console.warn(f"training on the CPU, as this machine has {found}; lower cluster.nodes to use them")
    return settings.replace(cluster={"accelerator": accelerator, "procs_per_node": processes})
