"""Which samples a model was trained on: those of its own dataset, and those of the models that it started from."""

import contextlib
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from trainlane.data.shards import identity
from trainlane.data.shards.format import MANIFEST, Manifest
from trainlane.data.sources import is_remote
from trainlane.errors import TrainlaneError
from trainlane.settings import Settings
from trainlane.workspace import RunFolder, Workspace
from trainlane.workspace.files import sha256_of
from trainlane.workspace.models import KEPT, PROVENANCE, Kept, ModelFolder, Provenance
from trainlane.workspace.records import JobSpec, RunState

IDS = "trained-ids.npy"


@dataclass(frozen=True)
class Trained:
    ids: identity.SampleIds = field(default_factory=lambda: np.empty(0, np.uint64))
    unknown: frozenset[str] = frozenset()  # the models whose samples are missing from the ids

    @property
    def caveat(self) -> str:
        """For where some are unknown."""
        names = " and ".join(sorted(self.unknown))
        return f"the training data of {names} is gone, so some of these samples may have been in it"

    def __or__(self, other: "Trained") -> "Trained":
        return Trained(np.union1d(self.ids, other.ids), self.unknown | other.unknown)


def unmatched(ours: Settings, theirs: Settings) -> list[str]:
    """Caveats for the settings under which the same text has another id, which is a digest of its tokens."""
    return [
        f"data.{name} has changed, so training samples that now have other tokens are not recognised"
        for name in ("max_seq_length", "chat_template_kwargs", "special_tokens")
        if getattr(ours.data, name) != getattr(theirs.data, name)
    ]


class Lineage:
    """Each model is followed once, as a run may have started from its own earlier export."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._seen: set[Path] = set()

    def of_model(self, made: Provenance, name: str) -> Trained:
        return self._of_dataset(made.dataset, made.dataset_digest, name) | self._of_start(made)

    def of_version(self, models: ModelFolder, version: str) -> Trained:
        if (path := models.kept(version, IDS)) and (record := Kept.peek(path.with_name(KEPT))):
            return Trained(np.load(path), frozenset(record.unknown))
        name, made = self._workspace.portable(models.path / version), models.readable(version)
        return self.of_model(made, name) if made else Trained(unknown=frozenset([name]))

    def of_run(self, run: RunFolder) -> Trained:
        name, state = self._workspace.portable(run.path), RunState.peek(run.history) or RunState()
        trainings = [attempt.name for attempt in state.attempts if attempt.stage == "train"]
        spec = JobSpec.peek(run.attempt(trainings[-1]).spec) if trainings else None
        if spec is None or state.basis is None:
            return Trained(unknown=frozenset([name]))
        return self._of_dataset(spec.dataset, state.basis.dataset_digest, name) | self._of_start(spec)

    def _of_dataset(self, path: str, digest: str, name: str) -> Trained:
        folder = self._workspace.root / path
        with contextlib.suppress(TrainlaneError, OSError):  # tars that are read in place may have gone
            if (manifest := Manifest.peek(folder / MANIFEST)) and manifest.digest == digest:
                return Trained(identity.trained_ids(folder))
        return Trained(unknown=frozenset([name]))

    def _of_start(self, made: Provenance | JobSpec) -> Trained:
        adapter = made.settings["model"].get("adapter") or ""
        return self._of_weights(made.base_model) | self._of_weights("" if is_remote(adapter) else adapter)

    def _of_weights(self, path: str) -> Trained:
        """Nothing can be known of weights from elsewhere, such as the hub's."""
        origin = self._origin(self._workspace.root / path) if path else None
        if origin is None or origin in self._seen:
            return Trained()
        self._seen.add(origin)
        if origin.parent.parent == self._workspace.models:
            return self.of_version(ModelFolder(self._workspace, origin.parent.name), origin.name)
        return self.of_run(RunFolder(origin))

    def _origin(self, weights: Path) -> Path | None:
        """The version or the run in which these weights lie, or of whose they are a copy."""
        workspace = self._workspace
        versions = [(models, version) for models in ModelFolder.all_in(workspace) for version in models.versions()]
        for folder in (weights, *weights.parents):
            if folder.parent == workspace.root / "runs" or any(m.path / name == folder for m, name in versions):
                return folder
        if weights.is_file():
            digests = {sha256_of(weights)}
        else:  # a base model is too large to read for this
            copied = Provenance.peek(weights / PROVENANCE) or Provenance.peek(weights.parent / PROVENANCE)
            digests = set(copied.files.values()) if copied else set()
        files = {m.path / name: made.files for m, name in versions if (made := m.readable(name))}
        files |= {run.path: (RunState.peek(run.history) or RunState()).model_files or {} for run in workspace.runs()}
        return next((folder for folder, own in files.items() if digests and digests <= set(own.values())), None)
