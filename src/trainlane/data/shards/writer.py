"""Writes samples as WebDataset tars. The same samples always give the same bytes.

`tarfile` spends far longer on a header than a small image takes to write, so headers are packed here,
a chunk at a time. `pack` is the part that runs in parallel; `write_split` only appends its results.
"""

import itertools
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128

from trainlane.data.order import Ids
from trainlane.data.shards.format import INDEX, Shard, Split, index_path, record_checksums

BLOCK = 512
_KEY_DIGITS = 10
_PADDING = [bytes(-size % BLOCK) for size in range(BLOCK)]
_END = bytes(2 * BLOCK)

Bytes = NDArray[np.uint8]


def _template() -> Bytes:
    """A ustar header with zeros for the key, the extension and the size."""
    header = bytearray(BLOCK)
    header[_KEY_DIGITS] = ord(".")
    header[100:157] = b"0000644\0" + b"0000000\0" * 2 + bytes(12) + b"00000000000\0" + b" " * 8 + b"0"
    header[257:265] = b"ustar\x0000"
    return np.frombuffer(header, np.uint8)


_TEMPLATE = _template()


@dataclass(frozen=True)
class Members:
    """One member of each sample in a chunk."""

    extensions: Sequence[str]  # up to four letters each
    contents: Sequence[bytes]


@dataclass(frozen=True)
class Packed:
    """A chunk of samples as tar records, with index rows that count from the chunk's start."""

    records: bytes | memoryview
    rows: NDArray[np.void]


def _digits(values: NDArray[np.int64], width: int, base: int) -> NDArray[np.int64]:
    return values[:, None] // base ** np.arange(width - 1, -1, -1) % base + ord("0")


def _fill_headers(headers: Bytes, first: int, extensions: Sequence[str], sizes: NDArray[np.int64]) -> None:
    """One extension may stand for all."""
    key, size = _digits(first + np.arange(len(sizes)), _KEY_DIGITS, 10), _digits(sizes, 11, 8)
    letters = np.array(extensions, "S4").view(np.uint8).reshape(-1, 4)
    headers[:] = _TEMPLATE
    headers[:, :_KEY_DIGITS], headers[:, _KEY_DIGITS + 1 : _KEY_DIGITS + 5], headers[:, 124:135] = key, letters, size
    checksum = int(_TEMPLATE.sum()) + key.sum(axis=1) + letters.sum(axis=1, dtype=np.int64) + size.sum(axis=1)
    headers[:, 148:154] = _digits(checksum, 6, 8)
    headers[:, 154] = 0


def _indexed(records: bytes | memoryview, rows: NDArray[np.void], labels: Sequence[int] | Ids) -> Packed:
    rows["offset"], rows["label"] = BLOCK, labels
    rows["start"] = np.cumsum(rows["size"]) - rows["size"]
    rows["checksum"] = record_checksums(memoryview(records), rows)
    return Packed(records, rows)


def pack(first: int, members: Sequence[Members], labels: Sequence[int]) -> Packed:
    """Pack the samples numbered from `first`. The index points at each sample's first member."""
    columns: list[Sequence[bytes]] = []
    rows, headers = np.zeros(len(labels), INDEX), np.empty((len(labels), BLOCK), np.uint8)
    for member in members:
        sizes = np.array([len(content) for content in member.contents], np.int64)
        if not columns:
            rows["length"] = sizes
        rows["size"] += (BLOCK + sizes + -sizes % BLOCK).astype(np.uint32)
        _fill_headers(headers, first, member.extensions, sizes)
        padding = [_PADDING[remainder] for remainder in (sizes % BLOCK).tolist()]
        columns += [headers.view(f"V{BLOCK}").ravel().tolist(), member.contents, padding]
    return _indexed(b"".join(itertools.chain.from_iterable(zip(*columns, strict=True))), rows, labels)


def pack_rows(first: int, extension: str, prefix: bytes, contents: Bytes, labels: Ids) -> Packed:
    """What `pack` gives for `prefix` and a row of `contents`, with a `.cls` member, but without a loop over them."""
    count, length = len(contents), len(prefix) + contents.shape[1]
    second = BLOCK + length + -length % BLOCK
    records = np.zeros((count, second + 2 * BLOCK), np.uint8)
    _fill_headers(records[:, :BLOCK], first, [extension], np.full(count, length))
    records[:, BLOCK : BLOCK + len(prefix)] = np.frombuffer(prefix, np.uint8)
    records[:, BLOCK + len(prefix) : BLOCK + length] = contents
    digits = np.array(labels, "S10").view(np.uint8).reshape(count, -1)
    _fill_headers(records[:, second : second + BLOCK], first, ["cls"], np.count_nonzero(digits, axis=1))
    records[:, second + BLOCK : second + BLOCK + digits.shape[1]] = digits
    rows = np.zeros(count, INDEX)
    rows["length"], rows["size"] = length, records.shape[1]
    return _indexed(records.ravel().data, rows, labels)


class _OpenShard:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._tar = path.open("wb")
        self._index = index_path(path.parent, path.name).open("wb")
        self._digest = xxh3_128()  # SHA-256 cannot be shared between cores, and would take longer than the writing
        self.bytes = self.samples = 0

    def append(self, records: bytes | memoryview, rows: NDArray[np.void]) -> None:
        rows = rows.copy()
        rows["start"] = self.bytes + np.cumsum(rows["size"]) - rows["size"]
        self._index.write(rows.tobytes())
        self._digest.update(records)
        self._tar.write(records)
        if hasattr(os, "posix_fadvise"):  # the disk starts at once, and the source keeps its place in the page cache
            os.posix_fadvise(self._tar.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        self.bytes += len(records)
        self.samples += len(rows)

    def close(self) -> Shard:
        self.append(_END, np.zeros(0, INDEX))
        for file in (self._tar, self._index):
            file.flush()
            os.fsync(file.fileno())
            file.close()
        return Shard(name=self._path.name, samples=self.samples, bytes=self.bytes, xxh128=self._digest.hexdigest())


def write_split(folder: Path, split: str, chunks: Iterable[Packed], shard_size: int) -> Split:
    """Append chunks to `SPLIT-000000.tar` and its successors, each as full as `shard_size` allows."""
    shards: list[Shard] = []
    current: _OpenShard | None = None
    for chunk in chunks:
        rows = chunk.rows
        while len(rows):
            current = current or _OpenShard(folder / f"{split}-{len(shards):06}.tar")
            start = int(rows["start"][0])
            ends = (rows["start"] + rows["size"]).astype(np.int64)
            fitting = int(np.searchsorted(ends - start, shard_size - len(_END) - current.bytes, side="right"))
            if taken := fitting or int(current.samples == 0):  # a sample larger than a shard gets its own
                current.append(memoryview(chunk.records)[start : ends[taken - 1]], rows[:taken])
                rows = rows[taken:]
            if len(rows):
                shards.append(current.close())
                current = None
    if current:
        shards.append(current.close())
    return Split(samples=sum(shard.samples for shard in shards), shards=shards)
