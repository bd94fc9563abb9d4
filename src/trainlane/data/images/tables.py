"""CSV files that list images with their labels."""

import functools
import os
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from trainlane import console
from trainlane.data.images import columns, splits
from trainlane.data.images.folders import subfolders
from trainlane.data.images.source import ImageSource, class_name, in_order, is_image, labelled
from trainlane.data.io import csv_rows
from trainlane.data.sources.local import entries, walk
from trainlane.errors import InputError
from trainlane.settings.sections.data import Data


class _Entry(NamedTuple):
    where: str
    image: str
    label: str
    split: str | None  # where the table has such a column


def _columns(cells: Sequence[str], data: Data) -> tuple[str, str] | None:
    """The image's and the label's column, if these cells are a header, or the first row of a table without one."""
    names = [cell for cell in cells if cell.strip()]
    image = columns.find(names, columns.IMAGES, data.image_field)
    if image is None and not data.image_field:
        image = next((name for name in names if is_image(name.strip())), None)
    others = [name for name in names if name != image]
    label = columns.find(others, columns.LABELS, data.label_field)
    if label is None and not data.label_field and len(others) == 1 and not columns.find(others, columns.SPLITS):
        label = others[0]  # such as `breed`
    return None if image is None or label is None or (is_image(image.strip()) and len(names) > 2) else (image, label)


def _entries(table: Path, data: Data) -> Iterator[_Entry]:
    """Nothing, where the table has no such columns."""
    rows = csv_rows.read(table, lambda cells: _columns(cells, data) is not None, data.encoding)
    first = next(rows, None)
    if first is None or (found := _columns(list(first.fields), data)) is None:
        return
    image, label = found
    split = columns.find(first.fields.keys() - found, columns.SPLITS)
    if is_image(image.strip()):
        yield _Entry(f"{table}, first row", image.strip(), label.strip(), None)
    for part in ([first], rows):
        for where, fields in part:
            yield _Entry(where, fields[image].strip(), fields[label].strip(), fields[split] if split else None)


def candidates(place: Path) -> list[Path]:
    """The tables at the top of a folder, or at the top of its train, val and test folders."""
    if not place.is_dir():
        return [place] if place.name.lower().endswith((".csv", ".tsv", ".csv.gz")) else []
    for folders in ([place], [folder for folder in subfolders(place) if splits.role(folder.name)]):
        files = (path for folder in folders for path in entries(folder) if "submission" not in path.name.lower())
        if found := [path for path in files if path.suffix.lower() in (".csv", ".tsv", ".gz") and _is_table(path)]:
            return found
    return []


def _is_table(path: Path) -> bool:
    return path.is_file() and bool(candidates(path))


def detect(place: Path, data: Data) -> bool:
    """A table of other things, such as the classes, may have the same columns. So a row must name an image."""
    tables = candidates(place)
    if tables == [place]:
        return True
    finder = _Finder(place)
    try:
        return any(_names_images(table, data, finder) for table in tables)
    except InputError as error:
        raise InputError(f"{error} If this table does not label the images, set data.format.") from None


class _Finder:
    """Tables name an image by its path from the table, or only by the path's end, even without the extension."""

    def __init__(self, root: Path) -> None:
        self._root = root

    @functools.cached_property
    def files(self) -> list[str]:
        return [file for file in walk(str(self._root), dead_links=True) if is_image(file)]

    @functools.cached_property
    def _by_name(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for file in self.files:
            name = unicodedata.normalize("NFC", file.rpartition("/")[2])
            for key in (name, name.rpartition(".")[0]):
                found.setdefault(key, []).append(file)
        return found

    def __call__(self, entry: _Entry, table: Path) -> str:
        direct = os.path.join(table.parent, entry.image)  # noqa: PTH118 (a Path for each of millions is slow)
        if os.path.isfile(direct):  # noqa: PTH113
            return os.path.normpath(direct) if "../" not in entry.image else os.path.realpath(direct)
        name = unicodedata.normalize("NFC", entry.image.replace("\\", "/").removeprefix("./"))
        found = [
            file
            for file in self._by_name.get(name.rpartition("/")[2], [])
            if "/" not in name or f"/{name}" in unicodedata.normalize("NFC", file)
        ]
        if len(found) > 1 and (role := splits.role(entry.split or table.name)):
            inside = len(str(self._root))
            found = [file for file in found if splits.role(file[inside:].rpartition("/")[0]) == role] or found
        if len(found) > 1:
            raise InputError(f"{entry.where}: '{entry.image}' may be {found[0]} or {found[1]}. Give its whole path.")
        return found[0] if found else direct  # which will be reported among the unreadable


def _names_images(table: Path, data: Data, find: _Finder) -> bool:
    labelled_rows = (entry for entry in _entries(table, data) if entry.label)
    return any(is_image(entry.image) or is_image(find(entry, table)) for entry in labelled_rows)


def _role(entry: _Entry) -> str:
    if role := splits.role(entry.split or ""):
        return role
    raise InputError(f"{entry.where}: the split is '{entry.split}'. Write train, val or test, or rename the column.")


def _read_table(table: Path, role: str, data: Data, find: _Finder, groups: dict[str, dict[str, str]]) -> None:
    """Add each image with its label to its split."""
    for entry in _entries(table, data):
        split = _role(entry) if entry.split is not None and role == splits.TRAIN else role
        if not entry.label and split == "test":
            continue  # competitions keep these labels to themselves
        if not entry.image or not entry.label:
            raise InputError(f"{entry.where} lacks its {'label' if entry.image else 'image'}. Fix or remove the row.")
        label = class_name(entry.label)
        if (earlier := groups.setdefault(split, {}).setdefault(find(entry, table), label)) != label:
            raise InputError(
                f"{entry.where} labels {entry.image} '{label}', but an earlier row '{earlier}'. Give it one label."
            )


def read(place: Path, data: Data) -> ImageSource:
    root = place if place.is_dir() else place.parent
    find = _Finder(root)
    offered = candidates(place) if place.is_dir() else [place]
    tables = [table for table in offered if _names_images(table, data, find)]
    if not tables:
        raise InputError(
            f"{place} has no rows with an image and its label. Name the columns path and label, or name yours in "
            "data.image_field and data.label_field. Paths are relative to the table."
        )
    train, evaluation, _ = splits.by_role(tables, root) if len(tables) > 1 else (tables, [], [])
    if len(train) > 1:
        raise InputError(f"{train[0]} and {train[1].name} both label images. Point data.source at one of them.")
    groups: dict[str, dict[str, str]] = {}
    for table in train + evaluation:
        _read_table(table, splits.TRAIN if table in train else "val", data, find, groups)
    if splits.TRAIN not in groups:
        raise InputError(f"{train[0]} has no row of the split 'train'. Add some, or rename the column of splits.")
    chosen = [groups[splits.TRAIN], groups.get("val") or groups.get("test") or {}]
    classes = in_order(label for group in chosen for label in group.values())
    training, held_out = (labelled(list(group), group.values(), classes) if group else None for group in chosen)
    assert training
    notes = [f"labels from {', '.join(str(table.relative_to(root)) for table in train + evaluation)}"]
    if unused := [table.name for table in offered if table not in train + evaluation]:
        notes.append(f"not used: {', '.join(unused)}")
    unlisted = [file for file in find.files if all(file not in g for g in groups.values())] if place.is_dir() else []
    warnings = [f"left out {console.count(len(unlisted), 'image')} without a label, such as {f}" for f in unlisted[:1]]
    return ImageSource(training, held_out, classes, warnings, notes)
