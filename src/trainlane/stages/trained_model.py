"""A run's model or a published one, verified, with what is known of its training."""

import contextlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainlane.data.shards.format import MANIFEST, Manifest
from trainlane.errors import InputError
from trainlane.stages import kept, own_code, stored
from trainlane.stages.lineage import Lineage, Trained
from trainlane.workspace import RunFolder, Workspace, digests
from trainlane.workspace.models import PROVENANCE, ModelFolder, Provenance
from trainlane.workspace.records import JobSpec, Plan


@dataclass(frozen=True)
class TrainedModel:
    """Paths in text are relative to the model's own workspace."""

    name: str
    folder: Path
    workspace: Workspace
    settings: dict[str, Any]
    base_model: str
    base_model_digest: str
    dataset: str
    dataset_digest: str
    classes: list[str]  # empty where only its dataset knows them
    code: Callable[[], dict[str, Path]]  # the user's files as they were in training, by name
    trained_on: Callable[[], Trained]

    def manifest(self) -> Manifest | None:
        """That of its dataset, as long as that is kept."""
        manifest = Manifest.peek(self.workspace.root / self.dataset / MANIFEST)
        return manifest if manifest and manifest.digest == self.dataset_digest else None

    def _described(self) -> dict[str, Any]:
        """Its data, as the dataset describes it, or else an image model's own record."""
        if manifest := self.manifest():
            return {"classes": manifest.classes, **manifest.details}
        for name in ("trainlane.json", "config.json"):
            with contextlib.suppress(OSError, ValueError, TypeError):
                return dict(json.loads((self.folder / name).read_bytes()))
        return {}

    def known_classes(self) -> list[str]:
        return self.classes or list(self._described().get("classes") or [])

    def pixel_range(self) -> tuple[float, ...] | None:
        return tuple(self._described().get("pixel_range") or ()) or None


def of_run(run: RunFolder) -> TrainedModel:
    if run.is_evaluation:
        raise InputError(f"{run.name} is an evaluation, and has no model. Name a run or a published model.")
    if not run.model.exists():
        raise InputError(f"The run {run.name} has no model yet. Run it to its end first.")
    state = run.state()
    stored.check_exported(run, stored.recorded_files(run) or {})
    # The plan may be of a later try that was refused, and the very last job may have scored the gate's current model.
    jobs = (JobSpec.peek(run.attempt(attempt.name).spec) for attempt in reversed(state.attempts))
    spec = next((job for job in jobs if job and not job.model), None)
    return TrainedModel(
        name=run.name,
        folder=run.model,
        workspace=run.workspace,
        settings=(spec or Plan.load(run.plan)).settings,
        base_model=spec.base_model if spec else "",
        base_model_digest=state.basis.base_model_digest if state.basis else "",
        dataset=spec.dataset if spec else "",
        dataset_digest=state.basis.dataset_digest if state.basis else "",
        classes=[],
        code=lambda: own_code.copied(run),
        trained_on=lambda: Lineage(run.workspace).of_run(run),
    )


def of_version(folder: Path, workspace: Workspace) -> TrainedModel:
    """A copy that lies in no workspace is taken to belong to this one."""
    is_copy = folder.parent.parent.name != "models"
    workspace = workspace if is_copy else Workspace(folder.parent.parent.parent)
    models, version = ModelFolder(workspace, folder.parent.name), folder.name
    if not is_copy:
        made = models.verified(version)
    elif problem := digests.damage(folder, (made := Provenance.load(folder / PROVENANCE)).files):
        raise InputError(f"The model cannot be used: {problem}. Copy it again.")

    def code() -> dict[str, Path]:
        return (kept.code_in_run(workspace, made) if is_copy else kept.code(models, version, made))[1]

    lineage = Lineage(workspace)
    return TrainedModel(
        name=version if is_copy else f"{models.name}/{version}",
        folder=folder,
        workspace=workspace,
        settings=made.settings,
        base_model=made.base_model,
        base_model_digest=made.base_model_digest,
        dataset=made.dataset,
        dataset_digest=made.dataset_digest,
        classes=made.classes,
        code=code,
        trained_on=lambda: lineage.of_model(made, version) if is_copy else lineage.of_version(models, version),
    )
