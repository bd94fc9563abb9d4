"""Files that are read where they lie."""

import errno
import hashlib
import io
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from braceexpand import braceexpand
from xxhash import xxh3_128

from trainlane import console, host
from trainlane.data.parallel import chunks, ordered_map
from trainlane.data.sources import file_hashes
from trainlane.errors import InputError
from trainlane.workspace import Workspace
from trainlane.workspace.files import exclusive, key_of, sha256_of, stamp_of
from trainlane.workspace.records import Record

MAX_MATCHES = 1_000_000
# What is wrong with a file itself. Any other error is the storage's, and no reason to go on without the file.
UNREADABLE = (errno.ENOENT, errno.EACCES, errno.ELOOP, errno.EISDIR, errno.ENOTDIR, errno.ENAMETOOLONG)

_FEW_FILES = 2000  # beyond them, threads lose more on the interpreter lock than processes take to start
_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "__pycache__", "lost+found", "@eadir"}


def is_clutter(name: str) -> bool:
    """What operating systems and editors leave beside people's files."""
    return name.startswith(".") or name.lower() in _CLUTTER


def entries(folder: Path) -> list[Path]:
    return [folder / name for name in sorted(os.listdir(folder)) if not is_clutter(name)]  # noqa: PTH208 (quicker)


def unwrap(folder: Path) -> Path:
    """Step into the single folders that archives wrap their content in."""
    for _ in range(8):
        inside = entries(folder) if folder.is_dir() else []
        if len(inside) != 1 or not inside[0].is_dir():
            break
        folder = inside[0]
    return folder


def walk(folder: str, *, dead_links: bool = False, _above: frozenset[str] = frozenset()) -> Iterator[str]:
    """Every file below a folder, in a fixed order. Links are followed, but never in a circle.

    A link to nothing is an error, unless the caller takes `dead_links` as files.
    """
    real = os.path.realpath(folder)
    if real in _above:
        return
    with os.scandir(folder) as scan:
        found = sorted((entry for entry in scan if not is_clutter(entry.name)), key=lambda entry: entry.name)
    for entry in found:
        if entry.is_symlink() and not os.path.exists(entry):  # noqa: PTH110 (this one survives a link to itself)
            if not dead_links:
                raise InputError(f"{entry.path} is a link to nothing. Fix or remove it.")
            yield entry.path
        elif entry.is_dir():
            yield from walk(entry.path, dead_links=dead_links, _above=_above | {real})
        elif entry.is_file():
            yield entry.path


def matches(path: Path) -> list[Path]:
    """The files that a brace pattern such as train-{000..099}.tar stands for. Any other path stands for none."""
    if "{" not in str(path) or path.exists():
        return []
    try:
        names = list(itertools.islice(braceexpand(str(path), escape=False), MAX_MATCHES + 1))
    except ValueError:  # the braces are unbalanced
        return []
    if len(names) > MAX_MATCHES:
        raise InputError(f"The pattern {path} stands for over {MAX_MATCHES:,} files. Check its ranges.")
    return [] if names == [str(path)] else list(map(Path, dict.fromkeys(names)))


class _Memo(Record):
    stamp: str
    digest: str


def _digests(paths: list[str]) -> list[tuple[str, bytes]]:
    """Each with its first bytes. This only has to notice changes, so it takes a hash that keeps up with the disk."""
    found, buffer = [], memoryview(bytearray(1 << 20))
    for path in paths:
        digest, head = xxh3_128(), b""
        try:
            with io.FileIO(path) as file:
                while size := file.readinto(buffer):
                    digest.update(buffer[:size])
                    head = head or bytes(buffer[: min(size, file_hashes.HEAD)])
            found.append((digest.hexdigest(), head))
        except OSError as error:  # whoever needs the file will name it
            if error.errno not in UNREADABLE:
                raise
            found.append(("unreadable", b""))
    return found


def _remembered(key: str, files: list[str], workspace: Workspace, compute: Callable[[], str]) -> str:
    """The bytes are read again only when a name, size or time has changed."""
    stamp = stamp_of("", files)
    memo_path = workspace.downloads / ".seen" / f"{key}.json"
    with exclusive(memo_path, "reading the same source"):
        memo = _Memo.peek(memo_path)
        if memo is None or memo.stamp != stamp:
            memo = _Memo(stamp=stamp, digest=compute())
            memo.save(memo_path)
    return memo.digest


def files_of(path: Path) -> list[str]:
    """Those that a folder holds or a brace pattern stands for, or else the one file."""
    return list(walk(str(path), dead_links=True) if path.is_dir() else map(str, matches(path) or [path]))


def content_digest(path: Path, workspace: Workspace) -> str:
    """A file's SHA-256, or a digest of the names and bytes in a folder or a brace pattern."""
    if workspace.root.is_relative_to(path):
        raise InputError(f"The workspace {workspace.root} lies inside the source {path}. Choose one outside it.")
    if (files := files_of(path)) != [str(path)]:
        return files_digest(path, files, workspace)
    return _remembered(key_of(str(path)), [str(path)], workspace, lambda: sha256_of(path))


def files_digest(origin: Path, files: list[str], workspace: Workspace, purpose: str = "held") -> str:
    """A digest of the files that a folder holds, or that a pattern or a table names."""
    folder = str(origin if origin.is_dir() else origin.parent)

    def compute() -> str:
        digest, progress = hashlib.sha256(), console.Progress("reading", len(files))
        workers = host.cpu_count()
        parts = chunks(files, min(len(files) // (8 * workers) + 1, 256))
        found = ordered_map(_digests, parts, workers, processes=len(files) > _FEW_FILES)
        rows = np.zeros(len(files), file_hashes.ROW)
        for row, (file, (content, head)) in enumerate(zip(files, itertools.chain.from_iterable(found), strict=True)):
            digest.update(os.fsencode(f"{file.removeprefix(folder)}\0{content}\n"))
            if head:
                rows[row] = file_hashes.name_of(file), int(content[16:], 16), head
            if len(files) > 16:
                progress.update(row + 1, "files")
        if purpose == "held":
            file_hashes.save(origin, digest.hexdigest(), rows, workspace)
        return digest.hexdigest()

    return _remembered(key_of(purpose, str(origin)), files, workspace, compute)
