"""From a source in any image format to a dataset."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from trainlane.data.images import formats, other_tasks, selection, sharding, stored
from trainlane.data.images.classes import Naming
from trainlane.data.images.origin import Origin
from trainlane.data.shards import identity
from trainlane.data.shards.format import DAMAGED, MANIFEST, Manifest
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
    def __init__(
        self,
        source: Source,
        settings: Settings,
        workspace: Workspace,
        eval_source: Source | None = None,
        *,
        evaluation_only: bool = False,
    ) -> None:
        self._settings, self._workspace = settings, workspace
        self._naming = Naming.of(settings.data, workspace)
        self._origin = Origin(source, settings.data, workspace, scoring=evaluation_only)
        self._fixed = eval_source and Origin(eval_source, settings.data, workspace, scoring=True)

    def _key(self, beyond: str) -> str:
        used, mapping = self._settings.dataset_options(), list(self._naming.mapping.items())
        return key_of(self._settings.kind, _REVISION, self._origin.source.digest, beyond, used, mapping)

    @functools.cached_property
    def _own_splits(self) -> tuple[bool, bool]:
        return formats.own_splits(self._origin.found, self._settings.data)

    def key(self) -> str:
        """Made of all that determines the dataset's bytes. It is that of version 0.1 wherever that wrote the same."""
        origin, data = self._origin, self._settings.data
        key = self._key(origin.beyond())
        if self._fixed:
            return key_of(key, "eval_source", self._fixed.source.digest, self._fixed.beyond())
        if origin.scoring:
            return key_of(key, "evaluation only")
        if origin.archives:
            return key_of(key, "by content")
        listed = origin.found.listed
        if (listed and not listed.is_plain) or self._is_outdated(self._workspace.datasets / key):
            key = key_of(key, "revised")
        (has_eval, has_test), folder = self._own_splits, self._workspace.datasets / key
        is_drawn = not has_eval or data.max_samples or data.max_eval_samples
        is_stored = Manifest.peek(folder / MANIFEST) and not (folder / DAMAGED).exists()  # so it keeps its split
        return key_of(key, "by content") if has_test or (is_drawn and not is_stored) else key

    def earlier_keys(self) -> Iterator[str]:
        path = self._origin.source.path
        yield from map(self._key, ("", self._workspace.portable(path)))
        yield self._key(files_digest(path, [], self._workspace, purpose="none"))
        with contextlib.suppress(InputError):
            key = self._key(self._origin.beyond(with_test=False))
            yield from (key, key_of(key, "revised"))

    def _is_outdated(self, folder: Path) -> bool:
        """Check a dataset of version 0.1 for what that let through."""
        manifest, found, data = Manifest.peek(folder / MANIFEST), self._origin.found, self._settings.data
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

    def write(self, into: Path) -> Manifest:
        origin, naming = self._origin, self._naming
        with contextlib.ExitStack() as stack:
            found, images, top = stack.enter_context(origin.opened(into / "source"))
            fixed = stack.enter_context(self._fixed.opened(into / "eval_source")) if self._fixed else None
            if origin.scoring:
                chosen = selection.for_scoring(images, naming, origin)
            else:
                chosen = selection.for_training(images, fixed.images if fixed else None, naming, origin, found.place)
            written = sharding.write(chosen, origin.data, self._workspace, into)
        for split, origins in written.origins.items():
            identity.save_names(into, split, origins, fixed.top if fixed and split == "eval" else top)
        places = ({fixed.top: "data.eval_source"} if fixed else {}) | {top: "SOURCE"}

        def relative(text: str) -> str:
            """Messages name files relative to the source, so that the manifest is the same wherever that lies."""
            text = printable(text)
            for place in sorted(places, reverse=True):  # one may lie inside the other
                text = text.replace(f"{printable(str(place))}/", f"{places[place]}/")
            return text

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
