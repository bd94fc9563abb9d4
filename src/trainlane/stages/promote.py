"""Publishes a model that passes the gate, and marks the run whose model does not."""

import shutil
import time
from pathlib import Path

from trainlane import __version__, console
from trainlane.data.shards.format import MANIFEST, Manifest
from trainlane.data.sources import s3_upload
from trainlane.errors import InputError, Rejected, explain
from trainlane.redaction import redact
from trainlane.report.card import model_card
from trainlane.settings import Settings
from trainlane.stages import adapters, comparing, gate, kept, registering, results, stored, tracking
from trainlane.stages.download import secrets_of
from trainlane.stages.lineage import Lineage, Trained
from trainlane.stages.pointers import DatasetPointer, ModelPointer
from trainlane.stages.step import Step, step
from trainlane.workspace import RunFolder, digests, script_variables
from trainlane.workspace.files import files_in, seal, staged
from trainlane.workspace.models import PROVENANCE, ModelFolder, Provenance, superseded
from trainlane.workspace.records import Result, Verdict, scalars


def promote(ticket: str, data: DatasetPointer, trained: ModelPointer) -> None:
    with step("promote", ticket) as current:
        promote_model(current, data, trained)


def promote_model(current: Step, data: DatasetPointer, trained: ModelPointer) -> None:
    run, settings = current.run, current.settings
    if not settings.gate.metric:
        console.note("nothing is published, as gate.metric is not set")
        tracking.finish(run, settings)
        return
    models = ModelFolder(current.workspace, settings.gate.name)
    try:
        new = _provenance(current, data, trained)
        with models.held():
            models.restore_link()
            verdict = _judge_and_publish(run, new, models, settings)
            verdict.current = models.current_version()
            if version := Path(verdict.published or "").name:
                registering.note(models, version, settings)
    except Exception as error:
        results.amend(run, status="failed", error=str(explain(error) or redact(repr(error))))
        raise
    if not verdict.passed:
        message = f"The gate refused the model: {verdict.reason}."
        results.amend(run, status="rejected", error=message, gate=verdict)
        raise Rejected(message, f"Nothing was published. The run's report is {run.report}")
    results.amend(run, status="succeeded", error=None, gate=verdict)
    published = str(verdict.published)
    console.note(f"{verdict.reason}; published as {published}{superseded(current.workspace, published)}")
    tracking.finish(run, settings, models if settings.mlflow.register else None)
    registering.after_gate(models, version, settings)


def _judge_and_publish(run: RunFolder, new: Provenance, models: ModelFolder, settings: Settings) -> Verdict:
    # A step that is run again must neither publish twice, nor undo a rollback.
    earlier = {version: models.readable(version) for version in models.versions()}
    same = [(version, old) for version, old in earlier.items() if old and (old.run, old.files) == (new.run, new.files)]
    for version, old in same[-1:]:
        if new.verdict.passed and models.has_been_current(version):
            if problem := digests.damage(models.path / version, old.files):
                console.warn(f"restoring {version} from this run, because {problem}")
                _write_version(run, old, models, version)
            if not kept.is_whole(models, version):
                kept.keep(models, version, old, _trained(run, new), run)
            return old.verdict
    run.current_predictions.unlink(missing_ok=True)
    if not new.verdict.passed:
        return new.verdict
    trained = _trained(run, new)
    new.verdict = comparing.by_current(run, new, trained, models)
    if not new.verdict.passed:
        return new.verdict
    version = same[-1][0] if same else models.next_version()
    models.begin(version)
    new.replaces, new.verdict.published = models.current_version(), run.workspace.portable(models.path / version)
    kept.keep(models, version, new, trained, run)
    _write_version(run, new, models, version)
    make_current(models, version, settings)
    return new.verdict


def _trained(run: RunFolder, new: Provenance) -> Trained:
    return Lineage(run.workspace).of_model(new, run.workspace.portable(run.path))


def _write_version(run: RunFolder, made: Provenance, models: ModelFolder, version: str) -> None:
    with staged(models.path / version) as folder:
        for name in made.files:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            if (run.model / name).is_file():
                shutil.copyfile(run.model / name, folder / name)
        if problem := digests.damage(folder, made.files):  # it is the copy that must be what was scored
            stored.check_exported(run, made.files)
            raise InputError(f"The model was damaged as it was copied: {problem}. Check the volume, and run again.")
        made.save(folder / PROVENANCE)
        (folder / digests.CARD).write_text(model_card(models.name, version, made), encoding="utf-8")
        seal(folder)
    if others := [
        name for name in files_in(run.model) if name not in (*made.files, digests.CARD) and (run.model / name).is_file()
    ]:
        console.warn(f"not published, as they were no part of the model that was scored: {', '.join(others[:5])}")


def make_current(models: ModelFolder, version: str, settings: Settings) -> None:
    """The copy goes first, so that `current` stays where it was if that fails."""
    if settings.gate.copy_to:
        with secrets_of(settings, settings.gate.secret or settings.data.secret):
            console.note(f"copied to {s3_upload.publish(models.path / version, settings.gate.copy_to)}")
    models.point_at(version)


def _scored_files(run: RunFolder, settings: Settings) -> dict[str, str]:
    files = run.state().model_files
    files = digests.of_model(run.model) if files is None else files
    if set(files.values()) <= {digests.OF_EMPTY_FILE}:
        fix = "Have the task's `export` write into the folder that it is given."
        if settings.train.script:
            fix = f"Have the script save its model in the folder that {script_variables.OUTPUT} names."
        raise InputError(f"There is no model to publish, as this run saved none in {run.model}. {fix}")
    if PROVENANCE in files:
        raise InputError(f"The model has a file {PROVENANCE}, a name that a published version needs. Rename it.")
    return files


def _provenance(current: Step, data: DatasetPointer, trained: ModelPointer) -> Provenance:
    run, basis = current.run, current.run.state().basis
    evaluation = Result.load(run.result).evaluation
    manifest = Manifest.peek(current.workspace.root / data.path / MANIFEST)
    return Provenance(
        run=run.name,
        time=time.time(),
        trainlane=__version__,
        replaces=None,
        verdict=gate.by_bounds(current.settings.gate, evaluation),
        files=_scored_files(run, current.settings),
        settings=current.settings.model_dump(mode="json"),
        steps=trained.steps,
        dataset=data.path,
        dataset_digest=data.digest,
        classes=manifest.classes if manifest else [],
        base_model=trained.base_model,
        base_model_digest=basis.base_model_digest if basis else "",
        evaluation=scalars(evaluation),
        started_from=adapters.ancestors(run.model),
    )
