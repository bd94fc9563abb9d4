"""From stored images to batches. Pixels stay uint8 until they reach the model's device."""

import functools
import math
from collections.abc import Callable
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BaseModel
from torch import Tensor
from torch.nn import functional

from trainlane.data.images.codec import SMALL
from trainlane.data.images.source import Pixels
from trainlane.data.images.survey import ImageDetails
from trainlane.data.order import Ids, mix
from trainlane.data.sources import SYNTHETIC
from trainlane.errors import InputError
from trainlane.settings import Settings
from trainlane.tasks.base import Seeds
from trainlane.tasks.image_classification import BUILT_IN_MODELS, models
from trainlane.tasks.image_classification.pretraining import MEAN, STD, Interpolation, Pretraining, Rounding

_CROP_TRIES = 10
_CACHED_VALUES = 1 << 18
_ANTIALIASED: dict[str, Callable[..., Tensor]] = {  # what `interpolate` calls, which itself takes no `out`
    "bilinear": torch._C._nn._upsample_bilinear2d_aa,
    "bicubic": torch._C._nn._upsample_bicubic2d_aa,
}

Draws = NDArray[np.float64]


class Preprocessing(BaseModel):
    """How an image becomes the model's input. It is exported with the model."""

    size: tuple[int, int]  # height, width
    resize_shorter: int | None  # then crop the centre; None scales the whole image to `size`
    channels: int
    mean: list[float]
    std: list[float]
    interpolation: Interpolation = "bilinear"
    crop_rounding: Rounding = "nearest"

    @classmethod
    def choose(cls, settings: Settings, details: ImageDetails, known: Pretraining | None = None) -> Self:
        """`known` is what the starting weights were trained with."""
        name, wanted, mode = settings.model.name, settings.data.image_size, settings.data.crop_mode
        is_small = details.is_small and settings.data.source != SYNTHETIC
        smallest = models.smallest_input(name)
        if wanted and wanted < smallest:
            raise InputError(f"data.image_size is {wanted}, but {name} needs at least {smallest}.")
        side = wanted or max(details.longest_side if is_small else 32 if name in BUILT_IN_MODELS else 224, smallest)
        size = (side, side)
        # Blowing small images up would multiply the work, so that is left to the user unless the model needs it.
        if known and not wanted and (not is_small or max(known.size) <= SMALL or smallest > SMALL or "/" in name):
            size = known.size
        elif not wanted and is_small and details.shape and min(details.shape[:2]) >= smallest:
            size = details.shape[:2]
        crops = mode == "center" or (mode == "auto" and not is_small and not (known and known.crop_share is None))
        shorter = round(max(size) * 256 / 224)
        if known:  # rounded down, as by timm
            shorter = int(max(size) / (known.crop_share or 1) + 1e-6)
        channels = max(details.channels, len(known.mean) if known else 1) if name in BUILT_IN_MODELS else 3
        mean, std = (MEAN, STD) if channels == 3 else ([0.449], [0.226])
        if known:
            mean, std = ((values * channels)[:channels] for values in (known.mean, known.std))
        return cls(
            size=size,
            resize_shorter=shorter if crops else None,
            channels=channels,
            mean=mean,
            std=std,
            interpolation=known.interpolation if known else "bilinear",
            crop_rounding=known.crop_rounding if known else "nearest",
        )

    def scale(self, batch: Pixels) -> Pixels:
        """Bring whole images to the input size."""
        return resize(batch, self.size, self.interpolation)

    def fit(self, pixels: Pixels) -> Pixels:
        """Bring one image to the input size, as torchvision's Resize and CenterCrop do."""
        if self.resize_shorter is None:
            return self.scale(pixels[None]).squeeze(0)
        height, width = (int(self.resize_shorter * side / min(pixels.shape[:2])) for side in pixels.shape[:2])
        whole: Callable[[float], int] = math.floor if self.crop_rounding == "down" else round
        top, left = whole((height - self.size[0]) / 2), whole((width - self.size[1]) / 2)
        resized = resize(pixels[None], (height, width), self.interpolation)
        return resized[0, top : top + self.size[0], left : left + self.size[1]]


