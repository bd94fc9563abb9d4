"""What a launcher is. Waiting, retrying and diagnosing are written once, above it."""

import re
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol, runtime_checkable

from trainlane import console
from trainlane.settings import Settings
from trainlane.workspace import AttemptFolder, RunFolder
from trainlane.workspace.files import key_of
from trainlane.workspace.records import Failure, JobSpec, Outcome, Record


@dataclass(frozen=True)
class LaunchJob:
    """One attempt, as a launcher submits it."""

    name: str
    settings: Settings
    folder: AttemptFolder
    avoided: tuple[str, ...] = ()  # machines
    machine: str = ""  # the only one that can mount the workspace
    is_placeholder: bool = False  # it only shows that a node can be had, and ends at once


def job_for(folder: AttemptFolder, settings: Settings) -> LaunchJob:
    """Its name is DNS-1035, and short enough for the suffixes of its pods. The hash keeps like names apart."""
    run, cluster = folder.run.name, settings.cluster
    slug = re.sub(r"[^a-z0-9]+", "-", run.lower())[:22].strip("-")
    slug = slug if slug[:1].isalpha() else f"run-{slug}"[:22].strip("-")
    return LaunchJob(f"{slug}-{key_of(run, cluster.volume, cluster.volume_path)[:8]}-{folder.name}", settings, folder)


def for_cluster(settings: Settings, *, quiet: bool = False) -> Settings:
    """A cluster's GPUs cost money, so they are never taken unasked."""
    cluster = settings.cluster
    if cluster.accelerator == "auto" and not quiet:
        console.note("the nodes get no GPUs; set cluster.accelerator to nvidia or amd for that")
    accelerator = cluster.accelerator if cluster.has_gpus else "cpu"
    return settings.replace(cluster={"accelerator": accelerator, "procs_per_node": cluster.processes})


def is_same_work(stored: JobSpec | None, wanted: JobSpec) -> bool:
    """By the settings' meaning, since an earlier release's job lacks those that have been added."""
    if stored is None:
        return False
    stored = stored.as_asked()
    aside = {name: getattr(wanted, name) for name in ("settings", "hangs", "then_evaluate", "then_score")}
    is_alike = stored.model_copy(update=aside) == wanted
    return is_alike and Settings.model_validate(stored.settings) == Settings.model_validate(wanted.settings)


@dataclass(frozen=True)
class NodeStatus:
    state: Literal["waiting", "running", "succeeded", "failed"]
    failure: Failure | None = None  # what the scheduler knows of a failed node
    machine: str = ""  # once it has one, where the scheduler can be told to avoid machines


@dataclass(frozen=True)
class Waiting:
    """Why a job has not started. A queue's time does not count against the start deadline."""

    reason: str
    is_queued: bool = False
    certain_after: float | None = None  # seconds for which this must last to be a failure
    detail: str = ""  # may change while the reason lasts
    is_for_a_machine: bool = False

    def __str__(self) -> str:
        return self.reason + (f" ({self.detail})" if self.detail else "")


@dataclass(frozen=True)
class JobStatus:
    nodes: list[NodeStatus]
    waiting: list[Waiting] = field(default_factory=list)
    failure: Failure | None = None  # of the job as a whole
    is_suspended: bool = False  # by its queue, which will start it again


class Unreachable(Exception):
    """The scheduler did not answer this time. The job may be fine."""


class Scheduler(Protocol):
    """What following and restarting need."""

    name: str
    poll_seconds: float

    def submit(self, job: LaunchJob) -> None:
        """Start the job. Doing so twice starts it once."""

    def status(self, job: LaunchJob) -> JobStatus | None:
        """None when nothing of the job is left."""

    def logs(self, job: LaunchJob, node: int) -> str:
        """A node's output as the scheduler has it, for nodes that could not write to the workspace."""

    def cancel(self, job: LaunchJob) -> None:
        """Send the nodes SIGTERM and have the job removed. Does not wait."""


@runtime_checkable
class PodScheduler(Scheduler, Protocol):
    """A scheduler that may take the follower's own place away, and that gives out nodes one by one."""

    def is_evicting_us(self) -> bool:
        """After SIGTERM: whether this process is to go, and not the run. There is about a second to act."""

    def disown(self, job: LaunchJob) -> None:
        """Let the job outlast the pipeline run."""

    def has_spare_node(self, job: LaunchJob) -> bool:
        """Whether one more node like the job's can be had. The question stands until the job is cancelled."""


class Planner(Protocol):
    def resolve(self, settings: Settings, run: RunFolder) -> Settings:
        """Fill in what the settings leave to the launcher. Raise what submitting would, without starting anything."""

    def render(self, job: LaunchJob) -> str:
        """What would be submitted. Contacts nothing."""


class Launcher(Planner, Scheduler, Protocol):
    """Starts nodes that the calling step follows."""


@runtime_checkable
class Delegate(Planner, Protocol):
    """A launcher whose job follows and restarts its own nodes, and so outlasts the command that submitted it."""

    def submit_and_wait(self, run: RunFolder, spec: JobSpec) -> tuple[AttemptFolder, Outcome]:
        """Submit the stage, or attach to it. Gives the attempt that finished."""

    def awaits_follower(self, run: RunFolder) -> bool:
        """Whether the run has a job to follow, or a success to collect."""

    def admit(self, run: RunFolder, settings: Settings) -> None:
        """Raise if the run still has a job with other settings, whose checkpoints would pass for those of these."""

    def stop(self, run: RunFolder) -> None:
        """Have the run's job save and end, or leave the queue, and wait for that."""

    def shards_in_a_job(self, settings: Settings) -> bool: ...

    def shard(self, folder: Path, settings: Settings, spec: Record, command: list[str]) -> None:
        """Save `spec` as the folder's `job.json` and run the command as a job, or attach to it. Waits for its end."""

    def inside(self, folder: Path) -> AbstractContextManager[None]:
        """Wraps the work of that command, so that its errors reach whoever follows the job."""
