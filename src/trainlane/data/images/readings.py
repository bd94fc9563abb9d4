"""Decides whether a source's folders are its classes, and refuses a layout that could mean two things."""

import itertools
import re
from pathlib import Path

from trainlane.data.images import columns, folders, label_files, other_tasks, splits
from trainlane.data.images.label_files import Entry, LabelFile
from trainlane.data.images.source import ImageSource
from trainlane.data.images.tables import Labels, Tables, same_classes
from trainlane.errors import InputError

_MASKS = re.compile(r"mask|segment|annot|label|truth|trimap|^gt$", re.IGNORECASE)
_PROBED_ROWS = 10_000


def _some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (", ..." if len(names) > 4 else "")


def _two_readings(finding: str, classes: list[str], other: str) -> InputError:
    return InputError(
        f"{finding}, so this layout has two readings.",
        f"  If the classes are the folders {_some(classes)}: set data.format=folders.",
        f"  If {other}.",
    )


def as_folders(place: Path, *, scoring: bool) -> ImageSource | None:
    try:
        return folders.read(place, scoring=scoring) if place.is_dir() else None
    except InputError:
        return None


def or_folders(error: InputError, by_folder: ImageSource) -> InputError:
    """For a table that cannot be read, and that may not be what labels the images."""
    return InputError(
        *error.args, f"If the classes are the folders {_some(by_folder.classes or [])}, set data.format=folders."
    )


def repeats_folders(listed: ImageSource, place: Path, tables: list[LabelFile], *, scoring: bool) -> bool:
    """Whether label files only say what the class folders do. Where they differ, it must be plain which is meant."""
    by_folder = as_folders(place, scoring=scoring)
    if by_folder is None:
        return False
    train, held_out = listed.names(listed.train), listed.names(listed.eval)
    known_train, known_held_out = by_folder.names(by_folder.train), by_folder.names(by_folder.eval)
    if same_classes(train, known_train) and same_classes(held_out, known_held_out):
        return True
    if not tables:
        return False
    is_meant = all(label_files.is_named_for_labels(table.path) for table in tables)
    if is_meant and 2 * len(train | held_out) >= len(known_train):
        return False
    raise _two_readings(
        f"{tables[0].path} labels {len(train | held_out):,} images, and not as their folders do",
        by_folder.classes or [],
        f"they are its labels {_some(listed.classes or [])}: point data.source at it, or set data.format=csv",
    )


def _other_columns(table: LabelFile, tables: Tables, known: Labels) -> list[str]:
    """The columns that could hold classes. There are none if one of them holds the folders'."""
    assert table.layout
    image, rows = table.layout.image, list(itertools.islice(table.rows(), _PROBED_ROWS))
    files = [tables.find(Entry(where, str(fields.get(image)), "", None), table.path) for where, fields in rows]
    found = []
    for name in (name for name in rows[0].fields if name != image and columns.may_be_label(name)):
        cells = [str(fields.get(name)) for _, fields in rows]
        pairs = {(cell, known[file]) for cell, file in zip(cells, files, strict=True) if file in known}
        if 1 < len(set(cells)) <= max(len(cells) / 2, 2):
            if len(pairs) == len(dict(pairs)) == len({folder for _, folder in pairs}):
                return []
            found.append(name)
    return found


def _check_tables(images: ImageSource, tables: Tables) -> None:
    for table in tables.offered:
        if not label_files.is_named_for_labels(table.path) or not tables.names_images(table, labelled=False):
            continue
        first = next(table.rows()).fields
        if (boxes := columns.find(first, columns.BOXES)) and isinstance(first[boxes], dict):
            other = f"its boxes under '{boxes}' are what counts: that is object detection, which needs your own script"
            raise _two_readings(f"{table.path} lists the images with boxes", images.classes or [], other)
        if names := _other_columns(table, tables, images.names(images.train) | images.names(images.eval)):
            other = f"they are in one of its columns {_some(names)}: name that in data.label_field"
            raise _two_readings(
                f"{table.path} lists the images, with no column named label", images.classes or [], other
            )


def check_folders(images: ImageSource, tables: Tables, *, scoring: bool) -> None:
    """Refuse class folders that may as well be something else."""
    classes, top = images.classes or [], folders.training_folder(tables.place, scoring=scoring)
    if all(splits.role(name) in splits.HELD_OUT for name in classes):
        if scoring:
            raise _two_readings(f"{top} has no class folders in a split", classes, "they are splits: label the images")
        raise _two_readings(f"{top} has no folder named train", classes, "they are splits: add one for training")
    inner: dict[str, set[str]] = {name: set() for name in classes}
    stems: dict[str, set[str]] = {name: set() for name in classes}
    masks = [name for name in classes if _MASKS.search(name)]
    for file, name in images.names(images.train).items():
        parts = file[len(str(top)) + 1 :].split("/")
        inner[name].add(parts[1] if len(parts) > 2 else "")
        if masks:
            stems[name].add(re.sub(r"([-_](mask|seg\w*|gt|label))?\.\w+$", "", parts[-1]))
    for mask, name in itertools.product(masks, classes):
        if name not in masks and 2 * len(stems[mask] & stems[name]) > len(stems[mask]):
            other = f"{mask} has the masks of {name}: that is segmentation, which needs your own script"
            raise _two_readings(f"{top / mask} and {name} hold files of the same names", classes, other)
    shared = sorted(set.intersection(*inner.values()))
    if len(shared) > 1 and all(len(names) == len(shared) and "" not in names for names in inner.values()):
        other = (
            f"they are {_some(shared)}: point data.source at one folder such as {classes[0]}, or list all in a CSV file"
        )
        if any(splits.role(name) == splits.TRAIN for name in shared):
            other = "those are splits that should be kept: lay the images out as train/CLASS/ and val/CLASS/"
        raise _two_readings(f"Each folder in {top} holds the same folders, {_some(shared)}", classes, other)
    _check_tables(images, tables)
    if annotations := other_tasks.annotations_in(tables.place):
        images.warnings.append(f"{annotations} for object detection. They are not used: the folders are the classes")
