"""Writing so that a crash leaves either the old state or the new, and never a part of either."""

import contextlib
import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from trainlane import console


def key_of(*parts: object) -> str:
    """A short, stable name for whatever these JSON values determine."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:20]


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def flush(path: Path) -> None:
    """Put a file's bytes, or a folder's entries, on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def refresh(folder: Path, levels: int = 0) -> None:
    """NFS may remember that a name was missing until its folder is read. So read this one, and some above it."""
    for place in reversed([folder, *folder.parents[:levels]]):
        with contextlib.suppress(OSError):
            any(place.iterdir())


def seal(folder: Path) -> None:
    """Flush what a library wrote, and undo the private mode that some give their files."""
    for path in folder.rglob("*"):
        if path.is_file():
            path.chmod(folder.stat().st_mode & 0o666)
        flush(path)
    flush(folder)


def write_text(path: Path, text: str, *, durable: bool = True) -> None:
    """Replace a file in one step."""
    temporary = path.with_name(f".{secrets.token_hex(6)}.tmp")
    try:
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace")
        if durable:
            flush(temporary)
        temporary.replace(path)
    except OSError as error:
        error.filename = str(path)
        raise
    finally:
        temporary.unlink(missing_ok=True)


def remove(folder: Path) -> None:
    """Take a folder's name away first, so that a half-deleted one is never mistaken for a whole."""
    aside = folder.with_name(f".{folder.name}.removed")
    shutil.rmtree(aside, ignore_errors=True)
    with contextlib.suppress(FileNotFoundError):
        folder.rename(aside)
    shutil.rmtree(aside, ignore_errors=True)


@contextlib.contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yield an empty folder that takes the name `target` only if the block succeeds.

    The caller must be the only writer of `target`. What a dead writer left is cleared.
    """
    for stale in target.parent.glob(f".{target.name}.*.partial"):
        shutil.rmtree(stale, ignore_errors=True)
    staging = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
    staging.mkdir(parents=True)
    try:
        yield staging
        remove(target)
        staging.rename(target)
        flush(target.parent)
    except OSError as error:
        error.filename = error.filename or str(target.parent)
        raise
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def lock(path: Path) -> FileLock:
    """A lock that the kernel frees when its holder dies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(path, thread_local=False)


@contextlib.contextmanager
def exclusive(target: Path, purpose: str) -> Iterator[None]:
    """Be the only process that works on `target`."""
    guard = lock(target.parent / ".locks" / target.name)
    try:
        guard.acquire(timeout=0)
    except Timeout:
        console.note(f"waiting for another run that is {purpose}")
        guard.acquire()
    try:
        yield
    finally:
        guard.release()
