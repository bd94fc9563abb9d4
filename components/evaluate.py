from kfp.dsl import ClassificationMetrics, Dataset, Input, Metrics, Model, Output

from trainlane.components.base import component


@component
def evaluate(
    ticket: str,
    dataset: Input[Dataset],
    model: Input[Model],
    metrics: Output[Metrics],
    confusion_matrix: Output[ClassificationMetrics],
) -> None:
    """Evaluate the exported model on the nodes."""
    from trainlane.stages import evaluate, pointers

    scores = evaluate.evaluate(ticket, pointers.DatasetPointer.read(dataset), pointers.ModelPointer.read(model))
    metrics.metadata.update(scores.scalars)
    if scores.classes:
        confusion_matrix.log_confusion_matrix(scores.classes, scores.matrix)
