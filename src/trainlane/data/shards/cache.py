"""Reads shards through the node's cache, which `node.shard_cache` provides. docs/shard-cache.md describes it.

The cache is one sparse file. Each shard or index has a region in it: a checksum for each block, then the blocks.
A block whose checksum fails is absent or damaged, and either way comes from the volume. A small table in shared memory
holds the regions and the cache's state, and its locks let only one reader on the node fetch a block.
"""

import contextlib
import fcntl
import functools
import io
import itertools
import os
import struct
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel
from xxhash import xxh3_64_digest, xxh3_128_digest

from trainlane import console
from trainlane.data.shards import disks
from trainlane.workspace.observations import CACHE_VARIABLE, CacheState, Reads

HANDLE_VARIABLE = "TRAINLANE_SHARD_CACHE_HANDLE"  # from a node to its ranks

_BLOCK = 4096  # a page, so that scattered samples bring no more with them than the kernel would read anyway
_SUM = 8
_PIECE_BLOCKS = 1024
_STATES: tuple[CacheState, ...] = get_args(CacheState)
_HEADER = 2  # of the table: the state, and the last one that the user was told of
_ENTRY = struct.Struct("16sqq")  # a path's digest, its region's start and the file's size
_FLOCK = struct.Struct("hhqqi4x")
_NOTICES: dict[CacheState, str] = {
    "no disk": "this node has no local disk for its shard cache, so each epoch reads from the volume",
    "full": "this node's disk has no room for more shards, so the rest are read from the volume each time",
    "failed": "this node's shard cache cannot be read or written, so shards are read from the volume",
}


class Handle(BaseModel):
    """How a rank finds the cache. Its files have no names, so they are opened through the node's process."""

    table: str
    table_inode: int
    data: str = ""
    named: str = ""  # the user's folder. With one, files on a local disk are cached too
    limit_bytes: int = 0
    spare_bytes: int = 0  # to leave free on the disk


def set_state(table: int, state: CacheState) -> None:
    os.pwrite(table, bytes([_STATES.index(state)]), 0)


def new_table(state: CacheState) -> int:
    table = os.memfd_create("trainlane-shard-cache")
    os.ftruncate(table, _HEADER)
    set_state(table, state)
    return table


