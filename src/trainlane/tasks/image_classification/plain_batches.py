"""Images in the plain form that users' own tasks and scripts get."""

import dataclasses

from trainlane.data.images.survey import ImageDetails
from trainlane.data.shards.reader import Samples
from trainlane.data.sources import SYNTHETIC
from trainlane.tasks.base import Batch, Context, Seeds
from trainlane.tasks.image_classification.task import ImageClassification
from trainlane.tasks.image_classification.transforms import Preprocessing


class Images:
    def __init__(self, context: Context) -> None:
        # A trained model gets any data in the size and with the channels that it knows.
        data = context.settings.data
        details = ImageDetails.model_validate(context.trained_details or context.manifest.details)
        is_large = not details.is_small or data.source == SYNTHETIC
        # This model takes any size and any number of channels, as the user's has to be assumed to.
        settings = context.settings.replace(
            model={"name": "resnet8"},
            data={"image_size": data.image_size or (224 if is_large else None)},
            train={"channels_last": False},  # with which a user's `view` would fail
        )
        self._task = ImageClassification(dataclasses.replace(context, settings=settings, base_model=None))
        chosen = Preprocessing.choose(settings, details)
        self._task.set_layout(chosen.model_dump(mode="json"))
        self.shape: tuple[int, ...] = (chosen.channels, *chosen.size)

    def collate(self, samples: Samples, seeds: Seeds | None) -> Batch:
        return self._task.collate(samples, seeds)

    def finish(self, batch: Batch) -> Batch:
        """The part that is done on the device, so that only bytes travel there."""
        return {"images": self._task.normalise(batch["pixels"]), "labels": batch["labels"]}
