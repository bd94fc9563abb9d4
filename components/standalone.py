"""Components for your own pipelines. Give each task the image and the PVC with `use_workspace`."""

from typing import List, Optional  # noqa: UP035 (KFP reads only these forms)

from kfp.dsl import HTML, Dataset, Input, Metrics, Model, Output

from trainlane.components.base import component, use_workspace

__all__ = ["evaluate", "prepare", "publish", "train", "use_workspace"]


@component
def prepare(
    recipe: str,
    dataset: Output[Dataset],
    overrides: str = "",
    source: Optional[Input[Dataset]] = None,  # noqa: UP045
) -> None:
    """Download data and shard it, unless the workspace has those shards.

    Args:
        recipe: A shipped recipe's name, the path of a YAML file in the workspace, or YAML text.
        overrides: Settings as key=value, separated by spaces or lines.
        source: Another task's file or folder of raw data, in place of the recipe's data.source.
        dataset: The manifest and the recipe. The shards stay on the PVC, at the path in its metadata.
    """
    from trainlane.stages import standalone

    standalone.prepare(recipe, overrides, source, dataset)


@component
def train(
    model: Output[Model],
    metrics: Output[Metrics],
    report: Output[HTML],
    dataset: Optional[Input[Dataset]] = None,  # noqa: UP045
    recipe: str = "",
    overrides: str = "",
    name: str = "",
    copy_model: bool = True,
) -> None:
    """Train on the nodes, and evaluate the exported model. Nothing is published.

    Args:
        dataset: The output of prepare, or another task's raw data. Without it, the recipe's data.source.
        recipe: A shipped recipe's name, a path in the workspace, or YAML text. A prepared dataset brings its own.
        overrides: Settings as key=value, separated by spaces or lines.
        name: The run's folder. Empty, it follows from the settings and the data, so a retry continues the run.
        copy_model: Whether the artifact holds the model's files. Turn it off for large ones, which stay on the PVC.
        model: The exported model, in its library's own format.
        metrics: Those of the evaluation split, and of any test split.
        report: The run's report.
    """
    from trainlane.stages import standalone

    scores = standalone.train(recipe, overrides, name, dataset, model, report, copy=copy_model)
    metrics.metadata.update(scores.scalars)


@component
def evaluate(
    model: Input[Model],
    metrics: Output[Metrics],
    report: Output[HTML],
    dataset: Optional[Input[Dataset]] = None,  # noqa: UP045
    overrides: str = "",
) -> None:
    """Score a model on any data.

    Args:
        model: The output of train.
        dataset: The output of prepare, or another task's raw data. Without it, the model's own evaluation split.
        overrides: Settings for the data, the metrics and the nodes, as for `trainlane evaluate`.
        metrics: The evaluation's.
        report: The evaluation's report.
    """
    from trainlane.stages import standalone

    metrics.metadata.update(standalone.score(model, overrides, dataset, report).scalars)


@component
def publish(models: Input[List[Model]], overrides: str = "") -> str:  # noqa: UP006
    """Take the best of some models by gate.metric, and publish it if it passes the gate.

    Args:
        models: Outputs of train on one dataset, as a list or from dsl.Collected.
        overrides: The gate, registry and mlflow settings, where they are not the recipe's.

    Returns:
        The published version's folder, in the workspace.
    """
    from trainlane.stages import standalone

    return standalone.publish(models, overrides)
