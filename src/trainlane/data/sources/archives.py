"""Unpacks tar and zip archives, which may be hostile or cut short."""

import contextlib
import errno
import os
import shutil
import stat
import subprocess
import tarfile
import zipfile
from pathlib import Path, PurePosixPath
from typing import IO, cast

from trainlane import console
from trainlane.data.io.compression import CORRUPTION, open_plain
from trainlane.data.sources import tars
from trainlane.errors import InputError

MAX_ENTRIES = 50_000_000
MAX_EXPANSION = 200  # times the archive's size, beyond `FREE_BYTES`
FREE_BYTES = 1 << 30
_ENTRY_BYTES = 4096  # what even an empty file costs
_UTF8 = 0x800
# bzip2's errors have no number. The others come from names that clash or cannot be, and from wild offsets.
_BAD_ENTRY = (
    None,
    errno.EEXIST,
    errno.ENOENT,
    errno.EISDIR,
    errno.ENOTDIR,
    errno.ENAMETOOLONG,
    errno.EINVAL,
    errno.EPERM,
)

NAMES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".zip")


def is_web_page(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(512).lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    return start.startswith((b"<!doctype html", b"<html", b"<head", b"<?xml"))


def is_archive(path: Path, name: str) -> bool:
    """Judge by the content. A file that is only named like an archive is an error."""
    try:
        with open_plain(path) as file:
            start = file.read(512)
    except (*CORRUPTION, OSError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise InputError(f"{name} is damaged or cut short ({error}).") from None
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")) or start[257:262] == b"ustar":
        return True
    if is_web_page(path):
        raise InputError(f"{name} is an HTML page, not data. Download it again from a direct link.")
    if name.lower().endswith(NAMES):
        raise InputError(f"{name} is named like an archive, but is neither tar nor zip.")
    return False


class _Unpacker:
    def __init__(self, name: str, into: Path, room: int) -> None:
        self._name, self._into, self._room = name, into.resolve(), room
        self._entries = self.size = 0
        self._links: list[tuple[Path, str]] = []

    def _refuse(self, entry: str, problem: str) -> InputError:
        return InputError(f"{self._name} is refused: its entry '{entry}' {problem}.")

    def _check(self, entries: int, size: int) -> None:
        if entries > MAX_ENTRIES or size > self._room:
            raise InputError(
                f"{self._name} is refused: it unpacks to over {MAX_ENTRIES:,} entries or {console.size(self._room)}, "
                "the most for an archive of its size. If you trust it, unpack it yourself and give the folder."
            )

    def place(self, entry: str, size: int = 0) -> Path:
        path = PurePosixPath(entry)
        if path.is_absolute() or ".." in path.parts:
            raise self._refuse(entry, "leaves the archive's folder")
        self._entries += 1
        self.size += size + _ENTRY_BYTES
        self._check(self._entries, self.size)
        target = self._into / path
        target.parent.mkdir(parents=True, exist_ok=True)
        return target

    def file(self, entry: str, size: int, content: IO[bytes]) -> None:
        with self.place(entry, size).open("wb") as file:
            shutil.copyfileobj(content, file, 1 << 20)

    def link(self, entry: str, target: str) -> None:
        self._links.append((self.place(entry), target))

    def finish(self) -> None:
        # Links come last, so that no file is written through one. A later link can redirect an
        # earlier, so each is checked as it is made and again at the end.
        for create in (True, False):
            for path, target in self._links:
                resolved = (Path(os.path.realpath(place)) for place in (path.parent, path.parent / target))
                if target.startswith("/") or not all(place.is_relative_to(self._into) for place in resolved):
                    raise self._refuse(str(path.relative_to(self._into)), "is a link that leaves its folder")
                if create:
                    path.symlink_to(target)

    def read_zip(self, archive: Path) -> None:
        with zipfile.ZipFile(archive) as source:
            listed = source.infolist()
            self._check(len(listed), sum(info.file_size + _ENTRY_BYTES for info in listed))
            for info in listed:
                name = _zip_name(info)
                if info.flag_bits & 1:
                    raise self._refuse(name, "is encrypted")
                if name.endswith("/"):
                    self.place(name).mkdir(exist_ok=True)
                    continue
                with source.open(info) as content:
                    if stat.S_ISLNK(info.external_attr >> 16):
                        self.link(name, os.fsdecode(content.read(4096)))
                    else:
                        self.file(name, info.file_size, content)

    def read_tar(self, archive: Path) -> None:
        with open_plain(archive) as stream:
            for tar, info in tars.members(cast(IO[bytes], stream), seekable=False):
                if info.isdir():
                    self.place(info.name).mkdir(exist_ok=True)
                elif info.issym():
                    self.link(info.name, info.linkname)
                elif info.islnk():
                    self.place(info.name).hardlink_to(self.place(info.linkname))
                elif info.isfile() and (content := tar.extractfile(info)):
                    self.file(info.name, info.size, content)
                else:
                    raise self._refuse(info.name, "is a device or a pipe")
            while rest := stream.read(1 << 20):  # the compressor's checksum comes last
                self.size += len(rest)
                self._check(self._entries, self.size)


def _zip_name(info: zipfile.ZipInfo) -> str:
    """Windows writes backslashes. macOS and Info-ZIP write UTF-8 without saying so."""
    name = info.filename
    if not info.flag_bits & _UTF8:
        with contextlib.suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return name.replace("\\", "/")


def room_for(size: int) -> int:
    """The most that archives of this many bytes may unpack to."""
    return FREE_BYTES + MAX_EXPANSION * size


def extract(archive: Path, name: str, into: Path, room: int) -> int:
    """Gives how much of the room it took."""
    unpacker = _Unpacker(name, into, room)
    with archive.open("rb") as file:
        is_zip = file.read(4) in (b"PK\x03\x04", b"PK\x05\x06")
    try:
        (unpacker.read_zip if is_zip else unpacker.read_tar)(archive)
        unpacker.finish()
    except (*CORRUPTION, OSError, ValueError, tarfile.TarError, zipfile.BadZipFile, RuntimeError) as error:
        if isinstance(error, OSError) and error.errno not in _BAD_ENTRY:
            raise
        raise InputError(f"{name} cannot be unpacked: it is damaged or cut short ({error}).") from None
    return unpacker.size


def unpack(archive: Path, name: str, into: Path) -> None:
    extract(archive, name, into, room_for(archive.stat().st_size))
    # One call for the file system, where flushing a million files one by one would take hours.
    subprocess.run(["sync", "-f", into], check=False, stderr=subprocess.DEVNULL)
