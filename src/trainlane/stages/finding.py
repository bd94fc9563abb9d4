"""Finds the run or the model that a name stands for."""

import contextlib
from pathlib import Path

from trainlane.errors import InputError
from trainlane.settings.load import suggest
from trainlane.stages.trained_model import TrainedModel, of_run, of_version
from trainlane.workspace import RunFolder, Workspace, digests
from trainlane.workspace.layout import EVALUATIONS
from trainlane.workspace.models import PROVENANCE, ModelFolder, Provenance


def find_run(run: str | Path, workspace: str | Path) -> RunFolder:
    """A run or an evaluation by its name, or by its folder's path."""
    space = Workspace.at(workspace)
    for path in (space.root / "runs" / run, Path(run).resolve(), space.root / run, space.root / EVALUATIONS / run):
        if (folder := RunFolder(path)).plan.exists():
            return folder
    hint = suggest(str(run), (folder.name for folder in space.runs()))
    raise InputError(f"There is no run '{run}' in {space.root}.{hint}")


def _published(name: str | Path, space: Workspace) -> Path | None:
    """The version's folder for NAME, NAME/VERSION, either after models/, or a path."""
    for path in (space.models / name, Path(name).absolute(), space.root / name):
        path = path.parent if path.name == "current" and path.parent.parent.name == "models" else path
        if path.parent.name == "models" and (models := ModelFolder(Workspace(path.parent.parent), path.name)).exists():
            if (version := models.require_current()) is None:
                raise InputError(f"The model {models.name} has no current version. Name one, as in {name}/v0001.")
            return models.path / version
        if (path / PROVENANCE).exists() or path.name in ModelFolder(space, path.parent.name).versions():
            return path.resolve()
    return None


def _is_from(folder: Path, run: RunFolder) -> bool:
    with contextlib.suppress(InputError):
        made = Provenance.load(folder / PROVENANCE)
        return made.run == run.name and made.files == (run.state().model_files or digests.of_model(run.model))
    return False


def find_model(name: str | Path, workspace: str | Path) -> TrainedModel:
    space = Workspace.at(workspace)
    published = _published(name, space)
    try:
        run = find_run(name, workspace)
    except InputError:
        if published is None:
            raise
        return of_version(published, space)
    if published is None:
        return of_run(run)
    if not _is_from(published, run):
        raise InputError(f"'{name}' names both a run and a published model. Say runs/{name} or models/{name}.")
    return of_version(published, space)
