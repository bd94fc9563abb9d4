from kfp.dsl import HTML, ClassificationMetrics, Dataset, Input, Metrics, Model, Output

from trainlane.components.base import component


@component
def evaluate(
    ticket: str,
    dataset: Input[Dataset],
    model: Input[Model],
    metrics: Output[Metrics],
    confusion_matrix: Output[ClassificationMetrics],
    report: Output[HTML],
) -> None:
    """Evaluate the exported model on the nodes, and write the report."""
    from trainlane.stages import evaluate, pointers

    data, trained = pointers.DatasetPointer.read(dataset), pointers.ModelPointer.read(model)
    scores = evaluate.evaluate(ticket, data, trained, report)
    metrics.metadata.update(scores.scalars)
    if scores.classes:
        confusion_matrix.log_confusion_matrix(scores.classes, scores.matrix)
