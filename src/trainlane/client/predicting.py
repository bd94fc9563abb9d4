"""Applies a trained model to a few inputs."""

from pathlib import Path
from typing import Any

from trainlane.client.here import find_run
from trainlane.client.request import explained
from trainlane.errors import InputError
from trainlane.tasks.ask import MAX_TOKENS, ask
from trainlane.workspace import Workspace
from trainlane.workspace.models import PROVENANCE, Provenance
from trainlane.workspace.records import Plan


def _find_model(name: str | Path, workspace: str | Path) -> tuple[Path, dict[str, Any]]:
    """Its folder, and the settings that made it. A run outranks a published model of the same name."""
    try:
        run = find_run(name, workspace)
    except InputError:
        published = Workspace.at(workspace).models / name
        for folder in (published / "current", published, Path(name)):
            if (folder / PROVENANCE).is_file():
                return folder.resolve(), Provenance.load(folder / PROVENANCE).settings
        raise
    if not run.model.exists():
        raise InputError(f"The run {run.name} has no model yet. Run it to its end first.")
    return run.model, Plan.load(run.plan).settings


@explained()
def predict(
    run: str | Path, inputs: list[str], *, workspace: str | Path = "workspace", max_tokens: int = MAX_TOKENS
) -> list[dict[str, Any]]:
    """Apply a run's model, or a published one. Each answer has `input` and `output`. For an image it also has
    `probabilities`, and for a prompt `cut`, which is true where the model had not finished."""
    if max_tokens < 1:
        raise InputError(f"An answer cannot be limited to {max_tokens} tokens. Give 1 or more.")
    folder, settings = _find_model(run, workspace)
    task = settings["task"]
    if settings["train"].get("script") or (":" in task and not task.startswith("trainlane.")):
        raise InputError(f"Your own code made the model in {folder}, so only that knows how to apply it.")
    answers: list[dict[str, Any]] = ask("predict", task, str(folder), [str(item) for item in inputs], max_tokens)
    return answers
