"""From a source in any image format to a dataset."""

import contextlib
import functools
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from trainlane.data.images import formats, in_place, nested, other_tasks, sharding, stored
from trainlane.data.images.classes import Naming
from trainlane.data.images.survey import Written
from trainlane.data.shards.format import MANIFEST, Manifest
from trainlane.data.sources import SYNTHETIC, Source
from trainlane.data.sources.local import files_digest
from trainlane.errors import InputError, TrainlaneError
from trainlane.escaping import printable
from trainlane.settings import Settings
from trainlane.workspace import Workspace
from trainlane.workspace.files import key_of

_REVISION = 1  # raise it when every input starts to give other shards
_DIM = 64  # grey levels. Images of 14 bits or fewer had less, when all were scaled as if they had 16


class ImageWriter:
    def __init__(self, source: Source, settings: Settings, workspace: Workspace) -> None:
        self._source, self._settings, self._workspace = source, settings, workspace
        self._naming = Naming.of(settings.data, workspace)

    @functools.cached_property
    def _archives(self) -> list[Path]:
        return [] if self._source.digest == SYNTHETIC else nested.find(self._source.path, self._settings.data)

    @functools.cached_property
    def _found(self) -> formats.Found:
        return formats.detect(self._source, self._settings.data)

    def _key(self, beyond: str) -> str:
        used, mapping = self._settings.dataset_options(), list(self._naming.mapping.items())
        return key_of(self._settings.kind, _REVISION, self._source.digest, beyond, used, mapping)

    def _beyond(self) -> str:
        """What the source's digest leaves out: where tars lie, and the images that a table names elsewhere."""
        path, listed = self._source.path, self._found.listed
        if self._found.format == formats.WEBDATASET:
            return self._workspace.portable(path)
        if not listed:
            return ""
        named = (str(file) for split in (listed.train, listed.eval) if split for file in split.images)
        outside = [file for file in named if not file.startswith(f"{path}/") or "/." in file]
        return files_digest(path, outside, self._workspace, purpose="listed")

    def key(self) -> str:
        """Made of all that determines the dataset's bytes. It is that of version 0.1 wherever that read rightly."""
        if self._archives:
            return self._key("archives")
        key, listed = self._key(self._beyond()), self._found.listed
        is_revised = (listed and not listed.is_plain) or self._is_outdated(self._workspace.datasets / key)
        return key_of(key, "revised") if is_revised else key

    def earlier_keys(self) -> Iterator[str]:
        path = self._source.path
        yield from map(self._key, ("", self._workspace.portable(path)))
        yield self._key(files_digest(path, [], self._workspace, purpose="none"))
        with contextlib.suppress(InputError):
            yield self._key(self._beyond())

    def _is_outdated(self, folder: Path) -> bool:
        """Check a dataset of version 0.1 for what that let through."""
        manifest, found, data = Manifest.peek(folder / MANIFEST), self._found, self._settings.data
        if manifest is None or "pixel_range" in manifest.details or manifest.format == SYNTHETIC:
            return False
        if found.format == formats.FOLDERS or found.listed:
            formats.read(found, data, folder)  # for its refusals
        elif not data.class_map and not data.classes:
            other_tasks.refuse_tags(manifest.classes, found.place)
        try:
            return bool(np.median([np.ptp(pixels) for pixels in stored.some_images(folder, manifest)]) < _DIM)
        except TrainlaneError:  # it is damaged, which the store deals with
            return False

    def _write(self, found: formats.Found, into: Path) -> Written:
        data, scratch = self._settings.data, into / "scratch"
        if found.format == formats.WEBDATASET:
            return in_place.write(found.place, self._naming, data, self._workspace, into)
        written = sharding.write(formats.read(found, data, scratch), self._naming, data, found.place, into)
        scratch.unlink(missing_ok=True)
        return written

    def _write_unpacked(self, unpacked: Path, into: Path) -> tuple[formats.Found, Written]:
        nested.unpack(self._source.path, self._archives, unpacked)
        try:
            found = formats.detect(replace(self._source, path=unpacked), self._settings.data)
            if found.format == formats.WEBDATASET:
                raise InputError(f"{unpacked} has tars inside archives inside an archive. Unpack the outer ones first.")
            return found, self._write(found, into)
        except InputError as error:
            raise InputError(*(line.replace(str(unpacked), str(self._source.folder)) for line in error.args)) from None
        finally:
            shutil.rmtree(unpacked)

    def write(self, into: Path) -> Manifest:
        top = into / "unpacked" if self._archives else self._source.folder
        found, written = (
            self._write_unpacked(top, into) if self._archives else (self._found, self._write(self._found, into))
        )

        def relative(text: str) -> str:
            """Messages name files relative to the source, so that the manifest is the same wherever that lies."""
            return printable(text).replace(f"{printable(str(top))}/", "SOURCE/")

        details = written.details
        details.skipped_files = list(map(relative, details.skipped_files))
        details.in_both_splits_files = [(relative(a), relative(b)) for a, b in details.in_both_splits_files]
        return Manifest(
            task=self._settings.kind,
            format=found.format,
            classes=written.classes,
            splits=written.splits,
            details=details.model_dump(mode="json"),
            notes=list(map(relative, written.notes)),
            warnings=list(map(relative, written.warnings)),
        )
