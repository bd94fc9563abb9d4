"""result.json, from the run's history."""

import contextlib
from typing import Any

from trainlane.workspace import RunFolder
from trainlane.workspace.records import Result, RunState


def _useful_share(state: RunState) -> float | None:
    """Of the time that training jobs took, the part spent on steps that were kept."""
    attempts = [attempt for attempt in state.attempts if attempt.stage == "train" and attempt.ended]
    wall = sum((attempt.ended or 0) - attempt.started for attempt in attempts)
    useful = sum(a.step_seconds * (1 - a.steps_lost / max(a.last_step - a.first_step, 1)) for a in attempts)
    return round(useful / wall, 4) if wall > 0 else None


def write(run: RunFolder, **fields: Any) -> Result:
    state = run.state()
    trainings = [attempt for attempt in state.attempts if attempt.stage == "train"]
    result = Result(
        name=run.name,
        world_size=trainings[-1].world_size if trainings else 0,
        global_batch_size=state.basis.global_batch if state.basis else 0,
        steps=state.trained_steps or max(run.checkpoint_steps(), default=0),
        resumed_from_step=trainings[-1].first_step if trainings else 0,
        attempts=state.attempts,
        useful_time_share=_useful_share(state),
        **fields,
    )
    result.save(run.result)
    return result


def write_failure(run: RunFolder, message: str) -> None:
    """A finished run keeps its result until new training has really begun."""
    with contextlib.suppress(Exception):  # the first error is the one to report
        earlier = Result.peek(run.result)
        if earlier is None or earlier.status == "failed":
            write(run, status="failed", error=message)
