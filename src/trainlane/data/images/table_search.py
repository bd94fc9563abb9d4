"""Finds the files in a source that may be tables of labels."""

import os
from collections.abc import Iterator
from pathlib import Path

from trainlane.data.images import folders, label_files, parquet, splits
from trainlane.data.images.source import is_image
from trainlane.errors import InputError

METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")  # the datasets library takes these in any folder
_FOLDERS_OF_TABLES = ("annotations", "labels", "meta", "metadata")
_MANY_FILES = 100  # of a kind in one folder, where each belongs to an image and none is a table


def _is_table(path: Path) -> bool:
    kind = label_files.kind_of(path)
    if not kind or not path.is_file():
        return False
    if kind == label_files.PARQUET:
        try:
            return not parquet.holds_images(path)
        except InputError:  # the reader of Parquet images says so, if the file is needed
            return False
    return True


def _tables_in(folder: Path) -> list[Path]:
    with os.scandir(folder) as scan:
        names = [entry.name for entry in scan if not is_image(entry.name) and not entry.name.startswith(".")]
    found = [folder / name for name in sorted(names) if "submission" not in name.lower()]
    found = [path for path in found if label_files.kind_of(path)]
    return [
        path
        for path in found
        if label_files.kind_of(path) in (label_files.CSV, label_files.PARQUET)
        or label_files.is_named_for_labels(path)
        or (label_files.kind_of(path) == label_files.JSON and len(found) < _MANY_FILES)
        if _is_table(path)
    ]


def levels(place: Path) -> Iterator[list[Path]]:
    """The tables at the top of a folder; those in its splits' folders; and those further down."""
    if not place.is_dir():
        yield [place] if _is_table(place) else []
        return
    yield _tables_in(place)
    inner = folders.subfolders(place)
    of_splits = [folder for folder in inner if splits.role(folder.name)]
    yield [table for folder in of_splits for table in _tables_in(folder)]
    below = [path for folder in of_splits for path in _subfolders(folder)]
    holders = [folder for folder in inner if folder.name.lower() in _FOLDERS_OF_TABLES]
    others = [folder for folder in inner + below if folder not in of_splits + holders]
    yield [table for folder in holders for table in _tables_in(folder) if label_files.is_named_for_labels(table)] + [
        folder / name for folder in others for name in METADATA if _is_table(folder / name)
    ]


def _subfolders(folder: Path) -> list[Path]:
    """Quickly, as the folder may hold a million images."""
    with os.scandir(folder) as scan:
        return sorted(Path(entry.path) for entry in scan if entry.is_dir() and not entry.name.startswith("."))
