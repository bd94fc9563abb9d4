"""From stored samples to a batch of uint8 pixels, as (image, height, width, channel)."""

import math
import os
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainlane import console
from trainlane.data.images import codec, jpeg
from trainlane.data.images.source import Pixels
from trainlane.data.images.survey import ImageDetails
from trainlane.data.shards.format import MANIFEST, Manifest
from trainlane.data.shards.reader import Samples, SplitReader
from trainlane.errors import InputError
from trainlane.settings.sections.data import Data
from trainlane.tasks.base import Seeds
from trainlane.tasks.image_classification import on_device, transforms
from trainlane.tasks.image_classification.review import augmentation
from trainlane.tasks.image_classification.transforms import Draws, Normalise, Preprocessing

_CACHED_BYTES = 1 << 20


class Batcher:
    """On a GPU, what works on whole batches is done there. The pixels are the same either way."""

    def __init__(self, wanted: Preprocessing, details: ImageDetails, data: Data, device: torch.device) -> None:
        self._input, self._device, self._pixel_range = wanted, device, details.pixel_range
        self._is_whole = wanted.resize_shorter is None
        is_ready = details.raw and self._is_whole and details.channels <= wanted.channels
        self._raw_shape = details.shape if is_ready else None
        self.at_once = _CACHED_BYTES // (math.prod(wanted.size) * details.channels) if self._raw_shape else 1
        self._crops, self._flips = (word in augmentation(data, details) for word in ("crop", "flip"))
        self._is_trivial = data.augment == "trivial"
        self.augments = self._crops or self._flips or self._is_trivial
        self._decodes_there = data.decoder == "gpu" and device.type == "cuda"
        self._must_warn = data.decoder == "gpu" and not (self._decodes_there and self._crops and not self._is_whole)
        if self._decodes_there and torch.version.hip:
            raise InputError("data.decoder=gpu needs nvJPEG, which AMD's GPUs do not have. Set it to cpu.")

    def _warn_of_unused_decoder(self) -> None:
        self._must_warn = False
        if os.environ.get("RANK", "0") == "0":
            reason = "it serves only random crops of photos" if self._decodes_there else "this run has no NVIDIA GPU"
            console.warn(f"data.decoder=gpu has no effect, as {reason}. The host decodes the images")

    def __call__(self, samples: Samples, seeds: Seeds | None) -> Tensor:
        batch = self._cropped(samples, seeds)
        if seeds is None or not self._is_trivial:
            return batch
        from trainlane.tasks.image_classification import trivial_augment  # torchvision takes two seconds to import

        return trivial_augment.augment(batch, seeds)

    def _cropped(self, samples: Samples, seeds: Seeds | None) -> Tensor:
        if seeds is not None and self._must_warn:
            self._warn_of_unused_decoder()
        if seeds is not None and self._crops and not self._is_whole:
            return self._random_crops(samples, seeds)
        pixels = self._fitted(samples)
        if seeds is None or not (self._crops or self._flips):
            return torch.from_numpy(pixels)
        if self._device.type != "cpu" and not self._is_trivial:  # that works image by image
            there = on_device.upload(torch.from_numpy(pixels), self._device)
            return on_device.augment(there, seeds, crop=self._crops, flip=self._flips)
        pixels = transforms.pad_crop(pixels, seeds) if self._crops else pixels
        return torch.from_numpy(transforms.flip(pixels, seeds) if self._flips else pixels)

    def _decode(self, samples: Samples, row: int) -> Pixels:
        name = f"Sample {samples.ids[row]:,}"
        return codec.decode(samples.content(row), name, self._input.channels, pixel_range=self._pixel_range)

    def _fitted(self, samples: Samples) -> Pixels:
        if self._raw_shape:
            pixels = samples.tails(math.prod(self._raw_shape)).reshape(-1, *self._raw_shape)
            return self._input.scale(pixels)
        return np.stack([self._input.fit(self._decode(samples, row)) for row in range(len(samples))])

    def _crop(self, samples: Samples, row: int, draws: Draws) -> Pixels:
        """A JPEG is decoded no finer than the model will see it."""
        content = samples.content(row)
        if head := codec.plain_header(content):
            _, _, rows, columns = box = transforms.crop_box(*head.upright, draws)
            spare = min(rows // self._input.size[0], columns // self._input.size[1])
            pixels = jpeg.decode_crop(content, head, self._input.channels, box, jpeg.scale_within(spare))
            if pixels is not None:
                return pixels
        return transforms.random_crop(self._decode(samples, row), draws)

    def _crops_on_host(self, samples: Samples, draws: Draws, mirrored: NDArray[np.bool_]) -> Tensor:
        shape = (len(samples), *self._input.size, self._input.channels)
        batch = torch.empty(shape, dtype=torch.uint8, pin_memory=self._device.type == "cuda")
        for row, image in enumerate(batch.permute(0, 3, 1, 2).split(1)):
            transforms.resize_into(image, self._crop(samples, row, draws[row]), self._input.interpolation)
            if mirrored[row]:
                image.copy_(image.flip(3))
        return batch

    def _random_crops(self, samples: Samples, seeds: Seeds) -> Tensor:
        draws, mirrored = transforms.crop_draws(seeds), transforms.mirrored(seeds) & self._flips
        if not self._decodes_there:
            return self._crops_on_host(samples, draws, mirrored)
        shape = (len(samples), *self._input.size, self._input.channels)
        batch = torch.empty(shape, dtype=torch.uint8, device=self._device)
        done = on_device.decode_crops(samples, draws, mirrored, batch, self._input.interpolation)
        if len(rest := np.setdiff1d(np.arange(len(samples)), list(done))):
            for row, image in zip(
                rest, self._crops_on_host(samples.take(rest), draws[rest], mirrored[rest]), strict=True
            ):
                batch[row].copy_(image, non_blocking=True)
        return batch


def evaluation_images(dataset: Path, steps: Preprocessing, count: int) -> Tensor:
    """Some from all over the evaluation split, as the model was given them."""
    details, reader = (
        ImageDetails.model_validate(Manifest.load(dataset / MANIFEST).details),
        SplitReader(dataset, "eval"),
    )
    ids = np.unique(np.linspace(0, reader.split.samples - 1, count).astype(np.int64))
    pixels = Batcher(steps, details, Data(), torch.device("cpu"))(reader.read(ids), None)
    return Normalise(steps, channels_last=False)(pixels)
