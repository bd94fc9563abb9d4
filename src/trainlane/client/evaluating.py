"""Scores a trained model on any data."""

from pathlib import Path

from trainlane import console, host
from trainlane.client.display import output_shown_on_stderr, shown_on_stderr
from trainlane.client.request import Overrides, in_workspace, override_items, require_torch
from trainlane.stages import evaluation_folder
from trainlane.stages.finding import find_model
from trainlane.workspace import Workspace
from trainlane.workspace.records import Result


@in_workspace()
def evaluate(model: str | Path, overrides: Overrides = (), *, workspace: str | Path = "workspace") -> Result:
    """Score a run's model, or a published one. Nothing is trained or published, and the model is left as it is.

    Args:
        model: A run or a published model: `NAME`, `runs/NAME`, `models/NAME`, `NAME/VERSION`, or a folder.
        overrides: Settings for the data, the metrics and the machines: a mapping such as `{"data.source": "new"}`,
            or `key=value` items. Without any, the model is scored here, on its run's evaluation split.
        workspace: The folder for downloads, datasets, runs and published models.

    Returns:
        What `evaluations/NAME/result.json` holds, where NAME is its `name`. The figures are in its `evaluation`.

    Raises:
        InputError: The model is missing, damaged or a script's, or a setting or the data does not fit it.
        TrainlaneError: The job failed, or was stopped.
    """
    space = Workspace.at(workspace)
    with host.interruptible(), shown_on_stderr():
        console.step("plan")
        evaluation = evaluation_folder.planned(find_model(model, workspace), override_items(overrides), space)
    require_torch(evaluation.settings)
    with host.interruptible():
        return evaluation_folder.scored(evaluation, output_shown_on_stderr)
