"""Images inside Parquet or Arrow files, as the Hugging Face hub and its datasets library store them.

These cannot be read in a shuffled order, so the images are first copied to one scratch file.
"""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from trainlane import console
from trainlane.data.images import columns, other_tasks
from trainlane.data.images.source import (
    MAX_FILE_BYTES,
    File,
    ImageSource,
    Named,
    Part,
    class_name,
    in_order,
    labelled,
    optional_test,
)
from trainlane.data.io import columnar
from trainlane.data.io.streams import first_bytes, open_bytes
from trainlane.data.text import files
from trainlane.errors import InputError
from trainlane.settings.sections.data import Data

SUFFIXES = (".parquet", ".pq")
_WITHHELD = (None, -1, "")  # the hub's marks for a label that it keeps to itself


def _features(schema: Any) -> dict[str, Any]:
    """What the datasets library has noted of each column."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {name: feature for name, feature in features.items() if isinstance(feature, dict)}
    except (TypeError, LookupError, ValueError, AttributeError):
        return {}


def class_labels(schema: Any) -> dict[str, list[str]]:
    """The columns that hold a class's number, each with the classes' names."""
    features = _features(schema).items()
    return {
        column: [class_name(str(name)) for name in feature.get("names") or []]
        for column, feature in features
        if feature.get("_type") == "ClassLabel" and column in schema.names
    }


def holds_images(path: Path) -> bool:
    """Else it may name them by their paths."""
    with columnar.opened(path, "parquet") as table:
        metadata = table.parquet().metadata
    if not metadata.num_row_groups:
        return True
    group = metadata.row_group(0)
    for number in range(group.num_columns):
        column, counts = metadata.schema.column(number), group.column(number).statistics
        is_binary = column.physical_type == "BYTE_ARRAY" and column.logical_type.type == "NONE"
        if is_binary and not (counts and counts.has_null_count and counts.null_count == group.num_rows):
            return True
    return False


def _schema(path: Path, table: columnar.Table, kind: str) -> Any:
    if kind == "parquet":
        return table.parquet().schema_arrow
    from pyarrow import ipc

    with open_bytes(path) as file:
        return (ipc.open_file if first_bytes(path).startswith(b"ARROW1") else ipc.open_stream)(file).schema


def _column(path: Path, names: list[str], likely: list[str], what: str, wanted: str) -> str:
    usual = columns.IMAGES if what == "image" else columns.LABELS
    found = likely[0] if len(likely) == 1 and not wanted else columns.find(names if wanted else likely, usual, wanted)
    if found is None:
        raise InputError(
            f"{path} has the columns {', '.join(names)}. Name the one with the {what}s in data.{what}_field."
        )
    return found


def _layout(path: Path, schema: Any, data: Data) -> tuple[str, str, list[str]]:
    """The columns of the image and the label, and the names of the classes if the file has them."""
    from pyarrow import types

    def holds_bytes(kind: Any) -> bool:
        if types.is_struct(kind):
            return bool(kind.get_field_index("bytes") >= 0)
        return bool(types.is_binary(kind) or types.is_large_binary(kind))

    images = [field.name for field in schema if holds_bytes(field.type)]
    image = _column(path, schema.names, images, "image", data.image_field)
    if image not in images:
        raise InputError(f"The column {image} of {path} holds no image files. Check data.image_field.")
    named, others = class_labels(schema), [name for name in schema.names if name != image]
    boxes = columns.find(others, columns.BOXES)
    if boxes and not (named or data.label_field or columns.find(others, columns.LABELS)):
        raise other_tasks.detection(f"{path} has boxes under '{boxes}', and no label for the image")
    mask = next((name for name in images if name != image), None)
    if mask and not (named or data.label_field) and columns.find(others, columns.LABELS) in (None, mask):
        raise other_tasks.detection(f"{path} has a second image under '{mask}', and no label")
    label = _column(path, schema.names, list(named) or others, "label", data.label_field)
    return image, label, named.get(label, [])


class _Reader:
    def __init__(self, kind: str, data: Data, scratch: BinaryIO) -> None:
        self._kind, self._data, self._scratch = kind, data, scratch
        self.has_tags = False
        self.classes: list[str] | None = None  # those that the first file names; empty if it names none

    def _rows(self, path: Path) -> Iterator[tuple[Any, Any]]:
        with columnar.opened(path, self._kind) as table:
            image, label, classes = _layout(path, _schema(path, table, self._kind), self._data)
            self.has_tags = bool(columns.find([label], columns.TAGS))
            if self.classes not in (None, classes):
                raise InputError(f"{path} names other classes than the files before it. Keep one dataset there.")
            self.classes = classes
            for row in table.rows(MAX_FILE_BYTES, "bytes", (image, label)):
                yield row[image], row[label]

    def _name(self, label: Any, where: str) -> str | None:
        if isinstance(label, list) and len(label) > 1:
            raise other_tasks.multi_label(f"{where} has the labels {label!r:.80}")
        if label in _WITHHELD:
            return None
        if self.classes and isinstance(label, int) and 0 <= label < len(self.classes):
            # Two classes may share a name, as ImageNet's bird and machine do, so their numbers tell them apart.
            return str(label)
        if self.classes or not isinstance(label, int | str):
            raise InputError(f"{where} has the label {label!r:.80}, which is not one class. Check data.label_field.")
        return class_name(str(label).strip())

    def keys(self, labels: list[str]) -> list[str]:
        """For each class, what `split` gives as its label."""
        return list(map(str, range(len(self.classes)))) if self.classes else in_order(labels)

    def split(self, paths: list[Path]) -> tuple[list[File], list[str], list[str]]:
        """The images, their labels, and the rows that have none."""
        images: list[File] = []
        labels, unlabelled = [], []
        progress = console.Progress("unpacking", len(paths))
        for done, path in enumerate(paths, 1):
            for number, (image, label) in enumerate(self._rows(path), 1):
                where = f"{path}, row {number}"
                if (name := self._name(label, where)) is None:
                    unlabelled.append(where)
                    continue
                content = (image["bytes"] if isinstance(image, dict) else image) or b""
                if not content and isinstance(image, dict) and image.get("path"):
                    raise InputError(
                        f"{where} has only its image's path, {image['path']}. Point data.source at the images' "
                        "folder, or write the dataset again with the datasets library's save_to_disk."
                    )
                images.append(Part(where, self._scratch.name, self._scratch.tell(), self._scratch.write(content)))
                labels.append(name)
            progress.update(done, "files")
        return images, labels, unlabelled


def is_labelled(kind: str, paths: list[Path], data: Data) -> bool:
    """By its first row, as a test split without labels may be large."""
    with contextlib.suppress(InputError):
        for path in paths:
            with columnar.opened(path, kind) as table:
                _, label, _ = _layout(path, _schema(path, table, kind), data)
                for row in table.rows(MAX_FILE_BYTES, "bytes", (label,)):
                    return row[label] not in _WITHHELD
    return False


def read(kind: str, place: Path, data: Data, scratch: Path, *, scoring: bool = False) -> ImageSource:
    layout = files.find(place, kind, scoring=scoring)
    warnings, test, unused = list[str](), None, layout.unused
    with scratch.open("wb") as file:
        reader = _Reader(kind, data, file)
        train, train_labels, unlabelled = reader.split(layout.train)
        held_out, held_labels, withheld = reader.split(layout.eval) if layout.eval else ([], [], [])
        if is_labelled(kind, layout.test, data):
            with optional_test(warnings):
                own = _Reader(kind, data, file)
                images, labels, lacking = own.split(layout.test)
                test = Named(labelled(images, labels, own.keys(labels)), own.classes or own.keys(labels))
                withheld += lacking
        else:
            unused = unused + [str(path.relative_to(place)) for path in layout.test]
    if not train:
        raise InputError(f"{layout.train[0]} has no row with a label. Check data.label_field.")
    missing = unlabelled + withheld
    warnings += [f"left out {console.count(len(missing), 'row')} without a label, such as {row}" for row in missing[:1]]
    keys = reader.keys(train_labels + held_labels)
    return ImageSource(
        labelled(train, train_labels, keys),
        labelled(held_out, held_labels, keys) if held_out else None,
        reader.classes or keys,
        warnings,
        [f"not used: {', '.join(unused[:10])}"] if unused else [],
        has_tags=reader.has_tags,
        test=test,
        eval_is_test=layout.eval_is_test,
    )
