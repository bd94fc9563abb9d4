"""The models that passed the gate."""

from dataclasses import dataclass
from pathlib import Path

from trainlane.client.display import shown_on_stderr
from trainlane.client.request import explained
from trainlane.errors import InputError
from trainlane.settings import Settings
from trainlane.settings.load import suggest
from trainlane.stages.promote import make_current
from trainlane.workspace import Workspace
from trainlane.workspace.files import sha256_of
from trainlane.workspace.models import ModelFolder


@dataclass(frozen=True)
class ModelVersion:
    name: str
    version: str
    current: bool
    run: str
    published: float
    evaluation: dict[str, float]
    path: Path


def _describe(folder: ModelFolder, version: str) -> ModelVersion:
    made, is_current = folder.provenance(version), version == folder.current_version()
    return ModelVersion(folder.name, version, is_current, made.run, made.time, made.evaluation, folder.path / version)


@explained()
def models(*, workspace: str | Path = "workspace") -> list[ModelVersion]:
    """Every version of every published model."""
    folders = ModelFolder.all_in(Workspace.at(workspace))
    return [_describe(folder, version) for folder in folders for version in folder.versions()]


@explained()
def rollback(name: str, version: str = "", *, workspace: str | Path = "workspace") -> ModelVersion:
    """Make another version the current one: by default, the one that the current one replaced."""
    space = Workspace.at(workspace)
    known = {folder.name: folder for folder in ModelFolder.all_in(space)}
    if name not in known:
        raise InputError(f"No model '{name}' is published in {space.root}.{suggest(name, known)}")
    folder = known[name]
    with shown_on_stderr(), folder.held():
        versions, current = folder.versions(), folder.current_version()
        leaving = folder.provenance(current) if current in versions and current else None
        version = version or (leaving and leaving.replaces) or ""
        version = f"v{version:0>4}" if version.isdigit() else version
        if version not in versions:
            what = f"version '{version}'" if version else "earlier version"
            raise InputError(f"{name} has no {what}. It has {', '.join(versions)}.")
        wanted = folder.provenance(version)
        for file, digest in wanted.files.items():
            if not (path := folder.path / version / file).is_file() or sha256_of(path) != digest:
                raise InputError(f"{path} is missing or has changed since it was published. Choose another version.")
        # The copy that is being served is the one that the version now current went to.
        make_current(folder, version, Settings.model_validate((leaving or wanted).settings))
    return _describe(folder, version)
