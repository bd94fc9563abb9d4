"""Copies the chosen images into shards, or indexes them where they lie in tars."""

import sys
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trainlane import console, host
from trainlane.data.images import codec, depth, survey
from trainlane.data.images.depth import PixelRange
from trainlane.data.images.in_place import Tars, tars_in_place
from trainlane.data.images.selection import Chosen, Selection
from trainlane.data.images.source import File, Labelled, Pixels, Unreadable, read_file
from trainlane.data.images.survey import Survey, Written
from trainlane.data.order import Ids
from trainlane.data.parallel import borrowed_map, ordered_map
from trainlane.data.shards import identity
from trainlane.data.shards.format import Split
from trainlane.data.shards.writer import Members, Packed, pack, pack_rows, remove_split, write_split
from trainlane.data.splits import SampleIds
from trainlane.errors import InputError
from trainlane.settings.sections.data import Data
from trainlane.workspace import Workspace

_CHUNK_BYTES = 4 << 20
_FEW_CHUNKS = 16
_PROBED = 8


@dataclass(frozen=True)
class _Chunk:
    first: int
    content: Labelled
    pixel_range: PixelRange | None
    max_side: int | None


def _pack_pixels(first: int, images: Pixels, labels: Ids) -> tuple[Packed, Survey]:
    extension, header = codec.raw_header(images.shape[1:])
    pixels, digests = (
        np.ascontiguousarray(images).reshape(len(images), -1),
        array("Q", codec.pixel_ids(images).tobytes()),
    )
    return pack_rows(first, extension, header, pixels, labels), Survey({images.shape[1:]}, digests=digests)


def _pack(chunk: _Chunk) -> tuple[Packed | None, Survey]:
    images, seen = chunk.content.images, Survey(pixel_range=chunk.pixel_range, max_side=chunk.max_side)
    if not isinstance(images, np.ndarray):
        examined = [seen.examine(partial(read_file, file), file) for file in images]
    elif chunk.max_side and max(images.shape[1:3]) > chunk.max_side:
        examined = [seen.add(codec.shrink_pixels(pixels, chunk.max_side), pixels.nbytes) for pixels in images]
    else:
        return _pack_pixels(chunk.first, images, chunk.content.labels)
    encoded = [image for image in examined if image]
    labels = [label for image, label in zip(examined, chunk.content.labels.tolist(), strict=True) if image]
    main = Members([image.extension for image in encoded], [image.content for image in encoded])
    classes = Members(["cls"] * len(labels), [b"%d" % label for label in labels])
    return pack(chunk.first, [main, classes], labels) if labels else None, seen


def _probe(file: File, pixel_range: PixelRange | None, max_side: int | None) -> tuple[int, bool]:
    """A file's stored size before any shrinking, and whether it is a JPEG that passes through."""
    try:
        image = codec.encode(read_file(file), file, pixel_range=pixel_range)
    except Unreadable:
        return 0, True
    return len(image.content), image.extension == "jpg" and not (max_side and max(image.shape[:2]) > max_side)


