"""Follows a stage from inside its allocation, and asks for another allocation when this one must end."""

import contextlib
import signal
import time
from pathlib import Path
from typing import NoReturn

from trainlane import console, host
from trainlane.errors import Interrupted, TrainlaneError
from trainlane.launch.follow import retry
from trainlane.launch.restarts import Preempted, run_job
from trainlane.launch.slurm import commands
from trainlane.launch.slurm.batch import BatchJob
from trainlane.launch.slurm.steps import StepLauncher
from trainlane.workspace import RunFolder
from trainlane.workspace.records import JobSpec, Record

_FRUITLESS_LIMIT = 3
_REQUEUE_SECONDS = 60


class Allocations(Record):
    """How many of a job's allocations in a row have ended with nothing saved."""

    job: str
    fruitless: int


def keep(job: BatchJob, script: Path) -> None:
    run, launcher = RunFolder(job.folder.parent.parent), StepLauncher(script)
    with (
        host.on_signals(lambda _: setattr(launcher, "is_near_limit", True), signal.SIGUSR1),
        contextlib.closing(launcher),
        job.inside(),
    ):
        saved = _saved(run)
        try:
            run_job(launcher, run, JobSpec.load(job.spec), outlasts_preemption=False)
        except Preempted as preempted:
            count_allocation(job, has_saved=_saved(run) != saved)
            console.note(f"{preempted} Requeueing Slurm job {job.id}.")
            _requeue(job)


def _saved(run: RunFolder) -> dict[Path, int]:
    """By the files' times, as a user's script names its checkpoints as it likes."""
    return {path: path.stat().st_mtime_ns for path in run.checkpoints.rglob("*") if path.is_file()}


def count_allocation(job: BatchJob, *, has_saved: bool) -> None:
    """Work that does not fit between two checkpoints would be requeued until the project's hours are gone."""
    path = job.folder / "allocations.json"
    earlier = Allocations.peek(path)
    fruitless = 0 if has_saved else 1 + (earlier.fruitless if earlier and earlier.job == job.id else 0)
    Allocations(job=job.id, fruitless=fruitless).save(path)
    if fruitless >= _FRUITLESS_LIMIT:
        raise TrainlaneError(
            f"{fruitless} allocations in a row ended with nothing new in the run's checkpoints folder. "
            "Raise slurm.time, or cluster.grace_seconds if saving takes longer."
        )


def _requeue(job: BatchJob) -> NoReturn:
    # From here Slurm's SIGTERM is the expected answer, and must not leave an ending.
    with contextlib.suppress(Interrupted):
        try:
            # To the nodes `scancel` looks like pre-emption. "Incomplete" leaves a cancelled job as it is.
            retry(lambda: commands.call("scontrol", "requeue", "Incomplete", job.id), _REQUEUE_SECONDS)
        except commands.CommandRefused as refusal:
            raise TrainlaneError(f"The job has saved, but cannot requeue. {refusal}", "Run it again.") from None
        time.sleep(_REQUEUE_SECONDS)
    raise SystemExit(1)
