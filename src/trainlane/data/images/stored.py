"""A look at a dataset's stored images."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from trainlane.data.images import codec, shrink
from trainlane.data.images.source import Pixels
from trainlane.data.images.survey import ImageDetails
from trainlane.data.shards.format import Manifest
from trainlane.data.shards.reader import Samples, SplitReader
from trainlane.data.splits import SampleIds


def _some(folder: Path, count: int) -> Iterator[memoryview]:
    reader = SplitReader(folder, "train")
    for sample in np.unique(np.linspace(0, reader.split.samples - 1, count).astype(np.int64)):
        yield reader.read(np.array([sample])).content(0)


def some_images(folder: Path, manifest: Manifest, count: int = 9) -> Iterator[Pixels]:
    details = ImageDetails.model_validate(manifest.details)
    for content in _some(folder, count):
        yield codec.decode(content, "A sample", details.channels, pixel_range=details.pixel_range)


def some_sizes(folder: Path, count: int = 64) -> list[tuple[int, int]]:
    """Each one's shorter and longer side."""
    return [(min(size), max(size)) for size in map(codec.size_of, _some(folder, count))]


def ids_of(samples: Samples, manifest: Manifest) -> SampleIds:
    details = ImageDetails.model_validate(manifest.details)
    if details.raw and details.shape and not details.max_side:
        return codec.pixel_ids(samples.tails(math.prod(details.shape)).reshape(-1, *details.shape))
    contents = (bytes(samples.content(row)) for row in range(len(samples)))

    def identify(content: bytes) -> int:
        original = shrink.original_id(content) if details.max_side else None
        return original or codec.identify(content, details.pixel_range)

    return np.array(list(map(identify, contents)), np.uint64)
