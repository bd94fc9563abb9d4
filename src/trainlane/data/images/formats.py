"""Tells which format a source is in, and reads it."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from trainlane.data.images import cifar, folders, idx, parquet, tables
from trainlane.data.images.source import ImageSource, Labelled, is_image
from trainlane.data.order import mix
from trainlane.data.sources import SYNTHETIC, Source, tars
from trainlane.data.sources.local import entries, matches, walk
from trainlane.errors import InputError
from trainlane.settings.sections.data import Data

WEBDATASET = "webdataset"
_CIFAR = {"cifar10": cifar.CIFAR10, "cifar100": cifar.CIFAR100}
_FORMATS = ("idx", *_CIFAR, "csv", "parquet", WEBDATASET, "folders")  # in the order in which they are tried
_CONTAINERS = {"parquet": (".parquet", ".pq"), WEBDATASET: tars.NAMES}
_ILLUSTRATIONS = 50  # image files that a dataset's card may come with


def _places(path: Path) -> Iterator[Path]:
    """The source, and the single folders inside it: archives wrap their content, and torchvision keeps raw/."""
    for _ in range(8):
        yield path
        if not path.is_dir() or len(inner := folders.subfolders(path)) != 1:
            return
        path = inner[0]


def _contains(name: str, place: Path) -> bool:
    """Whether the images lie in such files. An archive beside what it unpacked to does not count."""
    first, images = None, 0
    for file in walk(str(place), dead_links=True) if place.is_dir() else [str(place)]:
        first = first or (Path(file) if file.lower().endswith(_CONTAINERS[name]) else None)
        images += is_image(file)
        if images > _ILLUSTRATIONS:
            return False
    return first is not None and (name == "parquet" or not images or tars.holds_samples(first))


def _holds(name: str, place: Path, data: Data) -> bool:
    if name == "csv":
        return tables.detect(place, data)
    if name in _CONTAINERS:
        return _contains(name, place)
    if not place.is_dir():
        return False
    if name == "folders":
        return len(folders.subfolders(place)) > 1
    return idx.detect(place) if name == "idx" else cifar.detect(_CIFAR[name], place)


def detect(source: Source, data: Data) -> tuple[str, Path]:
    """The format, and where in the source it begins."""
    if source.digest == SYNTHETIC:
        return SYNTHETIC, source.path
    if data.format not in ("auto", *_FORMATS):
        raise InputError(f"data.format={data.format} is for text. Images come as {', '.join(_FORMATS)}.")
    if matches(source.path):
        if data.format not in ("auto", WEBDATASET):
            raise InputError(f"The pattern {source.path} can only stand for WebDataset tars. Check data.format.")
        return WEBDATASET, source.path
    places = list(_places(source.path))
    for name in _FORMATS if data.format == "auto" else [data.format]:
        for place in places:
            if _holds(name, place, data):
                return name, place
    if data.format in ("csv", *_CONTAINERS) or (data.format != "auto" and source.path.is_dir()):
        return data.format, source.path  # its reader knows best what is missing
    if not source.path.is_dir():
        raise InputError(
            f"{source.path} is a single file. Images come as a folder, an archive of one, a CSV file of paths and "
            "labels, Parquet files or WebDataset tars."
        )
    if len(places) > 1:
        return "folders", places[-2]
    holds = ", ".join(path.name for path in entries(source.path)[:5]) or "nothing"
    raise InputError(
        f"{source.path} is in no known format: class folders, a CSV file with the columns path and label, Parquet, "
        f"WebDataset tars, MNIST's IDX files or CIFAR. It holds {holds}."
    )


def _synthetic(data: Data) -> ImageSource:
    count = data.max_samples or 16384
    noise = mix(data.seed, np.arange((count + 256) * 24)).view(np.uint8).reshape(-1, 8, 8, 3)
    labels = np.arange(len(noise)) % (len(data.classes) or 1000)
    classes = None if data.classes else [str(number) for number in range(1000)]
    return ImageSource(Labelled(noise[:count], labels[:count]), Labelled(noise[count:], labels[:256]), classes)


def read(name: str, place: Path, data: Data, scratch: Path) -> ImageSource:
    """Any format but WebDataset, which is indexed where it lies. The file `scratch` may be written."""
    if name == SYNTHETIC:
        return _synthetic(data)
    if name == "csv":
        return tables.read(place, data)
    if name == "parquet":
        return parquet.read(place, data, scratch)
    if name == "folders":
        images = folders.read(place)
        images.notes.extend(f"not used for labels: {table.name}" for table in tables.candidates(place))
        return images
    return idx.read(place) if name == "idx" else cifar.read(_CIFAR[name], place)
