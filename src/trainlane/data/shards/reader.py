"""Reads samples from shards by number, in as few reads as possible, and checks every byte of them."""

import contextlib
import itertools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn, Self

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from trainlane.data.order import Ids
from trainlane.data.shards.format import DAMAGED, INDEX, MANIFEST, Manifest, checksum_seeds, index_path
from trainlane.errors import TrainlaneError


@dataclass(frozen=True)
class Samples:
    """Some samples' main members, as places in one buffer. Taking a subset copies none of their bytes."""

    buffer: NDArray[np.uint8]
    ids: Ids
    offsets: Ids
    lengths: Ids
    labels: Ids

    def __len__(self) -> int:
        return len(self.ids)

    def take(self, rows: Ids) -> Self:
        return replace(
            self,
            ids=self.ids[rows],
            offsets=self.offsets[rows],
            lengths=self.lengths[rows],
            labels=self.labels[rows],
        )

    def content(self, row: int) -> memoryview:
        return self.buffer[self.offsets[row] : self.offsets[row] + self.lengths[row]].data

    def tails(self, size: int) -> NDArray[np.uint8]:
        """The last `size` bytes of every sample, as the rows of one array."""
        views = np.ndarray((len(self.buffer) - size + 1, size), np.uint8, self.buffer, strides=(1, 1))
        return views[self.offsets + self.lengths - size]


def _damaged(path: Path, problem: str) -> NoReturn:
    with contextlib.suppress(OSError):
        (path.parent / DAMAGED).write_text(f"{path.name} {problem}\n")
    raise TrainlaneError(f"The shard {path} {problem}. Run again to have the dataset written afresh.")


def check_sizes(folder: Path, manifest: Manifest) -> None:
    """Find missing and cut files at once. Wrong bytes are found as they are read."""
    for shard in (shard for split in manifest.splits.values() for shard in split.shards):
        path = folder / shard.name
        for file, expected in ((path, shard.bytes), (index_path(path), shard.samples * INDEX.itemsize)):
            if not file.exists():
                _damaged(file, "is missing")
            if (size := file.stat().st_size) != expected:
                _damaged(file, f"is cut or damaged: it has {size:,} bytes instead of {expected:,}")


class SplitReader:
    """One split of a dataset. Several threads may read at once."""

    def __init__(self, folder: Path, split: str) -> None:
        self.split = Manifest.load(folder / MANIFEST).splits[split]
        self._paths = [folder / shard.name for shard in self.split.shards]
        self._firsts = np.cumsum([0, *(shard.samples for shard in self.split.shards)])

    @property
    def sample_bytes(self) -> int:
        return self.split.bytes // self.split.samples

    def read(self, ids: Ids) -> Samples:
        """Each run of consecutive numbers within a shard costs one read."""
        shards = np.searchsorted(self._firsts, ids, side="right") - 1
        breaks = np.flatnonzero((np.diff(ids) != 1) | (np.diff(shards) != 0)) + 1
        runs = list(itertools.pairwise([0, *breaks.tolist(), len(ids)])) if len(ids) else []
        rows = np.empty(len(ids), INDEX)
        for first, last in runs:
            rows[first:last] = self._rows(shards[first], ids[first], last - first)
        ends = np.cumsum(rows["size"], dtype=np.int64)
        starts = ends - rows["size"]
        buffer = np.empty(rows["size"].sum(), np.uint8)
        for first, last in runs:
            self._fill(self._paths[shards[first]], rows[first:last], buffer[starts[first] : ends[last - 1]].data)
        return Samples(
            buffer,
            ids,
            starts + rows["offset"],
            rows["length"].astype(np.int64),
            rows["label"].astype(np.int64),
        )

    def _rows(self, shard: int, first: int, count: int) -> NDArray[np.void]:
        path = index_path(self._paths[shard])
        try:
            rows = np.fromfile(path, INDEX, count, offset=(first - self._firsts[shard]) * INDEX.itemsize)
        except FileNotFoundError:
            _damaged(path, "is missing")
        if len(rows) != count or rows["size"].sum() + rows["start"][0] > self.split.shards[shard].bytes:
            _damaged(path, "is cut or damaged")
        if (np.diff(rows["start"]) != rows["size"][:-1]).any():
            _damaged(path, "is corrupt")
        return rows

    def _fill(self, path: Path, rows: NDArray[np.void], into: memoryview) -> None:
        try:
            with path.open("rb") as file:
                file.seek(int(rows["start"][0]))
                if file.readinto(into) != len(into):
                    _damaged(path, "is cut short")
        except FileNotFoundError:
            _damaged(path, "is missing")
        bounds = itertools.pairwise([0, *np.cumsum(rows["size"]).tolist()])
        found = map(xxh3_64_intdigest, (into[start:end] for start, end in bounds), checksum_seeds(rows))
        wrong = np.flatnonzero(np.fromiter(found, np.uint64, len(rows)) != rows["checksum"])
        if len(wrong):
            _damaged(path, f"is corrupt: the sample at byte {rows['start'][wrong[0]]:,} fails its checksum")