def _packed(
    split: Labelled, rows: Ids, pixel_range: PixelRange | None, max_side: int | None
) -> Iterator[tuple[Packed | None, Survey]]:
    """In pieces of a few megabytes, on all cores."""
    images = split.images
    if not len(rows):
        return iter(())
    if isinstance(images, np.ndarray):
        size, passes_through = images[0].nbytes, True
    else:
        sizes, jpegs = zip(*(_probe(images[row], pixel_range, max_side) for row in rows[:_PROBED]), strict=True)
        size, passes_through = sum(sizes) // len(sizes), all(jpegs)
    step = min(max(_CHUNK_BYTES // (size + 2048), 1), 1024 if passes_through else 256)

    def chunk(first: int) -> _Chunk:
        part = rows[first : first + step]
        chosen = images.take(part, axis=0) if isinstance(images, np.ndarray) else [images[row] for row in part.tolist()]
        return _Chunk(first, Labelled(chosen, split.labels[part]), pixel_range, max_side)

    firsts, workers = range(0, len(rows), step), host.cpu_count()
    # Threads would spend their time on passing the interpreter lock. Arrays, and a few photos, are not worth a process.
    if isinstance(images, np.ndarray) or (passes_through and len(firsts) <= _FEW_CHUNKS):
        return ordered_map(_pack, map(chunk, firsts), workers)
    return borrowed_map(_pack, map(chunk, firsts), workers, 2 * _CHUNK_BYTES)


class _Stored(NamedTuple):
    split: Split
    chosen: Chosen  # without the unreadable
    ids: SampleIds


class _Writer:
    def __init__(self, selection: Selection, data: Data, workspace: Workspace, into: Path) -> None:
        self._chosen, self._data, self._workspace, self._into = selection.splits, data, workspace, into
        self._progress = console.Progress("sharding", sum(len(part.rows) for part in self._chosen.values()))
        self._done = 0

    def _store(self, name: str, seen: Survey, allowed: float) -> _Stored:
        (split, rows), before = self._chosen[name], len(seen.digests)
        if tars := tars_in_place(split):
            indexed = tars.write(name, rows, split.labels, self._workspace, self._into)
            return _Stored(indexed, Chosen(split, rows), tars.ids[rows])

        def records() -> Iterator[Packed]:
            for packed, part in _packed(split, rows, seen.pixel_range, seen.max_side):
                seen.extend(part)
                self._done += len(part.digests)
                self._progress.update(self._done, "images")
                # Beyond the tolerance the rest is only checked, so that one run finds all that needs fixing.
                if packed and len(seen.unreadable) <= allowed:
                    yield packed

        copied = write_split(self._into, name, records(), self._data.shard_size)
        ids = np.array(seen.digests[before:], np.uint64)
        return _Stored(copied, Chosen(split, rows[ids != 0]), ids[ids != 0])

    def splits(
        self, names: list[str], pixel_range: PixelRange | None, tolerance: float
    ) -> tuple[dict[str, _Stored], Survey]:
        seen, parts = (
            Survey(pixel_range=pixel_range, max_side=self._data.max_side),
            [self._chosen[name] for name in names],
        )
        total = sum(len(rows) for split, rows in parts if not tars_in_place(split))
        stored = {name: self._store(name, seen, survey.allowed(tolerance, total)) for name in names}
        survey.check_unreadable(seen.unreadable, tolerance, total)
        for tars in dict.fromkeys(split.images for split, _ in parts if isinstance(split.images, Tars)):
            seen.extend(tars.seen if tars.stay_in_place else Survey(unreadable=tars.seen.unreadable))
        return stored, seen

    def fitted(self, names: list[str]) -> tuple[dict[str, _Stored], Survey]:
        """With the range of pixel values that these images call for, which is known only once all were seen."""
        data = self._data
        stored, seen = self.splits(names, data.pixel_range, data.max_unreadable)
        if not data.pixel_range and (used := depth.range_of(seen.levels)):
            for name in names:
                remove_split(self._into, name)
            self._done = 0
            stored, seen = self.splits(names, used, data.max_unreadable)
        for name, part in stored.items():
            if not part.split.samples:
                raise InputError(f"No image of the {name} split can be read. For one, {seen.unreadable[-1]}")
        return stored, seen


def _twins(held_out: _Stored, train: _Stored | None) -> list[tuple[str, str]]:
    if not train:
        return []
    pairs = survey.twins(train.ids, held_out.ids)
    return [(held_out.chosen.name(one), train.chosen.name(other)) for one, other in pairs]


def write(selection: Selection, data: Data, workspace: Workspace, into: Path) -> Written:
    writer = _Writer(selection, data, workspace, into)
    stored, seen = writer.fitted([name for name in selection.splits if name != "test"])
    train = stored.get("train")
    details, notes, warnings = survey.conclude(seen, _twins(stored["eval"], train))
    if train and train.split.stride != 1:
        warnings.insert(
            0,
            "the tars are sorted by class, so samples are read one by one in a mixed order. That is slow on a "
            "parallel file system: shuffle the tars, or give the images themselves",
        )
    if "test" in selection.splits:
        test, tested = writer.splits(["test"], seen.pixel_range, tolerance=sys.maxsize)
        if test["test"].split.samples:
            stored |= test
            details.raw &= tested.raw and tested.shapes <= seen.shapes
        warnings += survey.of_test(tested, _twins(test["test"], train))
        seen.shrunk += tested.shrunk
    if data.max_side:
        notes.append(seen.shrunk.note(sum(part.split.samples for part in stored.values()), data.max_side))
    for name, (split, _, ids) in stored.items():
        identity.save_ids(into, name, ids[np.arange(len(ids)) * split.stride % len(ids)])
    held_out = {name: part.chosen for name, part in stored.items() if name != "train"}
    origins = {name: list(map(split.name, rows.tolist())) for name, (split, rows) in held_out.items()}
    splits = {name: part.split for name, part in stored.items()}
    return Written(selection.classes, splits, details, selection.notes + notes, selection.warnings + warnings, origins)
