"""Files that are read where they lie."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from trainlane import console, host
from trainlane.data.parallel import chunks, ordered_map
from trainlane.errors import InputError
from trainlane.workspace import Workspace
from trainlane.workspace.files import exclusive, key_of, sha256_of
from trainlane.workspace.records import Record

_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "__pycache__", "lost+found", "@eadir"}


def is_clutter(name: str) -> bool:
    """What operating systems and editors leave beside people's files."""
    return name.startswith(".") or name.lower() in _CLUTTER


def entries(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not is_clutter(path.name))


def unwrap(folder: Path) -> Path:
    """Step into the single folders that archives wrap their content in."""
    for _ in range(8):
        inside = entries(folder) if folder.is_dir() else []
        if len(inside) != 1 or not inside[0].is_dir():
            break
        folder = inside[0]
    return folder


def walk(folder: str, _above: frozenset[str] = frozenset()) -> Iterator[str]:
    """Every file below a folder, in a fixed order. Links are followed, but never in a circle."""
    real = os.path.realpath(folder)
    if real in _above:
        return
    with os.scandir(folder) as scan:
        found = sorted((entry for entry in scan if not is_clutter(entry.name)), key=lambda entry: entry.name)
    for entry in found:
        if entry.is_dir():
            yield from walk(entry.path, _above | {real})
        elif entry.is_file():
            yield entry.path
        elif entry.is_symlink():
            raise InputError(f"{entry.path} is a link to nothing. Mend or remove it.")


class _Memo(Record):
    stamp: str
    digest: str


def _digests(paths: list[str]) -> list[str]:
    # file_digest's buffer costs more than a small file does.
    small = 1 << 22
    return [
        hashlib.sha256(path.read_bytes()).hexdigest() if path.stat().st_size < small else sha256_of(path)
        for path in map(Path, paths)
    ]


def content_digest(path: Path, workspace: Workspace) -> str:
    """A file's SHA-256, or a digest of a folder's names and bytes.

    The bytes are read again only when a name, size or time has changed. The change time is among
    them, because a copy that keeps sizes and modification times cannot keep that.
    """
    if workspace.root.is_relative_to(path):
        raise InputError(f"The workspace {workspace.root} lies inside the source {path}. Choose one outside it.")
    files = list(walk(str(path))) if path.is_dir() else [str(path)]
    stamp = hashlib.sha256()
    for file in files:
        status = os.stat(file)  # noqa: PTH116 (a Path for each of millions of files is slow)
        stamp.update(os.fsencode(f"{file}\0{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}\n"))
    memo_path = workspace.downloads / ".seen" / f"{key_of(str(path))}.json"
    with exclusive(memo_path, "reading the same source"):
        memo = _Memo.peek(memo_path)
        if memo is None or memo.stamp != stamp.hexdigest():
            digest = _folder_digest(path, files) if path.is_dir() else sha256_of(path)
            memo = _Memo(stamp=stamp.hexdigest(), digest=digest)
            memo.save(memo_path)
    return memo.digest


def _folder_digest(folder: Path, files: list[str]) -> str:
    digest = hashlib.sha256()
    progress = console.Progress("reading", len(files))
    size = min(len(files) // 16 + 1, 256)
    done = 0
    for digests in ordered_map(_digests, chunks(files, size), host.cpu_count()):
        for file, content in zip(files[done : done + size], digests, strict=True):
            digest.update(os.fsencode(f"{file.removeprefix(str(folder))}\0{content}\n"))
        done += len(digests)
        if len(files) > 1000:
            progress.update(done, "files")
    return digest.hexdigest()
