"""A download's folder, and the list of its files by which a later run notices that it is no longer whole."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Self

from trainlane import console
from trainlane.workspace.files import files_in, group_writable, staged, stamp_of, xxh128_of
from trainlane.workspace.layout import Workspace
from trainlane.workspace.records import Record

_SLACK_SECONDS = 2  # a folder's last entry is made just after its last file was written


class Listing(Record):
    origin: str = ""  # the same for each copy that one address has given. Empty for what must never be cleaned
    files: dict[str, str]  # with their XXH3-128
    stamp: str  # while it is the same, the files need not be read again


def _listing_of(folder: Path, origin: str, files: Iterable[str]) -> Listing:
    names = list(files)
    stamp = stamp_of(folder, names)
    return Listing(origin=origin, files={name: _digest(folder / name) for name in names}, stamp=stamp)


def _digest(path: Path) -> str:
    """Empty for a link to a folder, whose files are listed under their own names."""
    return xxh128_of(path) if path.is_file() else ""


class Download:
    """Whoever changes or checks one holds `exclusive(download.path)`."""

    def __init__(self, workspace: Workspace, key: str) -> None:
        self.path = workspace.downloads / key
        self.record = workspace.downloads / ".listings" / f"{key}.json"  # its time is that of the last use

    @classmethod
    def holding(cls, workspace: Workspace, path: Path) -> Self | None:
        """The listed download that a path lies in."""
        if path.is_relative_to(workspace.downloads) and path != workspace.downloads:
            download = cls(workspace, path.relative_to(workspace.downloads).parts[0])
            return download if download.record.exists() else None
        return None

    @classmethod
    def all_in(cls, workspace: Workspace) -> list[Self]:
        return [cls(workspace, path.stem) for path in sorted(workspace.downloads.glob(".listings/*.json"))]

    def listing(self) -> Listing | None:
        return Listing.peek(self.record)

    def _save(self, listing: Listing) -> None:
        with group_writable():  # even `predict` may get here
            self.record.parent.mkdir(parents=True, exist_ok=True)
            listing.save(self.record)

    def damage(self) -> str:
        """What is wrong with the first file that is not as it was downloaded. Empty when all are."""
        listing = self.listing()
        if listing is None:
            return f"{self.record} is damaged"
        if (stamp := stamp_of(self.path, listing.files)) == listing.stamp:
            return ""
        for name, digest in listing.files.items():
            if not os.path.lexists(path := self.path / name):
                return f"{path} is missing"
            if digest and _digest(path) != digest:
                return f"{path} has changed, and fails its checksum"
        with contextlib.suppress(OSError):  # a reader may have the workspace read-only
            self._save(listing.model_copy(update={"stamp": stamp}))
        return ""

    def is_reusable(self) -> bool:
        """Whether it is there and whole, which then counts as a use."""
        if not (self.path.exists() and self.record.exists()):
            return False
        if problem := self.damage():
            console.warn(f"fetching it again, because {problem}")
            return False
        os.utime(self.record)
        return True

    @property
    def is_unlisted(self) -> bool:
        """Version 0.1 listed no files, so its download has to be checked in another way, once."""
        return self.path.exists() and not self.record.exists()

    def adopt(self, origin: str = "", sizes: Mapping[str, int] | None = None) -> None:
        """List an unlisted download, if it has files of these sizes. With none given, it is taken as it is."""
        if sizes is None:
            self._save(_listing_of(self.path, origin, files_in(self.path)))
        elif all((self.path / n).is_file() and (self.path / n).stat().st_size == size for n, size in sizes.items()):
            self._save(_listing_of(self.path, origin, sizes))

    def is_older_than(self, receipt: Path) -> bool:
        limit = receipt.stat().st_mtime + _SLACK_SECONDS if receipt.exists() else 0
        return all(path.lstat().st_mtime <= limit for path in (self.path, *self.path.rglob("*")))

    @contextlib.contextmanager
    def writing(self, origin: str = "") -> Iterator[Path]:
        """Yield an empty folder that becomes the download if the block succeeds."""
        with staged(self.path) as staging:
            yield staging
            self._save(_listing_of(staging, origin, files_in(staging)))
