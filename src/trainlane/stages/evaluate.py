"""Has the nodes evaluate the exported model, and writes the run's result."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from trainlane import console
from trainlane.launch.choose import launcher_for
from trainlane.launch.restarts import run_job
from trainlane.stages import results
from trainlane.stages.pointers import DatasetPointer, ModelPointer
from trainlane.stages.step import step
from trainlane.workspace.records import DatasetUse, JobSpec, Outcome

_SHOWN_CLASSES = 24  # KFP keeps artifacts' metadata in its database


@dataclass(frozen=True)
class Scores:
    """The evaluation, cut down to what KFP's pages show."""

    scalars: dict[str, float]
    classes: list[str]
    matrix: list[list[int]]


def evaluate(ticket: str, data: DatasetPointer, trained: ModelPointer) -> Scores:
    with step("evaluate", ticket) as current:
        run, settings = current.run, current.settings
        done_by = run.state().evaluated_by
        outcome = Outcome.peek(run.attempt(done_by).outcome) if done_by else None
        if outcome is None:
            spec = JobSpec(
                stage="evaluate",
                settings=settings.model_dump(mode="json"),
                dataset=data.path,
                base_model=trained.base_model,
            )
            attempt, outcome = run_job(launcher_for(settings), run, spec)
            run.save_state(run.state().model_copy(update={"evaluated_by": attempt.name}))
        results.write(
            run,
            status="succeeded",
            dataset=DatasetUse(path=str(current.workspace.root / data.path), reused=data.reused, digest=data.digest),
            model=str(run.model),
            evaluation=outcome.evaluation,
        )
        console.note(console.headline(outcome.evaluation))
        return scores(outcome.evaluation)


def scores(evaluation: dict[str, Any]) -> Scores:
    scalars = {name: value for name, value in evaluation.items() if isinstance(value, int | float)}
    if not evaluation.get("confusion_matrix"):
        return Scores(scalars, [], [])
    classes = [row["class"] for row in evaluation["per_class"]]
    matrix = np.array(evaluation["confusion_matrix"])
    if len(classes) > _SHOWN_CLASSES:  # keep those with most mistakes, and merge the rest
        worst = np.sort(np.argsort(matrix.diagonal() - matrix.sum(axis=1), kind="stable")[: _SHOWN_CLASSES - 1])
        groups = np.full(len(classes), len(worst))
        groups[worst] = np.arange(len(worst))
        members = np.eye(_SHOWN_CLASSES, dtype=np.int64)[groups]
        classes, matrix = [*(classes[index] for index in worst), "(others)"], members.T @ matrix @ members
    return Scores(scalars, classes, matrix.tolist())
