"""Tells which format a source is in, and reads it."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trainlane.data.images import cifar, folders, idx, in_place, other_tasks, parquet, readings, sidecars
from trainlane.data.images.source import ImageSource, Labelled, is_image
from trainlane.data.images.tables import Tables
from trainlane.data.order import mix
from trainlane.data.sources import SYNTHETIC, Source, tars
from trainlane.data.sources.local import entries, matches, walk
from trainlane.data.text import files
from trainlane.errors import InputError
from trainlane.settings.sections.data import Data

WEBDATASET, TABLES, FOLDERS = "webdataset", "csv", "folders"
_SIDECARS = "sidecars"  # WebDataset's members as files
_CIFAR = {"cifar10": cifar.CIFAR10, "cifar100": cifar.CIFAR100}
_FORMATS = ("idx", *_CIFAR, TABLES, "parquet", "arrow", WEBDATASET, _SIDECARS, FOLDERS)  # in the order of trying
_TRIED_FOR = {"jsonl": [TABLES], "json": [TABLES], "parquet": ["parquet", TABLES], WEBDATASET: [WEBDATASET, _SIDECARS]}
_CONTAINERS = {"parquet": parquet.SUFFIXES, "arrow": (".arrow",), WEBDATASET: tars.NAMES}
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
    if first is None:
        return False
    if name == "parquet":  # one beside images may name them, or be about other things
        return not images or parquet.holds_images(first)
    if name == "arrow":  # the datasets library keeps its cache wherever it is told
        return not images or (first.parent / "state.json").exists()
    return not images or tars.holds_samples(first)


@dataclass(frozen=True)
class Found:
    format: str
    place: Path  # where in the source it begins
    listed: ImageSource | None = None  # label files are read at once, because the images that they name are in the key


def _holds(name: str, place: Path, data: Data, *, scoring: bool) -> bool:
    if name in _CONTAINERS:
        return _contains(name, place)
    if not place.is_dir():
        return False
    if name == _SIDECARS:
        return sidecars.detect(place, data)
    if name == FOLDERS:
        return len(folders.subfolders(place)) > 1
    if name == "idx":
        return idx.detect(place)
    return cifar.detect(_CIFAR[name], place) or (scoring and cifar.has_test(_CIFAR[name], place))


def _by_tables(place: Path, data: Data, *, scoring: bool) -> Found | None:
    tables = Tables(place, data)
    try:
        if not tables.labelling and (place.is_dir() or not tables.offered):
            return None
        listed = tables.read(scoring=scoring)
    except InputError as error:
        if data.format == "auto" and (by_folder := readings.as_folders(place, scoring=scoring)):
            raise readings.or_folders(error, by_folder) from None
        raise
    may_be_redundant = data.format == "auto" and not listed.is_plain
    if may_be_redundant and readings.repeats_folders(listed, place, tables.labelling, scoring=scoring):
        return Found(FOLDERS, place)
    return Found(TABLES, place, listed)


def _try(name: str, place: Path, data: Data, *, scoring: bool) -> Found | None:
    if name == TABLES:
        return _by_tables(place, data, scoring=scoring)
    if not _holds(name, place, data, scoring=scoring):
        return None
    if name != _SIDECARS:
        return Found(name, place)
    listed = sidecars.read(place, data, scoring=scoring)
    is_redundant = data.format == "auto" and readings.repeats_folders(listed, place, [], scoring=scoring)
    return Found(FOLDERS, place) if is_redundant else Found(name, place, listed)


def detect(source: Source, data: Data, *, scoring: bool = False) -> Found:
    """A source that is only scored need not be in `data.format`, which is that of the training data."""
    if source.digest == SYNTHETIC:
        return Found(SYNTHETIC, source.path)
    if data.format not in ("auto", *_FORMATS, *_TRIED_FOR):
        known = ", ".join(name for name in dict.fromkeys((*_FORMATS, *_TRIED_FOR)) if name != _SIDECARS)
        raise InputError(f"data.format={data.format} is for text. Images come as {known}.")
    if matches(source.path):
        if data.format not in ("auto", WEBDATASET) and not scoring:
            raise InputError(f"The pattern {source.path} can only stand for WebDataset tars. Check data.format.")
        return Found(WEBDATASET, source.path)
    places = list(_places(source.path))
    tried = _FORMATS if data.format == "auto" else _TRIED_FOR.get(data.format, [data.format])
    for name in tried:
        for place in places:
            if found := _try(name, place, data, scoring=scoring):
                return found
    if scoring and data.format != "auto":
        return detect(source, data.model_copy(update={"format": "auto"}), scoring=True)
    if tried == [TABLES]:
        raise Tables(source.path, data).no_labels()
    if data.format in _CONTAINERS or (data.format != "auto" and source.path.is_dir()):
        return Found(data.format, source.path)  # its reader knows best what is missing
    if not source.path.is_dir():
        raise InputError(
            f"{source.path} is a single file. Images come as a folder, an archive of one, a table of paths and "
            "labels, Parquet or Arrow files, or WebDataset tars."
        )
    if len(places) > 1:
        return Found(FOLDERS, places[-2])
    _refuse_tables(source.path, data)
    if annotations := other_tasks.annotations_in(source.path):
        raise other_tasks.detection(annotations)
    holds = ", ".join(path.name for path in entries(source.path)[:5]) or "nothing"
    raise InputError(
        f"{source.path} is in no known format: class folders, a table with the columns path and label, Parquet, Arrow, "
        f"WebDataset tars, MNIST's IDX files or CIFAR. It holds {holds}."
    )


def _refuse_tables(path: Path, data: Data) -> None:
    """Where nothing gives labels, a table that lists the images is the likeliest thing to fix."""
    for tables in (Tables(place, data) for place in _places(path)):
        if any(tables.names_images(table, labelled=False) for table in tables.offered):
            raise tables.no_labels() from None


def _read_folders(place: Path, data: Data, *, scoring: bool) -> ImageSource:
    try:
        images = folders.read(place, scoring=scoring)
    except InputError:
        _refuse_tables(place, data)
        raise
    tables = Tables(place, data)
    if data.format == "auto":
        readings.check_folders(images, tables, scoring=scoring)
    images.notes.extend(f"not used for labels: {table.path.name}" for table in tables.offered[:10])
    return images


def _synthetic(data: Data) -> ImageSource:
    count = data.max_samples or 16384
    noise = mix(data.seed, np.arange((count + 256) * 24)).view(np.uint8).reshape(-1, 8, 8, 3)
    labels = np.arange(len(noise)) % (len(data.classes) or 1000)
    classes = None if data.classes else [str(number) for number in range(1000)]
    return ImageSource(Labelled(noise[:count], labels[:count]), Labelled(noise[count:], labels[:256]), classes)


def own_splits(found: Found, data: Data) -> tuple[bool, bool]:
    """Whether a source has an evaluation split, and a test split beside it. This reads no image."""
    name, place = found.format, found.place
    if found.listed:
        return bool(found.listed.eval), bool(found.listed.test)
    if name == SYNTHETIC:
        return True, False
    if name == "idx" or name in _CIFAR:
        return idx.has_test(place) if name == "idx" else cifar.has_test(_CIFAR[name], place), False
    if name in (FOLDERS, WEBDATASET):
        used = folders.parts_of(place, scoring=False) if name == FOLDERS else in_place.parts_of(place, scoring=False)[0]
        return bool(used.eval), bool(used.test)
    layout = files.find(place, name)
    return parquet.is_labelled(name, layout.eval, data), parquet.is_labelled(name, layout.test, data)


def read(found: Found, data: Data, scratch: Path, *, scoring: bool = False) -> ImageSource:
    """The file `scratch` may be written."""
    name, place = found.format, found.place
    if name == SYNTHETIC:
        images = _synthetic(data)
        return ImageSource(images.eval, None, images.classes) if scoring and images.eval else images
    if name == WEBDATASET:
        return in_place.read(place, data, scoring=scoring)
    if name == FOLDERS:
        return _read_folders(place, data, scoring=scoring)
    if name == "idx" or name in _CIFAR:
        return idx.read(place, scoring=scoring) if name == "idx" else cifar.read(_CIFAR[name], place, scoring=scoring)
    images = found.listed or parquet.read(name, place, data, scratch, scoring=scoring)
    if not data.class_map:
        other_tasks.refuse_tags(images.classes or [], place, is_expected=images.has_tags)
    return images
