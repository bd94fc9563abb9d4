"""What every image format is read into."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from trainlane.data.order import Ids

Pixels = NDArray[np.uint8]


@dataclass(frozen=True)
class Labelled:
    """Files, or equally sized images as an (image, height, width, channel) array, with their labels."""

    images: Sequence[str] | Pixels
    labels: Ids


@dataclass(frozen=True)
class ImageSource:
    train: Labelled
    eval: Labelled | None
    classes: list[str] | None  # None where the format has only numbers
    warnings: list[str] = field(default_factory=list)
