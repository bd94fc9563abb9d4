"""Image classification, as the steps see it."""

from typing import TYPE_CHECKING, Any

from trainlane.tasks.spec import TaskSpec

if TYPE_CHECKING:
    from trainlane.settings import Settings


def _card_metadata(settings: "Settings") -> dict[str, Any]:
    name = settings.model.name
    is_on_hub = settings.has_library_model and bool(settings.model.revision)
    origin = {"base_model": name, "library_name": "timm" if name.startswith("timm/") else "transformers"}
    return {"pipeline_tag": "image-classification", **(origin if is_on_hub else {})}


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
    served=f"{__package__}.serving:served",
    verifier=f"{__package__}.verifying:verify",
    card_metadata=_card_metadata,
)
