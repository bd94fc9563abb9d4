"""Applies a trained model to a few inputs."""

from pathlib import Path
from typing import Any

from trainlane.client.request import explained
from trainlane.errors import InputError
from trainlane.stages import stored
from trainlane.stages.finding import find_model
from trainlane.tasks import registry
from trainlane.tasks.ask import MAX_TOKENS, ask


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
    model = find_model(run, workspace)
    task, has_script = model.settings["task"], bool(model.settings["train"].get("script"))
    spec = registry.spec_for(task, has_script=has_script)
    if not spec.can_predict:
        maker = f"The task {task}" if task in registry.TASKS and not has_script else "Your own code"
        raise InputError(f"{maker} made the model in {model.folder}, so only that knows how to apply it.")
    if spec.has_base_model and model.settings["model"].get("method") != "full":
        stored.check_base_model(model.workspace, model.workspace.root / model.base_model)
    answers: list[dict[str, Any]] = ask("predict", spec.trainer, str(model.folder), list(map(str, inputs)), max_tokens)
    return answers
