"""The stored form of a dataset: its manifest, and the index beside each shard."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field
from xxhash import xxh3_64_intdigest

from trainlane.workspace.files import key_of
from trainlane.workspace.records import Record

MANIFEST = "manifest.json"
DAMAGED = "DAMAGED"  # left by a reader that met a bad shard, so that the next run writes the dataset again

# One row for each sample. A record is all the sample's members, with their tar headers and padding.
INDEX = np.dtype(
    [
        ("start", "<u8"),  # of the record, in the shard
        ("size", "<u4"),
        ("offset", "<u4"),  # of the main member's bytes, in the record
        ("length", "<u4"),
        ("label", "<u4"),
        ("checksum", "<u8"),  # XXH3 of the record, XOR its row's key
    ]
)


def row_keys(rows: NDArray[np.void]) -> NDArray[np.uint64]:
    """Mixing these into the checksums makes them cover the index as well as the records."""
    offset, length, label = (rows[name].astype(np.uint64) for name in ("offset", "length", "label"))
    return (length << np.uint64(32)) + (offset << np.uint64(20)) + label


def record_checksums(records: memoryview, rows: NDArray[np.void]) -> NDArray[np.uint64]:
    """For records that lie end to end."""
    sizes = rows["size"]
    pieces: Iterable[memoryview]
    if (sizes == sizes[0]).all():
        pieces = cast(Any, np.frombuffer(records, np.uint8).reshape(len(rows), -1))  # rows come quicker than slices
    else:
        ends = np.cumsum(sizes).tolist()
        pieces = map(records.__getitem__, map(slice, [0, *ends], ends))
    return np.fromiter(map(xxh3_64_intdigest, pieces), np.uint64, len(rows)) ^ row_keys(rows)


def spreading_stride(count: int) -> int:
    """The golden section, which spreads neighbours most evenly."""
    return next(stride for stride in range(round(count * 0.618034), 2 * count) if math.gcd(stride, count) == 1)


def index_path(dataset: Path, shard_name: str) -> Path:
    return (dataset / shard_name).with_suffix(".idx")


class Shard(BaseModel):
    name: str
    samples: int
    bytes: int  # of its samples' records, where a tar is read in place; else of the file
    xxh128: str  # of the whole file, as `xxhsum -H2` prints it
    path: str = ""  # of a tar that is read in place: absolute, or relative to the dataset's folder

    def file(self, dataset: Path) -> Path:
        return dataset / (self.path or self.name)


class Split(BaseModel):
    samples: int
    shards: list[Shard]
    stride: int = 1  # sample k is the one stored at k * stride % samples, which mixes tars that came sorted
    selection: str = ""  # for tars that are read in place, a digest of which samples count, and of their labels

    @property
    def bytes(self) -> int:
        return sum(shard.bytes for shard in self.shards)


class Manifest(Record):
    task: str
    format: str
    classes: list[str] = Field(default_factory=list)
    splits: dict[str, Split]
    details: dict[str, Any] = Field(default_factory=dict)  # what the task needs to know of the samples
    notes: list[str] = Field(default_factory=list)
    warnings: list[str] = Field(default_factory=list)

    @property
    def digest(self) -> str:
        """Equal for two datasets exactly when they hold the same shards and classes."""
        splits = {
            name: [split.stride, split.selection, *(shard.xxh128 for shard in split.shards)]
            for name, split in self.splits.items()
        }
        return key_of(self.classes, splits)
