"""Walks tar files strictly, and finds the samples in those of WebDataset."""

import contextlib
import io
import itertools
import os
import tarfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from trainlane.data.sources.local import is_clutter
from trainlane.errors import InputError

NAMES = (".tar", ".tar.gz", ".tgz")
MAX_SAMPLE_BYTES = 1 << 30
_MAX_EXTENSION_BYTES = 1 << 20  # of a header's long name or attributes
_EXTENSIONS = (tarfile.XHDTYPE, tarfile.XGLTYPE, tarfile.SOLARIS_XHDTYPE, tarfile.GNUTYPE_LONGNAME, b"K")
_END = 2 * tarfile.BLOCKSIZE


class _StrictInfo(tarfile.TarInfo):
    """tarfile takes a cut or garbled header for the archive's end, and reads one of any size into memory."""

    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(tar)
        except (tarfile.HeaderError, ValueError, IndexError, OverflowError, RecursionError) as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(str(error)) from None

    def _proc_member(self, tar: tarfile.TarFile) -> Any:
        if self.size < 0 or (self.type in _EXTENSIONS and self.size > _MAX_EXTENSION_BYTES):
            raise tarfile.ReadError(f"a header claims {self.size:,} bytes")
        return super()._proc_member(tar)  # type: ignore[misc]


def members(file: IO[bytes], *, seekable: bool) -> Iterator[tuple[tarfile.TarFile, tarfile.TarInfo]]:
    with tarfile.open(mode="r:" if seekable else "r|", fileobj=file, tarinfo=_StrictInfo) as tar:
        while info := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]  # it would remember every entry
            if not 0 <= info.size < 1 << 43:
                raise tarfile.ReadError(f"{info.name} claims {info.size:,} bytes")
            yield tar, info


@dataclass(frozen=True)
class Sample:
    """Neighbouring members whose names agree up to the first dot."""

    where: str
    start: int
    record: bytes  # from the end of the sample before to the end of this one
    members: dict[str, tuple[int, int]]  # for each extension, an offset in the record and a length

    def content(self, extension: str) -> bytes:
        offset, length = self.members[extension]
        return self.record[offset : offset + length]


def _parts(name: str) -> tuple[str, str]:
    """A member's key and extension. What is no part of a sample has no extension."""
    folder, slash, base = name.rpartition("/")
    stem, _, extension = base.partition(".")
    is_stray = any(is_clutter(part) for part in name.split("/") if part not in (".", ".."))
    return folder + slash + stem, "" if is_stray else extension.lower()


def _groups(file: IO[bytes]) -> Iterator[tuple[str, list[tarfile.TarInfo]]]:
    named = (info for _, info in members(file, seekable=True) if not info.isdir() and _parts(info.name)[1])
    for key, group in itertools.groupby(named, lambda info: _parts(info.name)[0]):
        yield key, list(itertools.islice(group, 1000))


def locate(record: bytes) -> dict[str, tuple[int, int]]:
    """For each member of one sample's record, by its extension, an offset in the record and a length."""
    _, group = next(_groups(io.BytesIO(record + bytes(_END))))
    return {_parts(info.name)[1]: (info.offset_data, info.size) for info in group}


def holds_samples(path: Path) -> bool:
    """Whether a file begins as a plain tar of labelled images does."""
    with path.open("rb") as file, contextlib.suppress(tarfile.TarError):
        for _, group in _groups(file):
            extensions = {_parts(info.name)[1] for info in group}
            return len(extensions) > 1 and "cls" in extensions
    return False


def _sample(path: Path, file: IO[bytes], start: int, key: str, group: list[tarfile.TarInfo]) -> Sample:
    where, last = f"{path}: {key}", group[-1]
    size = last.offset_data + last.size + -last.size % tarfile.BLOCKSIZE - start
    found = {_parts(info.name)[1]: (info.offset_data - start, info.size) for info in group}
    if len(found) < len(group) or not all(info.isfile() and not info.issparse() for info in group):
        raise InputError(f"{where} has a member twice, or one that is a link or sparse. Pack the tar again.")
    if size > MAX_SAMPLE_BYTES:
        raise InputError(f"{where} is larger than 1 GiB. Pack the tar again without it.")
    record = os.pread(file.fileno(), size, start)
    if len(record) < size:
        raise tarfile.ReadError(f"it ends inside {key}")
    return Sample(where, start, record, found)


def samples(path: Path, every_byte: Callable[[bytes], object]) -> Iterator[Sample]:
    """A WebDataset tar's samples. `every_byte` is given the whole file, in order."""
    with path.open("rb") as file:
        if os.pread(file.fileno(), 2, 0) == b"\x1f\x8b":
            raise InputError(
                f"{path} is compressed, so it cannot be read in place. If it is a WebDataset shard, gunzip it. "
                "If it is an archive of folders, point data.source at it."
            )
        start = 0
        try:
            for key, group in _groups(file):
                sample = _sample(path, file, start, key, group)
                every_byte(sample.record)
                start += len(sample.record)
                yield sample
            # tarfile stops at the first block of zeros. Only the end mark and its padding may lie there.
            rest = file.read(_END + tarfile.RECORDSIZE)
            if any(rest) or len(rest) == _END + tarfile.RECORDSIZE:
                raise tarfile.ReadError(f"it goes on after an end mark near byte {start:,}")
        except tarfile.TarError as error:
            raise InputError(f"{path} is not a tar, or is damaged or cut short ({error}). Copy it again.") from None
        file.seek(start)
        while piece := file.read(1 << 20):
            every_byte(piece)
