"""From a folder in any image format to shuffled shards."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from trainlane import console, host
from trainlane.data.images import cifar, codec, folders, idx
from trainlane.data.images.source import ImageSource, Labelled
from trainlane.data.order import Ids, mix, permutation
from trainlane.data.parallel import ordered_map
from trainlane.data.shards.format import Manifest
from trainlane.data.shards.writer import Members, Packed, pack, pack_rows, write_split
from trainlane.data.sources import SYNTHETIC, Source
from trainlane.data.sources.local import entries, unwrap
from trainlane.errors import InputError
from trainlane.settings import Settings
from trainlane.settings.sections.data import Data
from trainlane.workspace.files import key_of

_FORMATS: dict[str, tuple[Callable[[Path], bool], Callable[[Path], ImageSource]]] = {
    "idx": (idx.detect, idx.read),
    "cifar10": (functools.partial(cifar.detect, cifar.CIFAR10), functools.partial(cifar.read, cifar.CIFAR10)),
    "cifar100": (
        functools.partial(cifar.detect, cifar.CIFAR100),
        functools.partial(cifar.read, cifar.CIFAR100),
    ),
    "folders": (folders.detect, folders.read),
}
_CHUNK_BYTES = 4 << 20
_REVISION = 1  # raise it when the same input starts to give other shards


class ImageDetails(BaseModel):
    """What holds for all images of a dataset. It is kept in the manifest."""

    shape: codec.Shape | None  # where all have the same
    raw: bool
    longest_side: int
    channels: int


def dataset_key(source: Source, settings: Settings) -> str:
    used = {"format", "classes", "shard_size", "eval_fraction", "max_samples", "max_eval_samples", "seed"}
    return key_of(settings.task, _REVISION, source.digest, settings.data.model_dump(include=used))


def _read(source: Source, data: Data) -> tuple[str, ImageSource]:
    if source.digest == SYNTHETIC:
        count = data.max_samples or 16384
        noise = mix(data.seed, np.arange(count * 24)).view(np.uint8).reshape(count, 8, 8, 3)
        labels = np.arange(count) % (len(data.classes) or 1000)
        classes = None if data.classes else [str(number) for number in range(1000)]
        return SYNTHETIC, ImageSource(Labelled(noise, labels), Labelled(noise[:256], labels[:256]), classes)
    folder = unwrap(source.path)
    if not folder.is_dir():
        raise InputError(f"{folder} is a single file. Images come as a folder, or as a tar or zip archive of one.")
    if data.format != "auto":
        return data.format, _FORMATS[data.format][1](folder)
    # torchvision keeps IDX files in raw/, and people keep an archive beside what it unpacked to.
    inner = [path for path in entries(folder) if path.is_dir()]
    for name, (detect, read) in _FORMATS.items():
        for place in [folder, *inner] if len(inner) == 1 and name != "folders" else [folder]:
            if detect(place):
                return name, read(place)
    holds = ", ".join(path.name for path in entries(folder)[:5]) or "nothing"
    raise InputError(f"{folder} is in no known format: class folders, MNIST's IDX files or CIFAR. It holds {holds}.")


def _class_names(images: ImageSource, data: Data, folder: Path) -> list[str]:
    if images.classes and data.classes:
        raise InputError(f"data.classes does not apply, as {folder} names its own classes. Remove it.")
    needed = max(int(split.labels.max()) for split in (images.train, images.eval) if split) + 1
    classes = images.classes or data.classes or [str(number) for number in range(needed)]
    if len(classes) < needed:
        raise InputError(f"{folder} has labels up to {needed - 1}, but only {len(classes)} classes are named.")
    return classes


def _hold_out(labels: Ids, shuffled: Ids, fraction: float) -> tuple[Ids, Ids]:
    """Split shuffled samples so that each class gives its share, and keeps at least one for training."""
    by_class = np.argsort(labels[shuffled], kind="stable")
    counts = np.bincount(labels)
    quota = np.minimum(np.maximum(np.round(counts * fraction), 1), counts - 1)
    place = np.arange(len(labels)) - np.repeat(np.cumsum(counts) - counts, counts)
    held = np.zeros(len(labels), bool)
    held[by_class] = place < np.repeat(quota, counts)
    if not held.any():
        raise InputError("No class has a second image, so none can be held out. Add images, or a val folder.")
    # The held-out samples came first within each class, so what is left needs shuffling again.
    train, evaluation = shuffled[~held], shuffled[held]
    return train[permutation(len(train), int(shuffled[0]))], evaluation[permutation(len(evaluation), 0)]


@dataclass(frozen=True)
class _Chunk:
    first: int
    content: Labelled


def _pack(chunk: _Chunk) -> tuple[Packed, set[tuple[str, codec.Shape]]]:
    images, labels = chunk.content.images, chunk.content.labels.tolist()
    if isinstance(images, np.ndarray):
        extension, header = codec.raw_header(images.shape[1:])
        pixels = images.reshape(len(images), -1)
        return pack_rows(chunk.first, extension, header, pixels, labels), {(extension, images.shape[1:])}
    encoded = [codec.encode(Path(path).read_bytes(), path) for path in images]
    main = Members([image.extension for image in encoded], [image.content for image in encoded])
    classes = Members(["cls"] * len(labels), [b"%d" % label for label in labels])
    return pack(chunk.first, [main, classes], labels), {(image.extension, image.shape) for image in encoded}


def _chunks(split: Labelled, rows: Ids) -> Iterator[_Chunk]:
    """Pieces of a few megabytes. Where they end has no bearing on the shards."""
    images = split.images
    if isinstance(images, np.ndarray):
        size = images[0].nbytes
    else:
        size = max(Path(images[row]).stat().st_size for row in rows[:32])
    step = min(max(_CHUNK_BYTES // (size + 2048), 1), 1024)
    for first in range(0, len(rows), step):
        part = rows[first : first + step]
        chosen = images[part] if isinstance(images, np.ndarray) else [images[row] for row in part]
        yield _Chunk(first, Labelled(chosen, split.labels[part]))


def write(source: Source, settings: Settings, into: Path) -> Manifest:
    data = settings.data
    format_name, images = _read(source, data)
    classes = _class_names(images, data, source.path)
    train_rows = permutation(len(images.train.labels), data.seed)
    notes = []
    if images.eval:
        eval_rows = permutation(len(images.eval.labels), data.seed)
    else:
        train_rows, eval_rows = _hold_out(images.train.labels, train_rows, data.eval_fraction)
        notes.append(f"the source has no evaluation split, so {data.eval_fraction:.0%} of each class is held out")
    chosen = {
        "train": (images.train, train_rows[: data.max_samples]),
        "eval": (images.eval or images.train, eval_rows[: data.max_eval_samples]),
    }
    progress = console.Progress("sharding", sum(len(rows) for _, rows in chosen.values()))
    kinds: set[tuple[str, codec.Shape]] = set()
    done = 0

    def packed(split: Labelled, rows: Ids) -> Iterator[Packed]:
        nonlocal done
        # Pillow's parsing holds the interpreter lock, so files need processes. Arrays would only pay for them.
        from_files = not isinstance(split.images, np.ndarray)
        workers = host.cpu_count() if from_files else 1
        for chunk, seen in ordered_map(_pack, _chunks(split, rows), workers, processes=from_files):
            kinds.update(seen)
            done += len(chunk.rows)
            progress.update(done, "images")
            yield chunk

    splits = {name: write_split(into, name, packed(*split), data.shard_size) for name, split in chosen.items()}
    shapes = {shape for _, shape in kinds}
    details = ImageDetails(
        shape=next(iter(shapes)) if len(shapes) == 1 else None,
        raw=all(extension in ("pgm", "ppm") for extension, _ in kinds),
        longest_side=max(max(shape[:2]) for shape in shapes),
        channels=max(shape[2] for shape in shapes),
    )
    # Messages name files relative to the source, so that the manifest is the same wherever that lies.
    warnings = [text.replace(str(source.path), "SOURCE") for text in images.warnings]
    return Manifest(
        task=settings.task,
        format=format_name,
        classes=classes,
        splits=splits,
        details=details.model_dump(mode="json"),
        notes=notes,
        warnings=warnings,
    )
