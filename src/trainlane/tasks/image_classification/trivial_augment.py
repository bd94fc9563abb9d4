"""TrivialAugment (Müller and Hutter, 2021) with its wide ranges: one operation for each image, at any strength."""

from collections.abc import Callable

import numpy as np
from torch import Tensor
from torchvision.transforms.v2 import functional

from trainlane.data.order import mix
from trainlane.tasks.base import Seeds

_LEVELS = 31
_STREAM = 1000  # apart from the crop's draws


def _affine(image: Tensor, move: tuple[float, float] = (0, 0), slopes: tuple[float, float] = (0, 0)) -> Tensor:
    shear = np.degrees(np.arctan(slopes)).tolist()
    result: Tensor = functional.affine(image, 0, [int(part) for part in move], 1.0, shear, center=[0, 0])
    return result


# Each takes an image, and a strength from -1 to 1.
OPERATIONS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "Identity": lambda image, _: image,
    "ShearX": lambda image, strength: _affine(image, slopes=(0.99 * strength, 0)),
    "ShearY": lambda image, strength: _affine(image, slopes=(0, 0.99 * strength)),
    "TranslateX": lambda image, strength: _affine(image, move=(32 * strength, 0)),
    "TranslateY": lambda image, strength: _affine(image, move=(0, 32 * strength)),
    "Rotate": lambda image, strength: functional.rotate(image, 135 * strength),
    "Brightness": lambda image, strength: functional.adjust_brightness(image, 1 + 0.99 * strength),
    "Color": lambda image, strength: functional.adjust_saturation(image, 1 + 0.99 * strength),
    "Contrast": lambda image, strength: functional.adjust_contrast(image, 1 + 0.99 * strength),
    "Sharpness": lambda image, strength: functional.adjust_sharpness(image, 1 + 0.99 * strength),
    "Posterize": lambda image, strength: functional.posterize(image, 8 - round(6 * abs(strength))),
    "Solarize": lambda image, strength: functional.solarize(image, 255 * (1 - abs(strength))),
    "AutoContrast": lambda image, _: functional.autocontrast(image),
    "Equalize": lambda image, _: functional.equalize(image),
}


def augment(batch: Tensor, seeds: Seeds) -> Tensor:
    """In place, on uint8 (image, height, width, channel)."""
    operations = list(OPERATIONS.values())
    draws = mix(seeds[:, None], _STREAM + np.arange(3)) % np.array([len(operations), _LEVELS, 2], np.uint64)
    for image, (which, level, is_negative) in zip(batch.permute(0, 3, 1, 2), draws.tolist(), strict=True):
        image.copy_(operations[which](image.contiguous(), (-level if is_negative else level) / (_LEVELS - 1)))
    return batch
