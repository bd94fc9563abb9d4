"""Writes the run's result. It has the nodes evaluate the exported model only where the training job has not."""

import math
from dataclasses import dataclass
from typing import Any

from trainlane import console
from trainlane.errors import InputError
from trainlane.evaluation import best, predictions
from trainlane.launch.kubernetes import here
from trainlane.launch.registry import launcher_for
from trainlane.launch.restarts import run_job
from trainlane.report import classes, learning
from trainlane.settings import Settings
from trainlane.settings.fields import IMAGE
from trainlane.stages import current_model, results, stored
from trainlane.stages.pointers import Artifact, DatasetPointer, ModelPointer
from trainlane.stages.step import Step, step
from trainlane.workspace import RunFolder
from trainlane.workspace.files import stamp_of
from trainlane.workspace.records import DamagedRecord, DatasetUse, JobSpec, Outcome, Result, scalars


@dataclass(frozen=True)
class Scores:
    """The evaluation, cut down to what KFP's pages show."""

    scalars: dict[str, float]
    classes: list[str]
    matrix: list[list[int]]


def evaluate(ticket: str, data: DatasetPointer, trained: ModelPointer, report: Artifact | None = None) -> Scores:
    with step("evaluate", ticket) as current:
        return evaluate_model(current, data, trained, report)


def evaluate_model(current: Step, data: DatasetPointer, trained: ModelPointer, report: Artifact | None) -> Scores:
    run, settings = current.run, current.settings
    done_by = run.state().evaluated_by
    outcome = Outcome.peek(run.attempt(done_by).outcome) if done_by else None
    if outcome is None or _gate_lacks_predictions(run, settings, outcome):
        outcome = _by_job(run, settings, data, trained)
    elif not (settings.train.script or run.result.exists()):
        _check_what_was_scored(run)
    if not settings.train.script:
        results.log_evaluation(run, trained.steps, outcome.evaluation)
    use = DatasetUse(path=str(current.workspace.root / data.path), reused=data.reused, digest=data.digest)
    result = results.write(
        run,
        # The gate's step writes the report. Only a pipeline server shows one sooner, as this step's output.
        with_report=not settings.gate.metric or here.is_step(),
        status="unfinished" if settings.gate.metric else "succeeded",
        dataset=use if data.path else None,
        model=str(run.model),
        evaluation=outcome.evaluation,
        test=outcome.test,
    )
    if report is not None:
        results.attach_report(run, report)
    announce(outcome)
    if warning := learning.sanity_warning(outcome.evaluation):
        likelier = settings.train.batch_norm_warning(settings.cluster.world_size) if settings.kind == IMAGE else ""
        console.warn(warning, *([f"If the model has it, {likelier}."] if likelier else []))
    if result.exported_step and (
        warning := best.overfitting_warning(run.metric_rows(), settings, result.exported_step)
    ):
        console.warn(warning)
    return scores(outcome.evaluation, outcome.test)


def _by_job(run: RunFolder, settings: Settings, data: DatasetPointer, trained: ModelPointer) -> Outcome:
    files = stored.exported_files(run)
    before = stamp_of(run.model, files)
    spec = JobSpec(
        stage="evaluate", settings=settings.model_dump(mode="json"), dataset=data.path, base_model=trained.base_model
    )
    if (basis := run.state().basis) and not _is_published(run, settings):
        spec.then_score = current_model.job_in_advance(run, settings, data, spec.base_model, basis.base_model_digest)
    attempt, outcome = run_job(launcher_for(settings), run, spec)
    if stamp_of(run.model, files) != before:
        stored.check_exported(run, files)
    run.save_state(run.state().model_copy(update={"evaluated_by": attempt.name, "model_files": files}))
    return outcome


def _check_what_was_scored(run: RunFolder) -> None:
    """Damage may have come before the training job read the export back, so then its scores do not count."""
    try:
        stored.check_exported(run, run.state().model_files or {})
    except InputError:
        run.save_state(run.state().model_copy(update={"evaluated_by": None}))
        raise


def _is_published(run: RunFolder, settings: Settings) -> bool:
    verdict = earlier.gate if (earlier := Result.peek_brief(run.result)) else None
    return bool(verdict and (verdict.published or "").startswith(f"models/{settings.gate.name}/"))


def _gate_lacks_predictions(run: RunFolder, settings: Settings, outcome: Outcome) -> bool:
    """Without them it could compare only totals. A model that it has published is not judged again."""
    if not settings.gate.metric or settings.train.script or _is_published(run, settings):
        return False
    if ":" in settings.task and not (run.result.exists() or run.predictions.exists()):
        return False  # a user's task may give none, and the training job has only just asked it
    try:
        return bool(len(predictions.read(run.predictions)) != outcome.evaluation.get("samples"))
    except DamagedRecord:
        return True


def announce(outcome: Outcome) -> None:
    """The main figures and the weakest class, for the terminal."""
    console.note(console.headline(outcome.evaluation))
    for own in outcome.evaluation.get("per_source", ()):
        console.note(f"{own['source']}: {console.headline(own)}")
    if outcome.test:
        console.note(f"test split: {console.headline(outcome.test)}")
    if warning := classes.never_right_warning(outcome.evaluation):
        console.warn(warning)
    elif (recalls := classes.recalls(outcome.evaluation)) and recalls[0].share < 1:
        console.note(f"weakest class: {recalls[0]}")


def scores(evaluation: dict[str, Any], test: dict[str, Any] | None = None) -> Scores:
    shown = classes.confusion(evaluation)
    values = scalars(evaluation) | {f"test_{name}": value for name, value in scalars(test or {}).items()}
    # KFP would write NaN into JSON, and its launcher would then fail the step.
    finite = {name: value for name, value in values.items() if math.isfinite(value)}
    return Scores(finite, shown.classes if shown else [], shown.matrix if shown else [])
