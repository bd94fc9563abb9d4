"""Copies a source's images into shuffled shards."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest

from trainlane import console, host
from trainlane.data.images import codec, depth, splits, survey
from trainlane.data.images.classes import Naming, review
from trainlane.data.images.depth import PixelRange
from trainlane.data.images.source import File, ImageSource, Labelled, Pixels, Unreadable, read_file
from trainlane.data.images.survey import Survey, Written
from trainlane.data.order import Ids
from trainlane.data.parallel import borrowed_map, ordered_map
from trainlane.data.shards.format import index_path
from trainlane.data.shards.writer import Members, Packed, pack, pack_rows, write_split
from trainlane.errors import InputError
from trainlane.settings.sections.data import Data

_CHUNK_BYTES = 4 << 20
_FEW_CHUNKS = 16
_PROBED = 8


@dataclass(frozen=True)
class _Chunk:
    first: int
    content: Labelled
    pixel_range: PixelRange | None


def _pack_pixels(first: int, images: Pixels, labels: Ids) -> tuple[Packed, Survey]:
    extension, header = codec.raw_header(images.shape[1:])
    pixels = np.ascontiguousarray(images).reshape(len(images), -1)
    digests = array("Q", map(xxh3_64_intdigest, pixels.view(f"V{pixels.shape[1]}").ravel().tolist()))
    return pack_rows(first, extension, header, pixels, labels), Survey({images.shape[1:]}, digests=digests)


def _pack(chunk: _Chunk) -> tuple[Packed | None, Survey]:
    images, seen = chunk.content.images, Survey(pixel_range=chunk.pixel_range)
    if isinstance(images, np.ndarray):
        return _pack_pixels(chunk.first, images, chunk.content.labels)
    examined = [seen.examine(partial(read_file, file), file) for file in images]
    encoded = [image for image in examined if image]
    labels = [label for image, label in zip(examined, chunk.content.labels.tolist(), strict=True) if image]
    main = Members([image.extension for image in encoded], [image.content for image in encoded])
    classes = Members(["cls"] * len(labels), [b"%d" % label for label in labels])
    return pack(chunk.first, [main, classes], labels) if labels else None, seen


def _probe(file: File, pixel_range: PixelRange | None) -> tuple[int, bool]:
    """A file's stored size, and whether it is a JPEG."""
    try:
        image = codec.encode(read_file(file), file, pixel_range=pixel_range)
    except Unreadable:
        return 0, True
    return len(image.content), image.extension == "jpg"


def _packed(
    split: Labelled, rows: Ids, pixel_range: PixelRange | None = None
) -> Iterator[tuple[Packed | None, Survey]]:
    """In pieces of a few megabytes, on all cores."""
    images = split.images
    if isinstance(images, np.ndarray):
        size, passes_through = images[0].nbytes, True
    else:
        sizes, jpegs = zip(*(_probe(images[row], pixel_range) for row in rows[:_PROBED]), strict=True)
        size, passes_through = sum(sizes) // len(sizes), all(jpegs)
    step = min(max(_CHUNK_BYTES // (size + 2048), 1), 1024 if passes_through else 256)

    def chunk(first: int) -> _Chunk:
        part = rows[first : first + step]
        chosen = images.take(part, axis=0) if isinstance(images, np.ndarray) else [images[row] for row in part.tolist()]
        return _Chunk(first, Labelled(chosen, split.labels[part]), pixel_range)

    firsts, workers = range(0, len(rows), step), host.cpu_count()
    # Threads would spend their time on passing the interpreter lock. Arrays, and a few photos, are not worth a process.
    if isinstance(images, np.ndarray) or (passes_through and len(firsts) <= _FEW_CHUNKS):
        return ordered_map(_pack, map(chunk, firsts), workers)
    return borrowed_map(_pack, map(chunk, firsts), workers, 2 * _CHUNK_BYTES)


def write(images: ImageSource, naming: Naming, data: Data, origin: Path, into: Path) -> Written:
    highest = max(int(split.labels.max()) for split in (images.train, images.eval) if split)
    classes, renumbered = naming.settle(images.classes, highest, origin)
    train, held_out = (Labelled(s.images, renumbered[s.labels]) for s in (images.train, images.eval or images.train))
    train_rows, eval_rows, notes = splits.choose(train.labels, held_out.labels if images.eval else None, data)
    warnings = review(classes, train.labels[train_rows], held_out.labels[eval_rows])
    total, seen = len(train_rows) + len(eval_rows), Survey(pixel_range=data.pixel_range)
    progress = console.Progress("sharding", total)

    def records(split: Labelled, rows: Ids) -> Iterator[Packed]:
        for packed, part in _packed(split, rows, seen.pixel_range):
            seen.extend(part)
            progress.update(len(seen.digests), "images")
            # Beyond the tolerance the rest is only checked, so that one run finds all that needs fixing.
            if packed and len(seen.unreadable) <= survey.allowed(data.max_unreadable, total):
                yield packed

    chosen = {"train": (train, train_rows), "eval": (held_out, eval_rows)}
    stored = {name: write_split(into, name, records(*split), data.shard_size) for name, split in chosen.items()}
    survey.check_unreadable(seen.unreadable, data.max_unreadable, total)
    if not data.pixel_range and (used := depth.range_of(seen.levels)):  # which is known only now that all were seen
        for shard in (shard for split in stored.values() for shard in split.shards):
            shard.file(into).unlink()
            index_path(into, shard.name).unlink()
        seen = Survey(pixel_range=used)
        stored = {name: write_split(into, name, records(*split), data.shard_size) for name, split in chosen.items()}
    for name, split in stored.items():
        if not split.samples:
            raise InputError(f"No image of the {name} split can be read. For one, {seen.unreadable[-1]}")
    pairs = survey.twins(*np.split(np.array(seen.digests), [len(train_rows)]))
    details, remarks, found = survey.conclude(
        seen, ((held_out.name(eval_rows[one]), train.name(train_rows[other])) for one, other in pairs)
    )
    return Written(classes, stored, details, images.notes + notes + remarks, images.warnings + warnings + found)
