"""JPEGs like ImageNet's: 500x375, and about 100 kB. They are cut from the photographs that scikit-image ships."""

import importlib.resources
import io
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

_ORIGINALS = ("astronaut.png", "coffee.png", "motorcycle_left.png", "rocket.jpg", "ihc.png", "hubble_deep_field.jpg")
CLASSES = 10


def encoded(image: Image.Image, kind: str, **options: Any) -> bytes:
    stream = io.BytesIO()
    image.save(stream, kind, **options)
    return stream.getvalue()


def class_folders(folder: Path, samples: list[tuple[bytes, int]], extension: str) -> Path:
    for label in {label for _, label in samples}:
        (folder / str(label)).mkdir(parents=True)
    for number, (content, label) in enumerate(samples):
        (folder / f"{label}/{number}.{extension}").write_bytes(content)
    return folder


def phone_photos(count: int) -> list[tuple[bytes, int]]:
    """Of 4032x3024, and about 3 MB, as phones write them. Each is a mosaic of enlarged cuts, with a sensor's noise."""
    random, tiles, made = np.random.default_rng(0), [], []
    for content, _ in photos(24):
        tile = np.asarray(Image.open(io.BytesIO(content)).resize((1008, 756), Image.BICUBIC))
        tiles.append((tile + random.normal(0, 2, (756, 1008, 1))).clip(0, 255).astype(np.uint8))
    for number in range(count):
        mosaic = np.vstack([np.hstack([tiles[n] for n in row]) for row in random.integers(len(tiles), size=(4, 4))])
        made.append((encoded(Image.fromarray(mosaic), "JPEG", quality=92, subsampling=2), number % CLASSES))
    return made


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


def tinted(count: int, classes: int) -> list[tuple[bytes, int]]:
    """JPEGs that need no originals, and whose label a model can learn from any crop: it is their hue."""
    random, made = np.random.default_rng(0), []
    for number in range(count):
        label, blots = number % classes, random.integers(120, 256, (12, 16, 3), np.uint8)
        blots[..., 0] = label * 256 // classes
        image = Image.frombytes("HSV", (16, 12), blots.tobytes()).convert("RGB").resize((320, 240), Image.BICUBIC)
        made.append((encoded(image, "JPEG", quality=90), label))
    return made
