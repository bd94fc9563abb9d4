"""Augmentation and JPEG decoding on the model's device. Nothing here makes the host wait for it."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from trainlane.data.images import jpeg
from trainlane.data.shards.reader import Samples
from trainlane.tasks.base import Seeds
from trainlane.tasks.image_classification import nvjpeg, transforms

_unsuited = nvjpeg.Fallback()


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def augment(batch: Tensor, seeds: Seeds, *, crop: bool, flip: bool) -> Tensor:
    """What `pad_crop` and then `flip` give, as one gather."""
    count, height, width, _ = batch.shape
    pad, top, left = transforms.shifts(height, width, seeds)
    if not crop:
        pad, top, left = 0, top * 0, left * 0
    across = np.arange(width)
    across = np.where(transforms.mirrored(seeds)[:, None] & flip, across[::-1], across)
    rows, columns = (
        upload(torch.from_numpy(places), batch.device)
        for places in (top[:, None] + np.arange(height), left[:, None] + across)
    )
    images = torch.arange(count, device=batch.device)
    return functional.pad(batch, (0, 0, pad, pad, pad, pad))[images[:, None, None], rows[:, :, None], columns[:, None]]


def decode_crops(
    samples: Samples,
    draws: transforms.Draws,
    mirrored: NDArray[np.bool_],
    into: Tensor,
    interpolation: str = "bilinear",
) -> set[int]:
    """Fill the rows that hold ordinary JPEGs, and say which those are."""
    heads = (jpeg.header(samples.content(row)) for row in range(len(samples)))
    rows = [row for row, head in enumerate(heads) if head and head.is_sequential and head.orientation == 1]
    contents = [torch.frombuffer(samples.content(row), dtype=torch.uint8) for row in rows]
    if len(rows) < len(samples):
        _unsuited.warn(
            f"the host decodes {len(samples) - len(rows)} of a batch's {len(samples)} images, which are progressive, "
            "rotated, CMYK or not JPEGs"
        )
    if not rows or not (images := nvjpeg.decode(contents, into.shape[3], into.device)):
        return set()
    for row, image in zip(rows, images, strict=True):
        top, left, height, width = transforms.crop_box(image.shape[1], image.shape[2], draws[row])
        crop = image[None, :, top : top + height, left : left + width].float()
        crop = (
            functional.interpolate(crop, into.shape[1:3], mode=interpolation, antialias=True)[0].round_().clamp_(0, 255)
        )
        into[row] = (crop.flip(2) if mirrored[row] else crop).permute(1, 2, 0)
        if image.is_cuda:  # it was allocated on the decoder's stream
            image.record_stream(torch.cuda.current_stream())
    return set(rows)