def _blocks(size: int) -> int:
    return -(-size // _BLOCK)


def _region_blocks(size: int) -> tuple[int, int]:
    """Those that a file's checksums take, and its bytes."""
    return _blocks(_blocks(size) * _SUM), _blocks(size)


def _sums(content: memoryview) -> bytes:
    return b"".join([xxh3_64_digest(content[start : start + _BLOCK]) for start in range(0, len(content), _BLOCK)])


class ShardCache:
    """One process's use of the cache. Several threads may read at once."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self._table = os.open(handle.table, os.O_RDWR)
        if os.fstat(self._table).st_ino != handle.table_inode:  # another process has the node's id by now
            os.close(self._table)
            raise FileNotFoundError(handle.table)
        self._data = os.open(handle.data, os.O_RDWR) if handle.data else -1
        self._regions: dict[Path, tuple[int, int] | None] = {}
        self._counting = threading.Lock()
        self._reads = Reads()
        self._is_needed = False

    @property
    def reads(self) -> Reads:
        return self._reads.model_copy(update={"cache": self._state if self._is_needed else "not needed"})

    def count(self, *, volume: int = 0, cache: int = 0) -> None:
        with self._counting:
            self._reads.volume_bytes += volume
            self._reads.cache_bytes += cache

    @property
    def _state(self) -> CacheState:
        return _STATES[os.pread(self._table, 1, 0)[0]]

    @contextlib.contextmanager
    def locked(self, start: int, length: int) -> Iterator[None]:
        """Against the node's other processes and this one's other threads, as the lock belongs to a new descriptor."""
        descriptor = os.open(f"/proc/self/fd/{self._table}", os.O_RDWR)
        try:
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLKW, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, length, 0))
            yield
        finally:
            with contextlib.suppress(OSError):  # closing would not do if the process has forked meanwhile
                fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_UNLCK, os.SEEK_SET, start, length, 0))
            os.close(descriptor)

    def open(self, path: Path) -> io.RawIOBase:
        if path not in self._regions:
            is_wanted = bool(self._handle.named) or disks.kind(path) == "network"
            self._is_needed |= is_wanted
            self._regions[path] = self._region(path) if is_wanted and self._handle.data else None
        if self._is_needed:
            self._tell()
        region = self._regions[path]
        return _CachedFile(self, path, *region) if region and self._state != "failed" else path.open("rb", buffering=0)

    def _region(self, path: Path) -> tuple[int, int] | None:
        """Its start, and the file's size. The first process to ask adds it after the last one."""
        key, size = xxh3_128_digest(os.fsencode(path)), path.stat().st_size
        try:
            with self.locked(0, 1):
                table = os.pread(self._table, os.fstat(self._table).st_size, _HEADER)
                if (place := table.find(key)) >= 0:
                    return _ENTRY.unpack_from(table, place)[1:]
                start = _BLOCK  # the first bytes' locks are the table's
                if table:
                    _, last, last_size = _ENTRY.unpack_from(table, len(table) - _ENTRY.size)
                    start = last + sum(_region_blocks(last_size)) * _BLOCK
                os.pwrite(self._table, _ENTRY.pack(key, start, size), _HEADER + len(table))
                return start, size
        except OSError:
            self.stop("failed")
            return None

    def load(self, start: int, into: memoryview) -> None:
        """What cannot be read is left as it was, for the checksums to refuse."""
        try:
            os.preadv(self._data, [into], start)
        except OSError:
            self.stop("failed")

    def store(self, *pieces: tuple[int, bytes | memoryview]) -> None:
        if self._state != "on":
            return
        size, handle = sum(len(content) for _, content in pieces), self._handle
        try:
            is_within_limit = os.fstat(self._data).st_blocks * 512 + size <= handle.limit_bytes
            has_room = is_within_limit and disks.free_bytes(self._data) - size >= handle.spare_bytes
            if not has_room or any(os.pwrite(self._data, content, start) < len(content) for start, content in pieces):
                self.stop("full")
        except OSError as error:
            self.stop("full" if error.errno in disks.NO_ROOM else "failed")

    def stop(self, state: CacheState) -> None:
        set_state(self._table, state)
        self._tell()

    def _tell(self) -> None:
        """Once for the node."""

        def is_news() -> bool:
            state, told = os.pread(self._table, _HEADER, 0)
            return not told and _STATES[state] in _NOTICES

        if is_news():
            with contextlib.ExitStack() as stack:
                with contextlib.suppress(OSError):  # locking may be what failed
                    stack.enter_context(self.locked(1, 1))
                if is_news():
                    os.pwrite(self._table, b"\1", 1)
                    console.note(f"{_NOTICES[self._state]}; {self._remedy}")

    @property
    def _remedy(self) -> str:
        if self._handle.named and not self._handle.data:
            return f"{CACHE_VARIABLE} names {self._handle.named}, which is not a writable folder on one"
        return f"{CACHE_VARIABLE} can name a folder on another disk"


class _CachedFile(io.RawIOBase):
    """The file on the volume is opened only if a block is not in the cache."""

    def __init__(self, cache: ShardCache, path: Path, region: int, size: int) -> None:
        self._cache, self._path, self._size = cache, path, size
        self._sums_at, self._blocks_at = region, region + _region_blocks(size)[0] * _BLOCK
        self._source: io.RawIOBase | None = None
        self._position = 0

    def close(self) -> None:
        if self._source:
            self._source.close()
        super().close()

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        assert whence == os.SEEK_SET
        self._position = offset
        return offset

    def readinto(self, into: Any) -> int:
        first, skipped = divmod(self._position, _BLOCK)
        end = min(_blocks(self._position + len(into)), first + _PIECE_BLOCKS) * _BLOCK
        content = memoryview(bytearray(max(min(end, self._size) - first * _BLOCK, 0)))
        fetched = 0
        if missing := self._load(first, content):
            with contextlib.ExitStack() as stack:
                try:
                    stack.enter_context(self._cache.locked(self._blocks_at + first * _BLOCK, len(content)))
                    missing = self._load(first, content)  # another reader may have been at it
                except OSError:
                    self._cache.stop("failed")
                for part in missing:
                    if not self._fetch(first + part.start // _BLOCK, content[part]):
                        return 0
                    fetched += len(content[part])
        wanted = content[skipped : skipped + len(into)]
        into[: len(wanted)] = wanted
        self._position += len(wanted)
        self._cache.count(volume=fetched, cache=max(len(wanted) - fetched, 0))
        return len(wanted)

    def _load(self, first: int, content: memoryview) -> list[slice]:
        """Fill `content` from the cache. Gives the parts of it that are still missing."""
        kept = bytearray(_blocks(len(content)) * _SUM)
        self._cache.load(self._sums_at + first * _SUM, memoryview(kept))
        if kept == bytes(len(kept)):
            return [slice(0, len(content))] if content else []
        self._cache.load(self._blocks_at + first * _BLOCK, content)
        if (found := _sums(content)) == kept:
            return []
        wrong = [found[place : place + _SUM] != kept[place : place + _SUM] for place in range(0, len(kept), _SUM)]
        groups = itertools.groupby(range(len(wrong)), wrong.__getitem__)
        runs = (list(run) for is_wrong, run in groups if is_wrong)
        return [slice(run[0] * _BLOCK, (run[-1] + 1) * _BLOCK) for run in runs]

    def _fetch(self, first: int, content: memoryview) -> bool:
        """False if the file has become shorter."""
        source = self._source = self._source or self._path.open("rb", buffering=0)
        source.seek(first * _BLOCK)
        rest = content
        while rest:
            if not (count := source.readinto(rest)):
                return False
            rest = rest[count:]
        self._cache.store((self._blocks_at + first * _BLOCK, content), (self._sums_at + first * _SUM, _sums(content)))
        return True


@functools.cache
def _of_handle(handle: str) -> ShardCache | None:
    with contextlib.suppress(OSError, ValueError):
        return ShardCache(Handle.model_validate_json(handle))
    return None


def of_node() -> ShardCache | None:
    """None outside a node's ranks."""
    handle = os.environ.get(HANDLE_VARIABLE)
    return _of_handle(handle) if handle else None