class Normalise:
    """From uint8 (image, height, width, channel) to the model's floats, on whichever device they are."""

    def __init__(self, preprocessing: Preprocessing, *, channels_last: bool = True) -> None:
        # Repeated along a row, or a small image, because a loop over a few values cannot use vector instructions.
        height, width = preprocessing.size
        run = width if width > 64 else height * width
        mean, std = (torch.tensor(values).repeat(run) for values in (preprocessing.mean, preprocessing.std))
        self._scale, self._shift = 1 / (255 * std), -mean / std
        self._channels, self._channels_last = preprocessing.channels, channels_last

    def _apply(self, images: Tensor) -> None:
        rows = images.view(-1, len(self._scale))
        torch.addcmul(self._shift, rows, self._scale, out=rows)

    def __call__(self, pixels: Tensor) -> Tensor:
        if self._scale.device != pixels.device:
            self._scale, self._shift = self._scale.to(pixels.device), self._shift.to(pixels.device)
        if pixels.shape[3] != self._channels:  # grey, for a model that takes colour
            pixels = pixels.expand(-1, -1, -1, self._channels)
        if (
            pixels.is_cpu and pixels.numel() > 2 * _CACHED_VALUES
        ):  # in pieces, so that both passes find them in the cache
            images = pixels.new_empty(pixels.shape, dtype=torch.float32)
            step = max(_CACHED_VALUES // pixels[0].numel(), 1)
            for piece, source in zip(images.split(step), pixels.split(step), strict=True):
                self._apply(piece.copy_(source))
        else:
            self._apply(images := pixels.to(torch.float32, memory_format=torch.contiguous_format))
        images = images.permute(0, 3, 1, 2)
        return images if self._channels_last else images.clone(memory_format=torch.contiguous_format)


def _contiguous(batch: Pixels) -> Pixels:
    """NumPy takes a turned image of one row for contiguous, though its stride is negative, which torch refuses."""
    return batch.copy() if min(batch.strides) < 0 else np.ascontiguousarray(batch)


def resize(batch: Pixels, size: tuple[int, int], mode: Interpolation = "bilinear") -> Pixels:
    batch = _contiguous(batch)
    if batch.shape[1:3] == size:
        return batch
    images = torch.from_numpy(batch).permute(0, 3, 1, 2)
    return functional.interpolate(images, size, mode=mode, antialias=True).permute(0, 2, 3, 1).numpy()


def resize_into(out: Tensor, pixels: Pixels, mode: Interpolation) -> None:
    """`resize` for one image, straight into its (1, channel, height, width) view of a batch."""
    image = torch.from_numpy(_contiguous(pixels[None])).permute(0, 3, 1, 2)
    _ANTIALIASED[mode](image, out.shape[2:], False, None, None, out=out)


def shifts(height: int, width: int, seeds: Seeds) -> tuple[int, Ids, Ids]:
    """A padding of an eighth, and each image's top and left within the padded one."""
    pad = max(round(min(height, width) / 8), 1)
    top, left = np.divmod((seeds >> np.uint64(1)).view(np.int64) % (2 * pad + 1) ** 2, 2 * pad + 1)
    return pad, top, left


def mirrored(seeds: Seeds) -> NDArray[np.bool_]:
    return (seeds & np.uint64(1)).astype(bool)


@functools.cache
def _masks(height: int, width: int, channels: int, pad: int) -> tuple[Pixels, Pixels]:
    """For each top, and for each left, 255 where the crop lies inside the image."""
    rows, columns = np.indices((height, width, channels)).reshape(3, 1, -1)[:2] + np.arange(-pad, pad + 1)[:, None]
    return np.uint8(255) * ((rows >= 0) & (rows < height)), np.uint8(255) * ((columns >= 0) & (columns < width))


def pad_crop(batch: Pixels, seeds: Seeds) -> Pixels:
    """Shift each image by up to an eighth of its size, filling with black.

    A shifted image is one run of the batch's bytes that starts a little early or late. What that takes in
    from neighbouring rows and images is then masked, which is far quicker than copying row by row.
    """
    count, height, width, channels = batch.shape
    pad, top, left = shifts(height, width, seeds)
    size, margin = height * width * channels, np.empty((pad * width + pad) * channels, np.uint8)
    flat = np.concatenate([margin, batch.ravel(), margin])
    runs = np.ndarray((len(flat) - size + 1, size), np.uint8, flat, strides=(1, 1))
    cropped: Pixels = runs[np.arange(0, count * size, size) + (top * width + left) * channels]
    by_top, by_left = _masks(height, width, channels, pad)
    cropped &= by_top.take(top, axis=0)
    cropped &= by_left.take(left, axis=0)
    return cropped.reshape(batch.shape)


def flip(batch: Pixels, seeds: Seeds) -> Pixels:
    """Mirror half the images, in place."""
    chosen = mirrored(seeds).nonzero()[0]
    batch[chosen] = torch.from_numpy(batch.take(chosen, axis=0)).flip(2).numpy()
    return batch


def crop_draws(seeds: Seeds) -> Draws:
    """The uniform numbers that `crop_box` needs, for each sample."""
    return (mix(seeds[:, None], np.arange(4 * _CROP_TRIES)) / 2.0**64).reshape(len(seeds), _CROP_TRIES, 4)


def crop_box(height: int, width: int, draws: Draws) -> tuple[int, int, int, int]:
    """The top, left, height and width of Inception's crop: 8% to 100% of the area, with sides between 3:4 and 4:3."""
    down, across = draws[0, 2:]
    for share, skew in draws[:, :2].tolist():
        area, ratio = height * width * (0.08 + 0.92 * share), (4 / 3) ** (2 * skew - 1)
        rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < rows <= height and 0 < columns <= width:
            break
    else:
        rows, columns, down, across = (
            min(height, round(width * 4 / 3)),
            min(width, round(height * 4 / 3)),
            0.5,
            0.5,
        )
    return int(down * (height - rows + 1)), int(across * (width - columns + 1)), rows, columns


def random_crop(pixels: Pixels, draws: Draws) -> Pixels:
    top, left, rows, columns = crop_box(pixels.shape[0], pixels.shape[1], draws)
    return pixels[top : top + rows, left : left + columns]
