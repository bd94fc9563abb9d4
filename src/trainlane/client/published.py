"""The models that passed the gate."""

from dataclasses import dataclass
from pathlib import Path

from trainlane.client.display import shown_on_stderr
from trainlane.client.remotely import also_on_pvc
from trainlane.client.request import explained, in_workspace
from trainlane.errors import InputError
from trainlane.settings import Settings
from trainlane.settings.load import suggest
from trainlane.stages import registering
from trainlane.stages.promote import make_current
from trainlane.workspace import Workspace, activity
from trainlane.workspace.models import ModelFolder


@dataclass(frozen=True)
class ModelVersion:
    """A version whose record cannot be read is `damaged`, and has no run and no evaluation."""

    name: str
    version: str
    current: bool
    run: str
    published: float
    evaluation: dict[str, float]
    path: Path
    damaged: bool = False


def _describe(folder: ModelFolder, version: str) -> ModelVersion:
    is_current, path = version == folder.current_version(), folder.path / version
    if made := folder.readable(version):
        return ModelVersion(folder.name, version, is_current, made.run, made.time, made.evaluation, path)
    return ModelVersion(folder.name, version, is_current, "", activity.changed_at(path), {}, path, damaged=True)


def _predecessor(folder: ModelFolder, version: str) -> str:
    """The version that was current when this one was published."""
    if made := folder.readable(version):
        return made.replaces or ""
    history = folder.history()
    return history[history.index(version) - 1] if version in history[1:] and version != history[0] else ""


@also_on_pvc
@explained()
def models(*, workspace: str | Path = "workspace") -> list[ModelVersion]:
    """List the published models.

    Args:
        workspace: The folder for downloads, datasets, runs and published models, or `pvc://CLAIM`.

    Returns:
        Every version of each, the oldest first.
    """
    folders = ModelFolder.all_in(Workspace.at(workspace))
    return [_describe(folder, version) for folder in folders for version in folder.versions()]


@also_on_pvc
@in_workspace()
def rollback(name: str, version: str = "", *, workspace: str | Path = "workspace") -> ModelVersion:
    """Make another version of a published model the current one.

    Args:
        name: The model's name.
        version: Such as `v0002` or `2`. By default the one that the current version replaced.
        workspace: The folder for downloads, datasets, runs and published models, or `pvc://CLAIM`.

    Returns:
        The version that is now current.

    Raises:
        InputError: There is no such version, or it is damaged.
        TrainlaneError: The copy to S3 failed, so nothing has changed. Or a registry failed, and only it has not.
    """
    space = Workspace.at(workspace)
    known = {folder.name: folder for folder in ModelFolder.all_in(space)}
    if name not in known:
        raise InputError(f"No model '{name}' is published in {space.root}.{suggest(name, known)}")
    folder = known[name]
    with shown_on_stderr(), folder.held():
        versions, current = folder.versions(), folder.current_version()
        leaving = folder.readable(current) if current else None
        version = version or (_predecessor(folder, current) if current else "")
        version = f"v{version:0>4}" if version.isdigit() else version
        if version not in versions:
            what = f"version '{version}'" if version else "earlier version"
            raise InputError(f"{name} has no {what}. It has {', '.join(versions)}.")
        wanted = folder.verified(version)
        # The copy that is being served is the one that the version now current went to.
        make_current(folder, version, Settings.model_validate((leaving or wanted).settings))
    with shown_on_stderr():
        registering.after_rollback(folder, version)
    return _describe(folder, version)
