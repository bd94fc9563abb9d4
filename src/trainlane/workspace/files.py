"""Writing so that a crash leaves either the old state or the new, and never a part of either."""

import contextlib
import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout
from xxhash import xxh3_128

from trainlane import console


def key_of(*parts: object) -> str:
    """A short, stable name for whatever these JSON values determine."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:20]


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def xxh128_of(path: Path, report_progress: Callable[[], None] = lambda: None) -> str:
    """For noticing changes, with a hash that keeps up with the disk."""
    digest = xxh3_128()
    with path.open("rb", buffering=0) as file:
        while block := file.read(1 << 20):
            digest.update(block)
            report_progress()
    return digest.hexdigest()


def files_in(folder: Path) -> Iterator[str]:
    """The relative name of each file and link below a folder, in a fixed order. No link is followed."""
    for place, folders, files in os.walk(folder):
        folders.sort()
        inside = Path(place).relative_to(folder).as_posix()
        links = [name for name in folders if Path(place, name).is_symlink()]
        yield from (name if inside == "." else f"{inside}/{name}" for name in sorted(files + links))


def stamp_of(folder: Path | str, names: Iterable[str]) -> str:
    """It changes with any file's size or times. A copy can keep the modification time, but not the change time."""
    stamp = xxh3_128()
    for name in names:
        try:
            status = os.stat(os.path.join(folder, name))  # noqa: PTH116, PTH118 (a Path for each of millions is slow)
            stamp.update(os.fsencode(f"{name}\0{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}\n"))
        except OSError:
            stamp.update(os.fsencode(f"{name}\n"))
    return stamp.hexdigest()


@contextlib.contextmanager
def group_writable() -> Iterator[None]:
    """Other UIDs of the group share a workspace. A umask that hides files from the group is left alone."""
    mask = os.umask(0o077)
    os.umask(mask if mask & 0o040 else mask & ~0o020)
    try:
        yield
    finally:
        os.umask(mask)


def flush(path: Path) -> None:
    """Put a file's bytes, or a folder's entries, on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def refresh(folder: Path, levels: int = 0) -> None:
    """NFS may remember that a name was missing until its folder is opened. So open this one, and some above it."""
    for place in reversed([folder, *folder.parents[:levels]]):
        with contextlib.suppress(OSError):
            os.close(os.open(place, os.O_RDONLY))


def seal(folder: Path) -> None:
    """Flush what a library wrote, and undo the private mode that some give their files."""
    for path in folder.rglob("*"):
        if path.is_file():
            with contextlib.suppress(OSError):  # SMB has no modes of its own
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


def carry_over(old: Path, new: Path, is_obsolete: Callable[[str], bool]) -> None:
    """Copy into a folder what it lacks of the one that it replaces."""
    for name in files_in(old):
        if not is_obsolete(name) and not os.path.lexists(new / name):
            (new / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(old / name, new / name, follow_symlinks=False)


@contextlib.contextmanager
def staged(target: Path, is_obsolete: Callable[[str], bool] = lambda name: False) -> Iterator[Path]:
    """Yield an empty folder that takes the name `target` only if the block succeeds.

    The caller must be the only writer of `target`. What a dead writer left is cleared. A file of an earlier
    `target` that is neither written again nor obsolete is somebody else's, and stays.
    """
    for stale in target.parent.glob(f".{target.name}.*.partial"):
        shutil.rmtree(stale, ignore_errors=True)
    staging = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
    staging.mkdir(parents=True)
    try:
        yield staging
        carry_over(target, staging, is_obsolete)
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
    return FileLock(path, mode=0o664, thread_local=False)


def lock_of(target: Path) -> FileLock:
    return lock(target.parent / ".locks" / target.name)


@contextlib.contextmanager
def exclusive(target: Path, purpose: str) -> Iterator[None]:
    """Be the only process that works on `target`."""
    guard = lock_of(target)
    try:
        guard.acquire(timeout=0)
    except Timeout:
        console.note(f"waiting for another run that is {purpose}")
        guard.acquire()
    try:
        yield
    finally:
        guard.release()
