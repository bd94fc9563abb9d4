"""From a source in any image format to a dataset."""

from pathlib import Path

from trainlane.data.images import formats, in_place, sharding, tables
from trainlane.data.images.classes import Naming
from trainlane.data.shards.format import Manifest
from trainlane.data.sources import Source
from trainlane.data.sources.local import files_digest
from trainlane.escaping import printable
from trainlane.settings import Settings
from trainlane.workspace import Workspace
from trainlane.workspace.files import key_of

_REVISION = 1  # raise it when the same input starts to give other shards


class ImageWriter:
    def __init__(self, source: Source, settings: Settings, workspace: Workspace) -> None:
        self._source, self._settings, self._workspace = source, settings, workspace
        self._naming = Naming.of(settings.data, workspace)
        self._format, self._place = formats.detect(source, settings.data)
        # A table is read at once, because the images that it names are part of the key.
        self._listed = tables.read(self._place, settings.data) if self._format == "csv" else None

    def key(self) -> str:
        """Made of all that determines the dataset's bytes."""
        source, beyond = self._source, ""
        if self._format == formats.WEBDATASET:
            beyond = self._workspace.portable(source.path)
        elif self._listed:
            named = (str(file) for split in (self._listed.train, self._listed.eval) if split for file in split.images)
            outside = [file for file in named if not file.startswith(f"{source.path}/") or "/." in file]
            beyond = files_digest(source.path, outside, self._workspace, purpose="listed")
        used = self._settings.dataset_options()
        return key_of(self._settings.kind, _REVISION, source.digest, beyond, used, list(self._naming.mapping.items()))

    def _relative(self, text: str) -> str:
        """Messages name files relative to the source, so that the manifest is the same wherever that lies."""
        return printable(text).replace(f"{printable(str(self._source.folder))}/", "SOURCE/")

    def write(self, into: Path) -> Manifest:
        data, scratch = self._settings.data, into / "scratch"
        if self._format == formats.WEBDATASET:
            written = in_place.write(self._place, self._naming, data, self._workspace, into)
        else:
            images = self._listed or formats.read(self._format, self._place, data, scratch)
            written = sharding.write(images, self._naming, data, self._place, into)
            scratch.unlink(missing_ok=True)
        details = written.details
        details.skipped_files = list(map(self._relative, details.skipped_files))
        details.in_both_splits_files = [(self._relative(a), self._relative(b)) for a, b in details.in_both_splits_files]
        return Manifest(
            task=self._settings.kind,
            format=self._format,
            classes=written.classes,
            splits=written.splits,
            details=details.model_dump(mode="json"),
            notes=list(map(self._relative, written.notes)),
            warnings=list(map(self._relative, written.warnings)),
        )
