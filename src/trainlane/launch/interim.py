"""A job goes on after its export, to evaluate. What it has done by then is kept, however it ends."""

import time

from trainlane import console
from trainlane.launch import diagnose
from trainlane.launch.base import is_same_work
from trainlane.workspace import AttemptFolder, RunFolder, digests
from trainlane.workspace.activity import changed_at
from trainlane.workspace.records import Failure, JobSpec, Outcome, RunState


def record(state: RunState, folder: AttemptFolder) -> None:
    """Add the export of the last attempt, which has just ended, to the run's state."""
    if exported := Outcome.peek(folder.exported):
        state.trained_steps, state.exported_step = exported.step, exported.exported_step
        state.model_files = exported.model_files
        attempt = state.attempts[-1]
        ended = attempt.ended or time.time()
        attempt.evaluation_seconds = max(ended - max(changed_at(folder.exported), attempt.started), 0)


def is_enough(folder: AttemptFolder, failure: Failure) -> bool:
    """Whether a job that failed had evaluated the run's model. The gate can score the published one by itself."""
    evaluated = Outcome.peek(folder.evaluated)
    if evaluated is None or failure.cause == "stopped":
        return False
    console.warn(*f"{diagnose.describe(failure)} It was scoring the published model, which can wait.".splitlines())
    evaluated.save(folder.outcome)
    return True


def remaining(run: RunFolder, spec: JobSpec) -> JobSpec:
    """Only the evaluation, if an earlier attempt at this work has left an intact export."""
    state = run.state()
    trainings = [run.attempt(attempt.name) for attempt in state.attempts if attempt.stage == "train"]
    if not (spec.then_evaluate and state.trained_steps and trainings):
        return spec
    if not is_same_work(JobSpec.peek(trainings[-1].spec), spec) or digests.damage(run.model, state.model_files or {}):
        return spec
    return spec.model_copy(update={"stage": "evaluate", "then_evaluate": False, "global_batch": 0})
