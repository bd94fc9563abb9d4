"""Writes samples as WebDataset tars. The same samples always give the same bytes.

`tarfile` spends far longer on a header than a small image takes to write, so headers are packed here,
a chunk at a time. `pack` is the part that runs in parallel; `write_split` only appends its results.
"""

import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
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

    extensions: Sequence[str]  # the members' names, such as `jpg` or `chosen.npy`: up to 88 ASCII characters
    contents: Sequence[bytes]


@dataclass(frozen=True)
class Packed:
    """A chunk of samples as tar records, with index rows that count from the chunk's start."""

    records: Bytes
    rows: NDArray[np.void]


def _digits(values: NDArray[np.integer], width: int, base: int) -> Bytes:
    digits, rest = np.empty((width, len(values)), np.uint8), values
    for place in reversed(range(width)):
        higher = rest // base  # by a scalar, NumPy divides many at once
        digits[place], rest = rest - higher * base, higher
    return digits.T + np.uint8(ord("0"))


def _number(headers: Sequence[Bytes], sums: Sequence[NDArray[np.int64]], first: int) -> None:
    """Give each member's headers their keys and checksums. `sums` add up their other bytes."""
    key = _digits(first + np.arange(len(headers[0])), _KEY_DIGITS, 10)
    key_sum = key.sum(axis=1, dtype=np.int64)
    for header, others in zip(headers, sums, strict=True):
        header[:, :_KEY_DIGITS], header[:, 148:154], header[:, 154] = key, _digits(others + key_sum, 6, 8), 0


def _headers(extensions: Sequence[str], sizes: NDArray[np.int64]) -> tuple[Bytes, NDArray[np.int64]]:
    """Headers that lack only their keys and checksums, and the sums of their bytes. One extension may stand for all."""
    names, name_start = np.array(extensions, "S"), _KEY_DIGITS + 1
    letters, size = names.view(np.uint8).reshape(-1, names.itemsize), _digits(sizes, 11, 8)
    headers = np.tile(_TEMPLATE, (len(sizes), 1))
    headers[:, name_start : name_start + names.itemsize], headers[:, 124:135] = letters, size
    return headers, int(_TEMPLATE.sum()) + letters.sum(axis=1, dtype=np.int64) + size.sum(axis=1, dtype=np.int64)


def _indexed(records: Bytes, rows: NDArray[np.void], labels: Sequence[int] | Ids) -> Packed:
    rows["offset"], rows["label"] = BLOCK, labels
    rows["start"] = np.cumsum(rows["size"]) - rows["size"]
    rows["checksum"] = record_checksums(records.data, rows)
    return Packed(records, rows)


def pack(first: int, members: Sequence[Members], labels: Sequence[int]) -> Packed:
    """Pack the samples numbered from `first`. The index points at each sample's first member."""
    columns: list[Sequence[bytes]] = []
    rows = np.zeros(len(labels), INDEX)
    for member in members:
        sizes = np.array([len(content) for content in member.contents], np.int64)
        if not columns:
            rows["length"] = sizes
        rows["size"] += (BLOCK + sizes + -sizes % BLOCK).astype(np.uint32)
        headers, sums = _headers(member.extensions, sizes)
        _number([headers], [sums], first)
        padding = [_PADDING[remainder] for remainder in (sizes % BLOCK).tolist()]
        columns += [headers.view(f"V{BLOCK}").ravel().tolist(), member.contents, padding]
    records = b"".join(itertools.chain.from_iterable(zip(*columns, strict=True)))
    return _indexed(np.frombuffer(records, np.uint8), rows, labels)


def pack_rows(first: int, extension: str, prefix: bytes, contents: Bytes, labels: Ids) -> Packed:
    """What `pack` gives for `prefix` and a row of `contents`, with a `.cls` member, but without a loop over them."""
    count, length = len(contents), len(prefix) + contents.shape[1]
    second = BLOCK + length + -length % BLOCK
    # All samples of a class start as copies of one record.
    classes, which = np.unique(labels, return_inverse=True)
    digits = classes.astype("S10").view(np.uint8).reshape(len(classes), -1)
    blanks = np.zeros((len(classes), second + 2 * BLOCK), np.uint8)
    blanks[:, :BLOCK], image_sum = _headers([extension], np.array([length]))
    blanks[:, BLOCK : BLOCK + len(prefix)] = np.frombuffer(prefix, np.uint8)
    blanks[:, second : second + BLOCK], label_sums = _headers(["cls"], np.count_nonzero(digits, axis=1))
    blanks[:, second + BLOCK : second + BLOCK + digits.shape[1]] = digits
    records = blanks[which]
    records[:, BLOCK + len(prefix) : BLOCK + length] = contents
    _number([records, records[:, second:]], [image_sum, label_sums[which]], first)
    rows = np.zeros(count, INDEX)
    rows["length"], rows["size"] = length, records.shape[1]
    return _indexed(records.ravel(), rows, labels)


class _OpenShard:
    def __init__(self, path: Path, flusher: Executor) -> None:
        self._path, self._flusher = path, flusher
        self._flushing: Future[None] | None = None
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
        if self._flushing is None or self._flushing.done():  # the disk works while we do, and not all at the end
            self._wait()
            self._flushing = self._flusher.submit(self._flush)
        self.bytes += len(records)
        self.samples += len(rows)

    def _flush(self) -> None:
        os.fsync(self._tar.fileno())
        if hasattr(os, "posix_fadvise"):  # the source keeps its place in the page cache
            os.posix_fadvise(self._tar.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def _wait(self) -> None:
        if self._flushing:
            self._flushing.result()  # the kernel reports a failed write only once

    def close(self) -> Shard:
        self.append(_END, np.zeros(0, INDEX))
        self._wait()
        for file in (self._tar, self._index):
            file.flush()
            os.fsync(file.fileno())
            file.close()
        return Shard(name=self._path.name, samples=self.samples, bytes=self.bytes, xxh128=self._digest.hexdigest())


def write_split(folder: Path, split: str, chunks: Iterable[Packed], shard_size: int) -> Split:
    """Append chunks to `SPLIT-000000.tar` and its successors, each as full as `shard_size` allows."""
    with ThreadPoolExecutor(1, "flush") as flusher:
        shards = _write(chunks, lambda number: _OpenShard(folder / f"{split}-{number:06}.tar", flusher), shard_size)
    return Split(samples=sum(shard.samples for shard in shards), shards=shards)


def remove_split(folder: Path, split: str) -> None:
    for path in list(folder.glob(f"{split}[-.]*")):
        path.unlink()


def _write(chunks: Iterable[Packed], start_shard: Callable[[int], _OpenShard], shard_size: int) -> list[Shard]:
    shards: list[Shard] = []
    current: _OpenShard | None = None
    for chunk in chunks:
        rows = chunk.rows
        while len(rows):
            current = current or start_shard(len(shards))
            start = int(rows["start"][0])
            ends = (rows["start"] + rows["size"]).astype(np.int64)
            fitting = int(np.searchsorted(ends - start, shard_size - len(_END) - current.bytes, side="right"))
            if taken := fitting or int(current.samples == 0):  # a sample larger than a shard gets its own
                current.append(chunk.records.data[start : ends[taken - 1]], rows[:taken])
                rows = rows[taken:]
            if len(rows):
                shards.append(current.close())
                current = None
    if current:
        shards.append(current.close())
    return shards
