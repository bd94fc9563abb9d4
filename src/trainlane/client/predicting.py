"""Applies a trained model to a few inputs."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainlane.client.here import find_run
from trainlane.client.request import explained
from trainlane.errors import InputError
from trainlane.stages import stored
from trainlane.tasks import registry
from trainlane.tasks.ask import MAX_TOKENS, ask
from trainlane.workspace import RunFolder, Workspace, digests
from trainlane.workspace.models import PROVENANCE, ModelFolder, Provenance
from trainlane.workspace.records import JobSpec, Plan


@dataclass(frozen=True)
class _Model:
    folder: Path
    settings: dict[str, Any]
    workspace: Workspace
    base_model: str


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


def _verified(folder: Path) -> _Model:
    models = ModelFolder(Workspace(folder.parent.parent.parent), folder.parent.name)
    if models.path == folder.parent:
        made = models.verified(folder.name)
    elif problem := digests.damage(folder, (made := Provenance.load(folder / PROVENANCE)).files):  # a copy elsewhere
        raise InputError(f"The model cannot be used: {problem}. Copy it again.")
    return _Model(folder, made.settings, Workspace(models.path.parent.parent), made.base_model)


def _of_run(run: RunFolder) -> _Model:
    if not run.model.exists():
        raise InputError(f"The run {run.name} has no model yet. Run it to its end first.")
    state = run.state()
    stored.check_exported(run, stored.recorded_files(run) or {})
    spec = JobSpec.peek(run.attempt(state.attempts[-1].name).spec) if state.attempts else None
    return _Model(run.model, Plan.load(run.plan).settings, run.workspace, spec.base_model if spec else "")


def _is_from(folder: Path, run: RunFolder) -> bool:
    with contextlib.suppress(InputError):
        made = Provenance.load(folder / PROVENANCE)
        return made.run == run.name and made.files == (run.state().model_files or digests.of_model(run.model))
    return False


def _find_model(name: str | Path, workspace: str | Path) -> _Model:
    published = _published(name, Workspace.at(workspace))
    try:
        run = find_run(name, workspace)
    except InputError:
        if published is None:
            raise
        return _verified(published)
    if published is None:
        return _of_run(run)
    if not _is_from(published, run):
        raise InputError(f"'{name}' names both a run and a published model. Say runs/{name} or models/{name}.")
    return _verified(published)


@explained()
def predict(
    run: str | Path, inputs: list[str], *, workspace: str | Path = "workspace", max_tokens: int = MAX_TOKENS
) -> list[dict[str, Any]]:
    """Apply a run's model, or a published one.

    Args:
        run: A run or a published model: `NAME`, `runs/NAME`, `models/NAME`, `NAME/VERSION`, or a folder.
        inputs: Image files, or prompts.
        workspace: The folder for downloads, datasets, runs and published models.
        max_tokens: The longest answer to a prompt.

    Returns:
        For each input, its `input` and `output`. An image also has `probabilities`, and a prompt `cut`, which is true
        where the model had not finished.

    Raises:
        InputError: The model is missing, ambiguous or damaged, or an input cannot be read.
    """
    if max_tokens < 1:
        raise InputError(f"An answer cannot be limited to {max_tokens} tokens. Give 1 or more.")
    model = _find_model(run, workspace)
    task, has_script = model.settings["task"], bool(model.settings["train"].get("script"))
    spec = registry.spec_for(task, has_script=has_script)
    if not spec.can_predict:
        maker = f"The task {task}" if task in registry.TASKS and not has_script else "Your own code"
        raise InputError(f"{maker} made the model in {model.folder}, so only that knows how to apply it.")
    if spec.has_base_model and model.settings["model"].get("method") != "full":
        stored.check_base_model(model.workspace, model.workspace.root / model.base_model)
    answers: list[dict[str, Any]] = ask("predict", spec.trainer, str(model.folder), list(map(str, inputs)), max_tokens)
    return answers
