from kfp.dsl import Dataset, Input, Model, Output

from trainlane.components.base import component


@component
def train(ticket: str, downloads: str, dataset: Input[Dataset], model: Output[Model]) -> None:
    """Train on the nodes, and export the model."""
    from trainlane.stages import pointers, train

    train.train(ticket, downloads, pointers.DatasetPointer.read(dataset)).publish(model)
