"""Keeps what later comparisons need of a published version, so that they outlast its run and its dataset."""

import shutil
from pathlib import Path

import numpy as np

from trainlane.data.shards.format import MANIFEST, Manifest
from trainlane.errors import InputError
from trainlane.stages import own_code, stored
from trainlane.stages.lineage import IDS, Trained
from trainlane.workspace import RunFolder, Workspace, digests
from trainlane.workspace.files import files_in, seal, staged
from trainlane.workspace.models import KEPT, Kept, ModelFolder, Provenance

CODE = "code"
PREDICTIONS = "predictions.jsonl"
_OURS = (CODE, PREDICTIONS, MANIFEST, IDS, KEPT)


def run_of(workspace: Workspace, made: Provenance) -> RunFolder | None:
    """The run that made a version, as long as it has that model."""
    try:
        run = workspace.run(made.run)
        return run if stored.recorded_files(run) == made.files else None
    except InputError:
        return None


def code_in_run(workspace: Workspace, made: Provenance) -> tuple[Path | None, dict[str, Path]]:
    run = run_of(workspace, made)
    return (run.code, files) if run and (files := own_code.copied(run)) else (None, {})


def code(models: ModelFolder, version: str, made: Provenance) -> tuple[Path | None, dict[str, Path]]:
    """The folder of the user's code that a version was trained with, and its files by name."""
    if folder := models.kept(version, CODE):
        return folder, {name: folder / name for name in files_in(folder) if "__pycache__" not in name}
    return code_in_run(models.workspace, made)


def manifest(models: ModelFolder, version: str, made: Provenance) -> Manifest | None:
    """Of the dataset that a version was trained on."""
    found = Manifest.peek(models.kept(version, MANIFEST) or _own_manifest(models, made))
    return found if found and found.digest == made.dataset_digest else None


def _own_manifest(models: ModelFolder, made: Provenance) -> Path:
    return models.workspace.root / made.dataset / MANIFEST


def is_whole(models: ModelFolder, version: str) -> bool:
    folder = models.kept_folder(version)
    record = Kept.peek(folder / KEPT)
    return record is not None and not digests.damage(folder, record.files)


def keep(models: ModelFolder, version: str, made: Provenance, trained: Trained, run: RunFolder | None) -> None:
    files: dict[str, Path] = {}
    if not made.settings["train"].get("script"):  # whose model the gate cannot score
        files[MANIFEST] = _own_manifest(models, made)
        if run:
            files[PREDICTIONS] = run.predictions
            files |= {f"{CODE}/{name}": path for name, path in own_code.copied(run).items()}
    with staged(models.kept_folder(version), lambda name: name.split("/")[0] in _OURS) as folder:
        np.save(folder / IDS, trained.ids)
        for name, path in files.items():
            if path.is_file():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, folder / name)
        Kept(files=digests.of_model(folder), unknown=sorted(trained.unknown)).save(folder / KEPT)
        seal(folder)
