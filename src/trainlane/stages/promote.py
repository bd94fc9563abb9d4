"""Publishes a model that passes the gate, and marks the run whose model does not."""

import shutil
import time

from trainlane import __version__, console
from trainlane.data.shards.format import MANIFEST, Manifest
from trainlane.data.sources import s3_upload
from trainlane.errors import Rejected, explain
from trainlane.report.card import model_card
from trainlane.settings import Settings
from trainlane.stages import gate, results
from trainlane.stages.download import secrets_of
from trainlane.stages.pointers import DatasetPointer, ModelPointer
from trainlane.stages.step import Step, step
from trainlane.workspace import RunFolder
from trainlane.workspace.files import seal, sha256_of, staged
from trainlane.workspace.models import PROVENANCE, ModelFolder, Provenance
from trainlane.workspace.records import Result, Verdict, scalars

_CARD = "README.md"


def promote(ticket: str, data: DatasetPointer, trained: ModelPointer) -> None:
    with step("promote", ticket) as current:
        run, settings = current.run, current.settings
        if not settings.gate.metric:
            console.note("nothing is published, as gate.metric is not set")
            return
        try:
            verdict = _judge_and_publish(current, data, trained)
        except Exception as error:
            _amend(run, status="failed", error=str(explain(error) or repr(error)))
            raise
        if not verdict.passed:
            message = f"The gate refused the model: {verdict.reason}."
            _amend(run, status="rejected", error=message, gate=verdict)
            raise Rejected(f"{message}\nNothing was published. The run's report is {run.report}")
        _amend(run, status="succeeded", error=None, gate=verdict)
        console.note(f"{verdict.reason}; published as {verdict.published}")


def _amend(run: RunFolder, **changes: object) -> None:
    kept = Result.load(run.result)
    results.write(run, dataset=kept.dataset, model=kept.model, evaluation=kept.evaluation, **changes)


def _judge_and_publish(current: Step, data: DatasetPointer, trained: ModelPointer) -> Verdict:
    run, settings = current.run, current.settings
    models = ModelFolder(current.workspace, settings.gate.name)
    new = _provenance(current, data, trained)
    with models.held():
        # A step that is run again must neither publish twice, nor undo a rollback.
        same = [v for v in models.versions() if ((old := models.provenance(v)).run, old.files) == (new.run, new.files)]
        if same and new.verdict.passed and models.has_been_current(same[-1]):
            return models.provenance(same[-1]).verdict
        if new.verdict.passed:
            new.verdict = gate.by_current(run, new, models)
        if not new.verdict.passed:
            return new.verdict
        version = same[-1] if same else models.next_version()
        new.replaces, new.verdict.published = models.current_version(), run.workspace.portable(models.path / version)
        with staged(models.path / version) as folder:
            shutil.copytree(run.model, folder, dirs_exist_ok=True)
            new.save(folder / PROVENANCE)
            (folder / _CARD).write_text(model_card(models.name, version, new), encoding="utf-8")
            seal(folder)
        make_current(models, version, settings)
    return new.verdict


def make_current(models: ModelFolder, version: str, settings: Settings) -> None:
    """The copy goes first, so that `current` stays where it was if that fails."""
    if settings.gate.copy_to:
        with secrets_of(settings, settings.gate.secret or settings.data.secret):
            console.note(f"copied to {s3_upload.publish(models.path / version, settings.gate.copy_to)}")
    models.point_at(version)


def _provenance(current: Step, data: DatasetPointer, trained: ModelPointer) -> Provenance:
    run, basis = current.run, current.run.state().basis
    evaluation = Result.load(run.result).evaluation
    manifest = Manifest.peek(current.workspace.root / data.path / MANIFEST)
    files = sorted(path for path in run.model.rglob("*") if path.is_file() and path != run.model / _CARD)
    return Provenance(
        run=run.name,
        time=time.time(),
        trainlane=__version__,
        replaces=None,
        files={str(path.relative_to(run.model)): sha256_of(path) for path in files},
        settings=current.settings.model_dump(mode="json"),
        steps=trained.steps,
        dataset=data.path,
        dataset_digest=data.digest,
        classes=manifest.classes if manifest else [],
        base_model=trained.base_model,
        base_model_digest=basis.base_model_digest if basis else "",
        evaluation=scalars(evaluation),
        verdict=gate.by_bounds(current.settings.gate, evaluation),
    )
