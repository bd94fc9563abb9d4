"""Tries what a run needs of its file system, so that an unfit one fails before the work and not after it."""

import contextlib
import errno
import fcntl
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from trainlane import console
from trainlane.errors import NO_ACCESS, InputError, TrainlaneError, explain
from trainlane.workspace.files import flush

_LOCAL_LOCKS = re.compile(r"\b(nolock|local_lock=(all|flock)|localflock|nobrl)\b")


@contextlib.contextmanager
def _trying(root: Path, what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if explain(error):
            raise
        raise InputError(
            f"The file system of {root} cannot {what} ({error.strerror}).",
            "Keep the workspace on NFS, CephFS, Lustre or a local disk. An object store serves as data.source.",
        ) from None


def _has_locks(file: Path) -> bool:
    with file.open("a") as first, file.open("a") as second:
        try:
            fcntl.flock(first, fcntl.LOCK_EX | fcntl.LOCK_NB)
            fcntl.flock(second, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return False


def _local_locks(root: Path) -> str:
    """The mount option by which a lock holds only on the machine that takes it."""
    above = [mount for mount in reversed(psutil.disk_partitions(all=True)) if root.is_relative_to(mount.mountpoint)]
    mount = max(above, key=lambda mount: len(mount.mountpoint), default=None)
    return found[0] if mount and (found := _LOCAL_LOCKS.search(mount.opts)) else ""


def check(root: Path, *, needs_links: bool) -> None:
    runs = root / "runs"
    try:
        runs.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=".probe-", dir=runs, ignore_cleanup_errors=True)
    except OSError as error:
        if error.errno != errno.EACCES:
            raise
        raise TrainlaneError(
            f"Permission denied at {root}, for user {os.getuid()} in group {os.getgid()}. Check its owner and mode. "
            "On a cluster, `trainlane setup` prints a Job that makes a new PVC writable.",
            code=NO_ACCESS,
        ) from None
    with scratch as name:
        folder = Path(name, "first")
        with _trying(root, "append to a file"):
            folder.mkdir()
            for file in ("old", "new", "new"):
                with (folder / file).open("a") as stream:
                    stream.write("-")
        with _trying(root, "replace a file by renaming another"):
            (folder / "new").replace(folder / "old")
        with _trying(root, "rename a folder"):
            folder = folder.rename(folder.with_name("second"))
        with _trying(root, "flush a folder"):
            flush(folder)
        if needs_links:
            with _trying(root, "make a symbolic link, as publishing does"):
                (folder / "link").symlink_to("old")
        if not _has_locks(folder / "old"):
            console.warn(f"the file system of {root} has no flock, so a step that is killed leaves its run locked")
        elif option := _local_locks(root):
            console.warn(f"{root} is mounted with {option}, so nothing keeps two machines from writing the same run")
