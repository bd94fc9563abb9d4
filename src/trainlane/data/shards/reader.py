"""Reads samples from shards by number, in as few reads as possible, and checks every byte of them."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, Self

import numpy as np
from numpy.typing import NDArray

from trainlane.data.order import Ids
from trainlane.data.shards import cache
from trainlane.data.shards.format import DAMAGED, INDEX, MANIFEST, Manifest, Shard, index_path, record_checksums
from trainlane.data.sources import tars
from trainlane.errors import TrainlaneError

_MAX_START = 1 << 43  # a file system may refuse to seek further
_PIECE_BYTES = 4 << 20


@dataclass(frozen=True)
class Samples:
    """One member of each sample, as places in one buffer. Taking a subset copies none of their bytes."""

    buffer: NDArray[np.uint8]
    ids: Ids
    offsets: Ids
    lengths: Ids
    labels: Ids
    precomputed: NDArray[np.float32] | None = None  # see `SupportsPrecompute`
    partners: Ids | None = None  # see `SupportsMixing`

    def __len__(self) -> int:
        return len(self.ids)

    def take(self, rows: Ids) -> Self:
        return type(self)(self.buffer, self.ids[rows], self.offsets[rows], self.lengths[rows], self.labels[rows])

    def content(self, row: int) -> memoryview:
        return self.buffer[self.offsets[row] : self.offsets[row] + self.lengths[row]].data

    def tails(self, size: int) -> NDArray[np.uint8]:
        """The last `size` bytes of every sample, as the rows of one array."""
        views = np.ndarray((len(self.buffer) - size + 1, size), np.uint8, self.buffer, strides=(1, 1))
        return views[self.offsets + self.lengths - size]


def _damaged(dataset: Path, path: Path, problem: str) -> NoReturn:
    owner = (
        path.parent if index_path(path.parent, path.name).exists() and (path.parent / MANIFEST).exists() else dataset
    )
    for folder in {dataset, owner}:  # a mix reads the shards of other datasets
        with contextlib.suppress(OSError):
            (folder / DAMAGED).write_text(f"{path.name} {problem}\n", errors="backslashreplace")
    remedy = "Run again to have the dataset written afresh"
    if path.parent != owner:
        remedy = "It is read in place, so it must stay as it was, and be at this path on every node"
    raise TrainlaneError(f"The shard {path} {problem}. {remedy}.")


def check_sizes(folder: Path, manifest: Manifest) -> None:
    """Find missing and cut files at once. Wrong bytes are found as they are read."""
    for shard in (shard for split in manifest.splits.values() for shard in split.shards):
        sizes = {index_path(folder, shard.name): shard.samples * INDEX.itemsize}
        if not shard.path:  # a change in the others gives another dataset
            sizes[shard.file(folder)] = shard.bytes
        for file, expected in sizes.items():
            if not file.exists():
                _damaged(folder, file, "is missing")
            if (size := file.stat().st_size) != expected:
                _damaged(folder, file, f"is cut or damaged: it has {size:,} bytes instead of {expected:,}")


def _runs(continues: NDArray[np.bool_]) -> Iterator[tuple[int, int]]:
    """The bounds of each run, given for every item but the first whether it continues the one before."""
    return itertools.pairwise([0, *(np.flatnonzero(~continues) + 1).tolist(), len(continues) + 1])


class SplitReader:
    """One split of a dataset. Several threads may read at once."""

    def __init__(self, folder: Path, split: str) -> None:
        self.split = Manifest.load(folder / MANIFEST).splits[split]
        self.sample_bytes = self.split.bytes // self.split.samples
        self._folder, self.cache = folder, cache.of_node()
        self._firsts = np.cumsum([0, *(shard.samples for shard in self.split.shards)])

    def read(self, ids: Ids, member: str = "") -> Samples:
        """The samples' main members, or those named `member`, such as `cls` or `rejected.npy`.

        Each run of neighbours in a shard costs one read of the index, and one of the shard.
        """
        if not len(ids):
            return Samples(np.empty(0, np.uint8), ids, ids, ids, ids)
        places = ids * self.split.stride % self.split.samples
        stored_order = np.argsort(places, kind="stable")
        places = places[stored_order]
        numbers = np.searchsorted(self._firsts, places, side="right") - 1
        groups = [(self.split.shards[numbers[a]], slice(a, b)) for a, b in _runs(np.diff(numbers) == 0)]
        places -= self._firsts[numbers]
        rows = np.concatenate([self._rows(shard, places[group]) for shard, group in groups])
        files = [(shard.file(self._folder), group) for shard, group in groups]
        are_alike = all((rows[name] == rows[name][0]).all() for name in ("size", "offset", "length"))
        is_mostly_tar = are_alike and rows["length"][0] < rows["size"][0] // 2
        buffer, offsets = (self._main_members if is_mostly_tar and not member else self._records)(files, rows)
        lengths = rows["length"]
        if member:
            offsets, lengths = self._locate(member, buffer, offsets - rows["offset"], rows["size"])
        columns = np.empty((3, len(ids)), np.int64)
        columns[:, stored_order] = offsets, lengths, rows["label"]
        return Samples(buffer, ids, *columns)

    def labels(self) -> Ids:
        """Those of all samples. The checksums that cover them take in the samples too, so these are read."""
        count = self.split.samples
        parts = np.array_split(np.arange(count), count // 256 + 1)
        return np.concatenate([self.read(part).labels for part in parts])

    def _locate(self, member: str, buffer: NDArray[np.uint8], starts: Ids, sizes: Ids) -> tuple[Ids, Ids]:
        """The index has only the main member, so another is found by its record's tar headers."""
        places = []
        for start, size in zip(starts.tolist(), sizes.tolist(), strict=True):
            found = tars.locate(buffer[start : start + size].tobytes())
            if member not in found:
                raise TrainlaneError(f"A sample of {self._folder} has no member '{member}', only {', '.join(found)}.")
            places.append(found[member])
        offsets, lengths = np.array(places).T
        return starts + offsets, lengths

    def _records(self, files: list[tuple[Path, slice]], rows: NDArray[np.void]) -> tuple[NDArray[np.uint8], Ids]:
        bounds = np.concatenate([[0], np.cumsum(rows["size"], dtype=np.int64)])
        buffer = np.empty(bounds[-1], np.uint8)
        for path, group in files:
            self._fill(path, rows[group], buffer[bounds[group.start] : bounds[group.stop]])
        return buffer, bounds[:-1] + rows["offset"]

    def _main_members(self, files: list[tuple[Path, slice]], rows: NDArray[np.void]) -> tuple[NDArray[np.uint8], Ids]:
        """Small records are mostly headers and padding. Those pass through the processor's cache, and are not kept."""
        size, offset, length = (int(rows[name][0]) for name in ("size", "offset", "length"))
        kept = np.empty((len(rows), length), np.uint8)
        piece = np.empty((min(_PIECE_BYTES // size + 1, len(rows)), size), np.uint8)
        for path, group in files:
            for first in range(group.start, group.stop, len(piece)):
                part = slice(first, min(first + len(piece), group.stop))
                records = piece[: part.stop - first]
                self._fill(path, rows[part], records.ravel())
                kept[part] = records[:, offset : offset + length]
        return kept.ravel(), np.arange(len(rows)) * length

    def _read(self, path: Path, pieces: Iterable[tuple[int, memoryview]]) -> None:
        try:
            with self.cache.open(path) if self.cache else path.open("rb", buffering=0) as file:
                for start, into in pieces:
                    file.seek(start)
                    while len(into):
                        into = into[file.readinto(into) or _damaged(self._folder, path, "is cut short") :]
        except FileNotFoundError:
            _damaged(self._folder, path, "is missing")

    def _rows(self, shard: Shard, places: Ids) -> NDArray[np.void]:
        path, rows = index_path(self._folder, shard.name), np.empty(len(places), INDEX)
        runs = _runs(np.diff(places) == 1)
        self._read(path, ((int(places[a]) * INDEX.itemsize, rows[a:b].view(np.uint8).data) for a, b in runs))
        if rows["size"].max() > shard.bytes or rows["start"].max() > _MAX_START:
            _damaged(self._folder, path, "is corrupt")
        return rows

    def _fill(self, path: Path, rows: NDArray[np.void], into: NDArray[np.uint8]) -> None:
        starts, sizes, view = rows["start"], rows["size"], into.data
        ends = np.cumsum(sizes, dtype=np.int64)
        runs = _runs(starts[1:] == starts[:-1] + sizes[:-1])
        self._read(path, ((int(starts[a]), view[ends[a] - sizes[a] : ends[b - 1]]) for a, b in runs))
        wrong = np.flatnonzero(record_checksums(view, rows) != rows["checksum"])
        if len(wrong):
            _damaged(self._folder, path, f"is corrupt: the sample at byte {starts[wrong[0]]:,} fails its checksum")
