"""Runs a stage as a job, and as a fresh job after each failure that a restart can cure.

Ranks that restart one by one miss each other at the rendezvous, so the whole group is always replaced.
"""

import contextlib
import time

from trainlane import console
from trainlane.errors import Evicted, Interrupted, TrainlaneError
from trainlane.launch import attempts, diagnose, halving, interim, lease
from trainlane.launch.attempts import close_attempt
from trainlane.launch.base import Delegate, LaunchJob, Scheduler
from trainlane.launch.follow import Follower, retry
from trainlane.launch.placement import Placement
from trainlane.settings import Settings
from trainlane.workspace import AttemptFolder, RunFolder
from trainlane.workspace.records import Failure, JobSpec, Outcome

_OPERATOR_TIMEOUT = 200  # seconds that a PyTorchJob's workers wait for their master
_MOST_DOUBLINGS = 4  # of the timeouts, however many hangs a run meets in its weeks


class Preempted(Exception):
    """The nodes were asked to stop, and the caller has said that it cannot outlast them."""


class _Budget:
    """Which failures are worth a restart."""

    def __init__(self, run: RunFolder, settings: Settings, spec: JobSpec, *, outlasts_preemption: bool) -> None:
        self._run, self._settings, self._spec, self._outlasts_preemption = run, settings, spec, outlasts_preemption
        self._failures: list[Failure] = []
        self._saved = max(run.checkpoint_steps(), default=0)
        self._restarts = self._waited = 0  # since the last new checkpoint

    @property
    def hangs(self) -> int:
        return min(sum(failure.cause == "hang" for failure in self._failures), _MOST_DOUBLINGS)

    def spend(self, job: LaunchJob, failure: Failure) -> tuple[str, float]:
        """Gives the plan, and the seconds to wait first. Raises where the run is to end."""
        cluster = self._settings.cluster
        if (saved := max(self._run.checkpoint_steps(), default=0)) > self._saved:
            self._saved, self._restarts, self._waited = saved, 0, 0
        if failure.cause in diagnose.PERMANENT:
            raise diagnose.as_error(job, failure)
        if failure.cause == "error" and any(_is_same(failure, earlier) for earlier in self._failures):
            raise diagnose.as_error(job, failure, "The same error came twice, so another restart would not help.")
        if failure.cause == "preempted":
            if not self._outlasts_preemption:
                raise Preempted(diagnose.describe(failure))
            return "Restarting; pre-emption does not count as a failure", 1
        if failure.cause == "gpu-memory":
            if interim.remaining(self._run, self._spec).stage == JobSpec.load(job.folder.spec).stage:
                raise diagnose.as_error(job, failure, halving.why_not(self._settings, failure))
            return "Evaluating in a job of its own, where training has left nothing on the GPU", 1
        if failure.cause == "unstarted":
            self._waited += _OPERATOR_TIMEOUT
            if self._waited > cluster.start_seconds:
                raise diagnose.as_error(job, failure, "cluster.start_seconds is used up.")
            return "Submitting it again", 1
        self._failures.append(failure)
        self._restarts += 1
        if self._restarts > (limit := cluster.max_restarts):
            raise diagnose.as_error(job, failure, f"cluster.max_restarts={limit} is used up." if limit else "")
        return f"Restart {self._restarts} of {limit}", min(3 ** (self._restarts - 1), 300)


def run_job(
    launcher: Scheduler | Delegate, run: RunFolder, spec: JobSpec, *, outlasts_preemption: bool = True
) -> tuple[AttemptFolder, Outcome]:
    if isinstance(launcher, Delegate):
        return launcher.submit_and_wait(run, spec)
    settings = Settings.model_validate(spec.settings)
    job = attempts.left_open(launcher, run, settings, spec)
    if job and attempts.has_finished(job):
        return _collect(launcher, job)
    budget = _Budget(run, settings, spec, outlasts_preemption=outlasts_preemption)
    placement = Placement(run, settings, (job.settings if job else settings).cluster.nodes)
    kept: LaunchJob | None = None
    while True:
        if job is None:
            work = placement.sized(interim.remaining(run, spec)).model_copy(update={"hangs": budget.hangs})
            job = attempts.new_job(launcher, run, placement.settings, work, kept)
        job = placement.placed(job)
        follower = Follower(launcher, job, kept.folder if kept else None)
        try:
            failure = follower.run()
        except Evicted:
            raise
        except Exception as error:
            close_attempt(run, Failure(cause="fatal", message=str(error)))
            raise
        is_halved = close_attempt(run, failure)
        kept = job if follower.has_kept_job else None
        if failure is None or interim.is_enough(job.folder, failure):
            if kept:
                _cancel(launcher, kept)
            return job.folder, Outcome.load(job.folder.outcome)
        if kept:  # the next attempt is recorded at once, so that the job is never without one
            console.warn(f"{diagnose.describe(failure)} It keeps its place there.")
        elif not is_halved:
            change = placement.adapt(job, failure, follower.start.placed)
            plan, pause = (change, 0) if change else budget.spend(job, failure)
            console.warn(*f"{diagnose.describe(failure)} {plan}.".splitlines())
            _back_off(run, pause)
        job = None


def _cancel(launcher: Scheduler, job: LaunchJob) -> None:
    with contextlib.suppress(TrainlaneError):
        retry(lambda: launcher.cancel(job), 20)


def _collect(launcher: Scheduler, job: LaunchJob) -> tuple[AttemptFolder, Outcome]:
    """The work of a job that has finished with nobody following it."""
    _cancel(launcher, job)
    lease.revoke(job.folder.run)
    close_attempt(job.folder.run, None, unattended=True)
    return job.folder, Outcome.load(job.folder.outcome)


def stop_unattended(launcher: Scheduler | Delegate, run: RunFolder, settings: Settings) -> None:
    """End the job of a step that is gone. The run's stop request makes a follower do just that."""
    if isinstance(launcher, Delegate):
        launcher.stop(run)
        return
    job = attempts.last_job(run, settings)
    if attempts.has_finished(job):
        _collect(launcher, job)
    else:
        close_attempt(run, Follower(launcher, job).run())


def _is_same(one: Failure, other: Failure) -> bool:
    """The same exception at the same step. The rest of a message often holds addresses or times."""
    return len({(f.cause, f.step, f.message.partition(":")[0]) for f in (one, other)}) == 1


def _back_off(run: RunFolder, seconds: float) -> None:
    for _ in range(int(seconds * 10)):
        if run.stop_request.exists():
            raise Interrupted(f"Stopped by `trainlane stop`. {run.how_to_continue}")
        time.sleep(0.1)
