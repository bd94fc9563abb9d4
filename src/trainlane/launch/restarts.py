"""Runs a stage as a job, and as a fresh job after each failure that a restart can cure.

Ranks that restart one by one miss each other at the rendezvous, so the whole group is always replaced.
"""

import time

from trainlane import console
from trainlane.errors import Interrupted
from trainlane.launch import diagnose, halving, interim, lease
from trainlane.launch.base import Delegate, LaunchJob, Scheduler, is_same_work, job_for
from trainlane.launch.follow import Follower, remove, retry
from trainlane.settings import Settings
from trainlane.workspace import AttemptFolder, RunFolder, heartbeats
from trainlane.workspace.records import Attempt, Failure, Heartbeat, JobSpec, Outcome, Phase

_OPERATOR_TIMEOUT = 200  # seconds that a PyTorchJob's workers wait for their master


class Preempted(Exception):
    """The nodes were asked to stop, and the caller has said that it cannot outlast them."""


def run_job(
    launcher: Scheduler | Delegate, run: RunFolder, spec: JobSpec, *, outlasts_preemption: bool = True
) -> tuple[AttemptFolder, Outcome]:
    if isinstance(launcher, Delegate):
        return launcher.submit_and_wait(run, spec)
    settings = Settings.model_validate(spec.settings)
    failures: list[Failure] = []
    waited = 0
    job = _find_live_job(launcher, run, settings, spec)
    while True:
        hangs = sum(failure.cause == "hang" for failure in failures)
        job = job or new_job(launcher, run, settings, interim.remaining(run, spec).model_copy(update={"hangs": hangs}))
        try:
            failure = Follower(launcher, job).run()
        except Exception as error:
            close_attempt(run, Failure(cause="fatal", message=str(error)))
            raise
        is_halved = close_attempt(run, failure)
        if failure is None or interim.is_enough(job.folder, failure):
            return job.folder, Outcome.load(job.folder.outcome)
        if is_halved:
            job = None
            continue
        if failure.cause in diagnose.PERMANENT:
            raise diagnose.as_error(job, failure)
        if failure.cause == "error" and any(_is_same(failure, earlier) for earlier in failures):
            raise diagnose.as_error(job, failure, "The same error came twice, so another restart would not help.")
        limit = settings.cluster.max_restarts
        if failure.cause == "preempted":
            if not outlasts_preemption:
                raise Preempted(diagnose.describe(failure))
            plan = "Restarting; pre-emption does not count as a failure"
        elif failure.cause == "gpu-memory":
            if interim.remaining(run, spec).stage == JobSpec.load(job.folder.spec).stage:
                raise diagnose.as_error(job, failure, halving.why_not(settings, failure))
            plan = "Evaluating in a job of its own, where training has left nothing on the GPU"
        elif failure.cause == "unstarted":
            waited += _OPERATOR_TIMEOUT
            if waited > settings.cluster.start_seconds:
                raise diagnose.as_error(job, failure, "cluster.start_seconds is used up.")
            plan = "Submitting it again"
        else:
            failures.append(failure)
            if len(failures) > limit:
                raise diagnose.as_error(job, failure, f"cluster.max_restarts={limit} is used up." if limit else "")
            plan = f"Restart {len(failures)} of {limit}"
        console.warn(*f"{diagnose.describe(failure)} {plan}.".splitlines())
        _back_off(run, min(3 ** (len(failures) - 1), 300) if failure in failures else 1)
        job = None


def stop_unattended(launcher: Scheduler | Delegate, run: RunFolder, settings: Settings) -> None:
    """End the job of a step that is gone. The run's stop request makes a follower do just that."""
    if isinstance(launcher, Delegate):
        launcher.stop(run)
        return
    last = run.state().attempts[-1]
    close_attempt(run, Follower(launcher, LaunchJob(last.job, settings, run.attempt(last.name))).run())


def _is_same(one: Failure, other: Failure) -> bool:
    """The same exception at the same step. The rest of a message often holds addresses or times."""
    return len({(f.cause, f.step, f.message.partition(":")[0]) for f in (one, other)}) == 1


