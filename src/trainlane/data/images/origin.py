"""One source of images: its format, what its digest leaves out, and its images while they are sharded."""

import contextlib
import functools
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from trainlane.data.images import formats, nested
from trainlane.data.images.source import ImageSource
from trainlane.data.sources import SYNTHETIC, Source
from trainlane.data.sources.local import files_digest
from trainlane.errors import InputError
from trainlane.settings.sections.data import Data
from trainlane.workspace import Workspace


class Opened(NamedTuple):
    found: formats.Found
    images: ImageSource
    top: Path  # the folder that stands for the source


@dataclass(frozen=True)
class Origin:
    source: Source
    data: Data
    workspace: Workspace
    scoring: bool

    @functools.cached_property
    def archives(self) -> list[Path]:
        return [] if self.source.digest == SYNTHETIC else nested.find(self.source.path, self.data)

    @functools.cached_property
    def found(self) -> formats.Found:
        return formats.detect(self.source, self.data, scoring=self.scoring)

    def beyond(self, *, with_test: bool = True) -> str:
        """What the source's digest leaves out: where tars lie, and the images that a table names elsewhere."""
        if self.archives:
            return "archives"
        path, listed = self.source.path, self.found.listed
        if self.found.format == formats.WEBDATASET:
            return self.workspace.portable(path)
        if not listed:
            return ""
        splits = (listed.train, listed.eval, listed.test.split if listed.test and with_test else None)
        named = (str(file) for split in splits if split for file in split.images)
        outside = [file for file in named if not file.startswith(f"{path}/") or "/." in file]
        purpose = "scored" if self.scoring else "tested" if splits[-1] else "listed"  # each has its own memo
        return files_digest(path, outside, self.workspace, purpose=purpose)

    @contextlib.contextmanager
    def opened(self, folder: Path) -> Iterator[Opened]:
        """`folder` is made for what has to be unpacked, and removed afterwards."""
        top = folder / "unpacked" if self.archives else self.source.folder
        folder.mkdir()
        try:
            found = self._unpack(top) if self.archives else self.found
            yield Opened(found, formats.read(found, self.data, folder / "scratch", scoring=self.scoring), top)
        except InputError as error:
            raise InputError(*(line.replace(str(top), str(self.source.folder)) for line in error.args)) from None
        finally:
            shutil.rmtree(folder)

    def _unpack(self, into: Path) -> formats.Found:
        nested.unpack(self.source.path, self.archives, into)
        found = formats.detect(replace(self.source, path=into), self.data, scoring=self.scoring)
        if found.format == formats.WEBDATASET:
            raise InputError(f"{into} has tars inside archives inside an archive. Unpack the outer ones first.")
        return found
