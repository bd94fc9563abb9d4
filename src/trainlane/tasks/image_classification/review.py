"""Warnings of settings that would keep a model from seeing what tells a dataset's classes apart."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from trainlane.data.images import stored
from trainlane.data.images.codec import SMALL
from trainlane.data.images.survey import ImageDetails
from trainlane.data.shards.format import Manifest
from trainlane.data.sources import SYNTHETIC
from trainlane.errors import TrainlaneError
from trainlane.settings import Settings
from trainlane.settings.sections.data import Data
from trainlane.tasks.image_classification import BUILT_IN_MODELS

_ELONGATED = 1.9  # beyond 16:9, where a photo's subject can no longer be assumed to lie in the middle
_CROP_SHARE = 224 / 256
_MUCH_SMALLER = 8


def augmentation(data: Data, details: ImageDetails) -> str:
    """Small grey images are mostly digits and letters, which a flip would turn into others."""
    is_small_grey = details.is_small and details.channels == 1 and data.source != SYNTHETIC
    return data.augment if data.augment not in ("auto", "trivial") else "none" if is_small_grey else "crop-flip"


def _of_sizes(settings: Settings, details: ImageDetails, folder: Path) -> Iterator[str]:
    data = settings.data
    shorter, longer = np.array(stored.some_sizes(folder)).T
    is_large = not details.is_small
    elongated = longer / shorter >= _ELONGATED
    if data.crop_mode == "auto" and is_large and elongated.mean() >= 0.25:
        ratio = np.median((longer / shorter)[elongated])
        yield (
            f"{'the' if elongated.all() else 'many'} images have sides of about {ratio:.2g} to 1, so cropping to a "
            f"square cuts off {1 - _CROP_SHARE / ratio:.0%} of their length. data.crop_mode=squash keeps all of it"
        )
    is_built_in = settings.model.name in BUILT_IN_MODELS and not settings.has_own_code
    if details.original_side and (data.image_size or is_large):
        side, shrunk = data.image_size or (32 if is_built_in else 224), longer == details.max_side
        if (too_small := shrunk & (shorter < side)).mean() >= 0.25:
            narrow = int(np.median(shorter[too_small]))
            yield (
                f"data.max_side={details.max_side} leaves {'the' if too_small.all() else 'many'} images a shorter side "
                f"of about {narrow} px, so they are scaled up again to {side}, and blurred. "
                f"Raise it to {math.ceil(longer.max() * side / _CROP_SHARE / narrow)}"
            )
    if data.image_size:
        return
    typical = int(np.median(longer))
    if is_large and typical <= SMALL and typical != details.max_side and data.crop_mode == "auto":
        yield (
            f"most images have up to {typical} px, but as one has {details.longest_side}, all are cropped as "
            f"photos. data.image_size={typical} data.crop_mode=squash treats them as small"
        )
    elif is_built_in and not settings.model.weights and np.median(shorter) >= _MUCH_SMALLER * 32:
        yield (
            f"images of about {typical} px are scaled down to 32 for {settings.model.name}, which loses their detail. "
            "Raise data.image_size, or use the photos recipe"
        )


def _mirrored_classes(classes: list[str]) -> Iterator[str]:
    names = {name.lower(): name for name in classes}
    for name in classes:
        mirror = re.sub("left", "right", name.lower())
        if mirror != name.lower() and mirror in names:
            yield (
                f"training flips images, which turns the class '{name}' into '{names[mirror]}'. "
                "Set data.augment=crop, or none"
            )
            return


def of_dataset(settings: Settings, folder: Path, manifest: Manifest) -> list[str]:
    if "train" not in manifest.splits:
        return []
    if manifest.format == SYNTHETIC or settings.train.script:  # a script may prepare its images in any way
        return []
    details = ImageDetails.model_validate(manifest.details)
    try:
        warnings = list(_of_sizes(settings, details, folder))
        if all(pixels.min() == 255 for pixels in stored.some_images(folder, manifest)):
            warnings.append(
                "the images are all white as the model sees them. Transparency lies on white, so give white "
                "drawings a dark background; for images of more than 8 bits, set data.pixel_range"
            )
    except TrainlaneError:  # the dataset is damaged, which training reports and has repaired
        return []
    if "flip" in augmentation(settings.data, details):
        warnings += _mirrored_classes(manifest.classes)
    return warnings
