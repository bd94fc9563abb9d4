from kfp.dsl import Dataset, Input, Model

from trainlane.components.base import component


@component
def promote(ticket: str, dataset: Input[Dataset], model: Input[Model]) -> None:
    """Publish the model if it passes the gate."""
    from trainlane.stages import pointers, promote

    promote.promote(ticket, pointers.DatasetPointer.read(dataset), pointers.ModelPointer.read(model))
