"""Batches in the plain form that users' own tasks and scripts get."""

import dataclasses

import torch
from torch.nn.utils.rnn import pad_sequence

from trainlane.data.images.codec import SMALL
from trainlane.data.images.survey import ImageDetails
from trainlane.data.shards.reader import Samples
from trainlane.data.sources import SYNTHETIC
from trainlane.data.text import sample
from trainlane.settings.fields import TEXT
from trainlane.tasks.base import Batch, Context, Seeds
from trainlane.tasks.image.task import ImageClassification
from trainlane.tasks.image.transforms import Preprocessing


class Images:
    def __init__(self, context: Context) -> None:
        data, details = context.settings.data, ImageDetails.model_validate(context.manifest.details)
        is_large = details.longest_side > SMALL or data.source == SYNTHETIC
        # This model takes any size and any number of channels, as the user's has to be assumed to.
        settings = context.settings.replace(
            model={"name": "resnet8"},
            data={"image_size": data.image_size or (224 if is_large else None)},
            train={"channels_last": False},  # with which a user's `view` would fail
        )
        self._task = ImageClassification(dataclasses.replace(context, settings=settings))
        chosen = Preprocessing.choose(settings, details)
        self.shape: tuple[int, ...] = (chosen.channels, *chosen.size)

    def collate(self, samples: Samples, seeds: Seeds | None) -> Batch:
        return self._task.collate(samples, seeds)

    def finish(self, batch: Batch) -> Batch:
        """The part that is done on the device, so that only bytes travel there."""
        return {"images": self._task.normalise(batch["pixels"]), "labels": batch["labels"]}


class Tokens:
    def __init__(self, context: Context) -> None:
        self.shape: tuple[int, ...] = (context.settings.data.max_seq_length,)

    def collate(self, samples: Samples, seeds: Seeds | None) -> Batch:
        rows = [torch.tensor(sample.decode(samples.content(row)), dtype=torch.int64) for row in range(len(samples))]
        fills = {"input_ids": 0, "labels": sample.IGNORED, "position_ids": 0}
        return {
            name: pad_sequence([row[place] for row in rows], batch_first=True, padding_value=fill)
            for place, (name, fill) in enumerate(fills.items())
        }

    def finish(self, batch: Batch) -> Batch:
        return batch


def batches_for(context: Context) -> Images | Tokens:
    return Tokens(context) if context.settings.kind == TEXT else Images(context)
