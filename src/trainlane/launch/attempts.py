"""The run's record of its attempts: opening one, closing it, and taking up the one that a dead step left open."""

import time

from trainlane import console
from trainlane.errors import STOPPED
from trainlane.launch import diagnose, halving, interim, lease
from trainlane.launch.base import LaunchJob, Scheduler, is_same_work, job_for
from trainlane.launch.follow import remove, retry
from trainlane.settings import Settings
from trainlane.workspace import RunFolder, heartbeats
from trainlane.workspace.records import Attempt, Failure, Heartbeat, JobSpec, Outcome, Phase


def last_job(run: RunFolder, settings: Settings) -> LaunchJob:
    """It may have fewer nodes than the settings ask for."""
    last = run.state().attempts[-1]
    folder = run.attempt(last.name)
    if (spec := JobSpec.peek(folder.spec)) and spec.nodes_asked:
        settings = settings.replace(cluster={"nodes": spec.settings["cluster"]["nodes"]})
    return LaunchJob(last.job, settings, folder)


def has_finished(job: LaunchJob) -> bool:
    outcome = Outcome.peek(job.folder.outcome)
    nodes = range(job.settings.cluster.nodes)
    return bool(outcome and outcome.finished) and all(job.folder.done(node).exists() for node in nodes)


def left_open(launcher: Scheduler, run: RunFolder, settings: Settings, spec: JobSpec) -> LaunchJob | None:
    """The job of a step that died, if it is doing what we would ask of a new one, or has done it."""
    attempts = run.state().attempts
    if not attempts or attempts[-1].cause != "running":
        return None
    job = last_job(run, settings)
    if attempts[-1].launcher == launcher.name:
        is_wanted = is_same_work(JobSpec.peek(job.folder.spec), spec)
        if is_wanted and has_finished(job):
            console.note(f"the job {job.name} has finished meanwhile")
            return job
        if retry(lambda: launcher.status(job)):
            if is_wanted and not job.folder.save_request.exists():
                console.note(f"attaching to the running job {job.name}")
                return job
            remove(launcher, job, settings.cluster.grace_seconds + 10)  # they need the lease to save
    mark_as_lost(run)
    return None


def mark_as_lost(run: RunFolder) -> None:
    """Close the last attempt if its follower died before it could."""
    for attempt in run.state().attempts[-1:]:
        if attempt.cause == "running":
            lease.revoke(run)
            folder = run.attempt(attempt.name)
            known = [found for found in map(Failure.peek, folder.failures()) if found and found.cause == "gpu-memory"]
            if (request := Failure.peek(folder.save_request)) and request.code == STOPPED:
                known.append(request.model_copy(update={"cause": "stopped"}))
            lost = Failure(cause="lost", message="lost the step that followed it")
            close_attempt(run, next(iter(known), lost), unattended=True)


def new_job(
    launcher: Scheduler | None, run: RunFolder, settings: Settings, spec: JobSpec, requeued: LaunchJob | None = None
) -> LaunchJob:
    """There is no launcher where somebody else has started the nodes. A `requeued` job goes on as the new attempt."""
    state = run.state()
    number = sum(attempt.stage == spec.stage for attempt in state.attempts) + 1
    while (folder := run.attempt(f"{spec.stage}-{number}")).path.exists():
        number += 1
    folder.path.mkdir(parents=True)
    spec = halving.applied(state, spec).model_copy(update={"is_followed": launcher is not None})
    spec.save(folder.spec)
    job = LaunchJob(requeued.name, settings, folder) if requeued else job_for(folder, settings)
    if launcher and not requeued and retry(lambda: launcher.status(job)):  # of an earlier run of this name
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
    attempt.machine = failure.machine if failure else ""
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
