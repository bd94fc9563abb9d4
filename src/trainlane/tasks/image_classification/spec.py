"""Image classification, as the steps see it."""

from trainlane.tasks.spec import TaskSpec

SPEC = TaskSpec(
    modality="images",
    trainer=f"{__package__}.task:ImageClassification",
    preparation_module=f"{__package__}.preparation",
    plain_batches=f"{__package__}.plain_batches:Images",
    sizing_module=f"{__package__}.sizing",
    footprint=f"{__package__}.footprint:footprint",
    metrics={
        "accuracy": "higher",
        "macro_f1": "higher",
        "min_class_recall": "higher",
        "top5_accuracy": "higher",
        "loss": "lower",
    },
    can_predict=True,
    card_metadata=lambda settings: {"pipeline_tag": "image-classification"},
)
