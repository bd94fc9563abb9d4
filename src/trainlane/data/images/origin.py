"""One source of images: its format, what its digest leaves out, and its images while they are sharded."""

import contextlib
import functools
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trainlane import console, host
from trainlane.data.images import codec, formats, nested
from trainlane.data.images.depth import PixelRange
from trainlane.data.images.in_place import Tars
from trainlane.data.images.source import File, ImageSource, Labelled, Unreadable, read_file
from trainlane.data.parallel import chunks, ordered_map
from trainlane.data.sources import SYNTHETIC, Source, file_hashes
from trainlane.data.sources.local import files_digest
from trainlane.data.splits import SampleIds
from trainlane.errors import InputError
from trainlane.settings.sections.data import Data
from trainlane.workspace import Workspace

_FEW_FILES = 256  # which are not worth a process
_ARRAYS_AT_ONCE = 4096


def _identify(pixel_range: PixelRange | None, files: list[File]) -> list[int]:
    found = []
    for file in files:
        try:
            found.append(codec.identify(read_file(file), pixel_range))
        except Unreadable:  # sharding names it
            found.append(0)
    return found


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
        if self.source.digest == SYNTHETIC:
            return []
        return nested.find(self.source.path, self.data, scoring=self.scoring)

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

    def ids(self, split: Labelled) -> SampleIds:
        """Before they are sharded. A JPEG that the source's digest covers is not read again."""
        images = split.images
        if isinstance(images, Tars):
            return images.ids
        if isinstance(images, np.ndarray):
            return np.concatenate(
                list(map(codec.pixel_ids, np.array_split(images, len(images) // _ARRAYS_AT_ONCE + 1)))
            )
        known = file_hashes.find(self.source.path, self.source.digest, map(str, images), self.workspace)
        ids, rest = known["hash"].astype(np.uint64), np.flatnonzero(known["head"] != codec.JPEG_START)
        found, progress, workers = list[int](), console.Progress("hashing", len(rest)), host.cpu_count()
        parts = chunks(map(images.__getitem__, rest.tolist()), min(len(rest) // (8 * workers) + 1, 256))
        identify = functools.partial(_identify, self.data.pixel_range)
        for part in ordered_map(identify, parts, workers, processes=len(rest) > _FEW_FILES):
            found += part
            progress.update(len(found), "images")
        ids[rest] = np.array(found, np.uint64)
        return ids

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