def _back_off(run: RunFolder, seconds: float) -> None:
    for _ in range(int(seconds * 10)):
        if run.stop_request.exists():
            raise Interrupted(f"Stopped by `trainlane stop`. {run.how_to_continue}")
        time.sleep(0.1)


def _find_live_job(launcher: Scheduler, run: RunFolder, settings: Settings, spec: JobSpec) -> LaunchJob | None:
    """The job of a step that died, if it is still doing what we would ask of a new one."""
    attempts = run.state().attempts
    if not attempts or attempts[-1].cause != "running":
        return None
    last = attempts[-1]
    job = LaunchJob(last.job, settings, run.attempt(last.name))
    if last.launcher == launcher.name and retry(lambda: launcher.status(job)):
        if is_same_work(JobSpec.peek(job.folder.spec), spec) and not job.folder.save_request.exists():
            console.note(f"attaching to the running job {job.name}")
            return job
        retry(lambda: launcher.cancel(job))
    mark_as_lost(run)
    return None


def mark_as_lost(run: RunFolder) -> None:
    """Close the last attempt if its follower died before it could."""
    for attempt in run.state().attempts[-1:]:
        if attempt.cause == "running":
            lease.revoke(run)
            left = filter(None, map(Failure.peek, run.attempt(attempt.name).failures()))
            lost = Failure(cause="lost", message="lost the step that followed it")
            close_attempt(run, next((f for f in left if f.cause == "gpu-memory"), lost), unattended=True)


def new_job(launcher: Scheduler | None, run: RunFolder, settings: Settings, spec: JobSpec) -> LaunchJob:
    """There is no launcher where somebody else has started the nodes."""
    state = run.state()
    number = sum(attempt.stage == spec.stage for attempt in state.attempts) + 1
    while (folder := run.attempt(f"{spec.stage}-{number}")).path.exists():
        number += 1
    folder.path.mkdir(parents=True)
    spec = halving.applied(state, spec).model_copy(update={"is_followed": launcher is not None})
    spec.save(folder.spec)
    job = job_for(folder, settings)
    if launcher and retry(lambda: launcher.status(job)):  # of an earlier run of this name, since removed
        remove(launcher, job, settings.cluster.grace_seconds + 10)
    # Recorded before it is submitted, so that no job can exist which a restarted step does not know of.
    state.attempts.append(
        Attempt(
            stage=spec.stage,
            number=number,
            job=job.name,
            launcher=launcher.name if launcher else "local",
            world_size=settings.cluster.world_size,
            started=time.time(),
            batch_size=halving.batch_size(spec),
        )
    )
    if spec.stage == "train":  # a job that we have just replaced may have exported
        state.trained_steps = state.exported_step = None
    run.save_state(state)
    return job


def close_attempt(run: RunFolder, failure: Failure | None, *, unattended: bool = False) -> bool:
    """Complete the record of the last attempt. Gives whether the next will have a smaller micro-batch."""
    state = run.state()
    if not state.attempts:
        raise run.vanished()
    attempt = state.attempts[-1]
    folder = run.attempt(attempt.name)
    attempt.cause = failure.cause if failure else "finished"
    attempt.message = diagnose.describe(failure) if failure else ""
    attempt.ended = time.time()
    if unattended:
        attempt.ended = max((path.stat().st_mtime for path in folder.path.glob("*")), default=attempt.started)
    if attempt.stage == "train" and (heartbeat := Heartbeat.peek(folder.heartbeat(0))):
        saved = max(run.checkpoint_steps(), default=0)
        attempt.first_step, attempt.step_seconds = heartbeat.first_step, heartbeat.step_seconds
        attempt.last_step = max(heartbeat.step, saved) if heartbeat.phase != Phase.STARTING else heartbeat.step
        if heartbeat.step_seconds:  # a script's own checkpoints are unknown to us
            attempt.steps_lost = max(attempt.last_step - saved, 0)
    interim.record(state, folder)
    if halved := halving.record(state, folder, failure) if failure else "":
        console.warn(*attempt.message.splitlines(), halved)
        attempt.message += f" {halved}"
    run.save_state(state)
    heartbeats.remove_progress(folder)
    for stack in folder.path.glob("*.stack.txt"):
        if not stack.stat().st_size:
            stack.unlink()
    return bool(halved)
