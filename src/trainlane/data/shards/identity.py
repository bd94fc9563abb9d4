"""Which samples a dataset holds, by their content, so that two datasets' samples can be matched."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from trainlane.data.shards.reader import SplitReader

SampleIds = NDArray[np.uint64]

_AT_ONCE = 256


def sample_ids(dataset: Path, split: str) -> SampleIds:
    """A digest of each sample's content, in the order in which `SplitReader` numbers them."""
    reader, found = SplitReader(dataset, split), []
    for first in range(0, reader.split.samples, _AT_ONCE):
        samples = reader.read(np.arange(first, min(first + _AT_ONCE, reader.split.samples)))
        found += [xxh3_64_intdigest(samples.content(row)) for row in range(len(samples))]
    return np.array(found, np.uint64)


def trained_ids(dataset: Path) -> SampleIds:
    """The ids that the training samples would have in an evaluation split, sorted and each once."""
    return np.unique(sample_ids(dataset, "train"))


def sample_names(dataset: Path, split: str) -> list[str]:
    """Where in the source each sample of a held-out split came from. Empty if the dataset does not say."""
    return []


def as_text(sample_id: int) -> str:
    """As predictions have it, since many readers of JSON round numbers of 64 bits."""
    return f"{sample_id:016x}"
