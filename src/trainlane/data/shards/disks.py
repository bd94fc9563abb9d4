"""What kind of storage a path lies on, and how much of it is free."""

import errno
import functools
import os
import re
from pathlib import Path
from typing import Literal, NamedTuple

import psutil

Kind = Literal["local", "memory", "network"]

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

_MEMORY = {"tmpfs", "ramfs", "rootfs", "devtmpfs", "hugetlbfs"}
_LOCAL = {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "overlay"}


class Mount(NamedTuple):
    device: str
    folder: str
    type: str
    options: str


@functools.cache
def mounts() -> list[Mount]:
    return [Mount(*entry[:4]) for entry in psutil.disk_partitions(all=True)]


def _mount_of(path: str) -> Mount | None:
    """Of two at the same folder, the later hides the earlier."""
    above = [mount for mount in reversed(mounts()) if f"{path}/".startswith(f"{mount.folder.rstrip('/')}/")]
    return max(above, key=lambda mount: len(mount.folder), default=None)


def _is_memory(mount: Mount | None) -> bool:
    return mount is not None and (mount.type in _MEMORY or bool(re.match(r"/dev/z?ram\d", mount.device)))


def kind(path: Path) -> Kind:
    """A file system that is not known to be local counts as a network's: NFS, Lustre, CephFS, FUSE and the like."""
    mount = _mount_of(os.path.realpath(path))
    upper = re.search(r"upperdir=([^,]+)", mount.options) if mount else None  # where an overlay keeps what is written
    if _is_memory(mount) or (upper and _is_memory(_mount_of(upper[1]))):
        return "memory"
    return "local" if mount and mount.type in _LOCAL else "network"


def free_bytes(descriptor: int) -> int:
    disk = os.fstatvfs(descriptor)
    return disk.f_bavail * disk.f_frsize


def total_bytes(descriptor: int) -> int:
    disk = os.fstatvfs(descriptor)
    return disk.f_blocks * disk.f_frsize
