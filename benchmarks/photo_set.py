"""JPEGs like ImageNet's: 500x375, and about 100 kB. They are cut from the photographs that scikit-image ships."""

import importlib.resources

import numpy as np
from PIL import Image

from benchmarks.image_work import encoded

_ORIGINALS = ("astronaut.png", "coffee.png", "motorcycle_left.png", "rocket.jpg", "ihc.png", "hubble_deep_field.jpg")
CLASSES = 10


def photos(count: int) -> list[tuple[bytes, int]]:
    """Each is another cut, with or without subsampled colour, and has a label."""
    originals = [Image.open(importlib.resources.files("skimage") / "data" / name).convert("RGB") for name in _ORIGINALS]
    random, made = np.random.default_rng(0), []
    for number in range(count):
        original = originals[random.integers(len(originals))]
        left, top = (int(random.integers(side)) for side in (original.width - 499, original.height - 374))
        options = {"quality": int(random.integers(92, 99)), "subsampling": int(random.choice([0, 2]))}
        made.append((encoded(original.crop((left, top, left + 500, top + 375)), "JPEG", **options), number % CLASSES))
    return made
