"""Images inside Parquet files, as the Hugging Face hub stores them.

Parquet cannot be read in a shuffled order, so the images are first copied to one scratch file.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from trainlane import console
from trainlane.data.images import columns
from trainlane.data.images.source import MAX_FILE_BYTES, File, ImageSource, Part, class_name, in_order, labelled
from trainlane.data.io import columnar
from trainlane.data.text import files
from trainlane.errors import InputError
from trainlane.settings.sections.data import Data


def _features(schema: Any) -> dict[str, Any]:
    """What the datasets library has noted of each column."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {name: feature for name, feature in features.items() if isinstance(feature, dict)}
    except (TypeError, LookupError, ValueError, AttributeError):
        return {}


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

    features = _features(schema)
    images = [field.name for field in schema if holds_bytes(field.type)]
    image = _column(path, schema.names, images, "image", data.image_field)
    if image not in images:
        raise InputError(f"The column {image} of {path} holds no image files. Check data.image_field.")
    labels = [name for name in schema.names if features.get(name, {}).get("_type") == "ClassLabel"]
    label = _column(path, schema.names, labels or [n for n in schema.names if n != image], "label", data.label_field)
    return image, label, [class_name(str(name)) for name in features.get(label, {}).get("names") or []]


class _Reader:
    def __init__(self, data: Data, scratch: BinaryIO) -> None:
        self._data, self._scratch = data, scratch
        self.classes: list[str] | None = None  # those that the first file names; empty if it names none

    def _rows(self, path: Path) -> Iterator[tuple[Any, Any]]:
        with columnar.opened(path, "parquet") as table:
            image, label, classes = _layout(path, table.parquet().schema_arrow, self._data)
            if self.classes not in (None, classes):
                raise InputError(f"{path} names other classes than the files before it. Keep one dataset there.")
            self.classes = classes
            for row in table.rows(MAX_FILE_BYTES, "bytes", (image, label)):
                yield row[image], row[label]

    def _name(self, label: Any, where: str) -> str | None:
        if label in (None, -1, ""):  # the hub's marks for a label that is withheld
            return None
        if self.classes and isinstance(label, int) and 0 <= label < len(self.classes):
            # Two classes may share a name, as ImageNet's bird and machine do, so their numbers tell them apart.
            return str(label)
        if self.classes or not isinstance(label, int | str):
            raise InputError(f"{where} has the label {label!r:.80}, which is not one class. Check data.label_field.")
        return class_name(str(label).strip())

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
                images.append(Part(where, self._scratch.name, self._scratch.tell(), self._scratch.write(content)))
                labels.append(name)
            progress.update(done, "files")
        return images, labels, unlabelled


def read(place: Path, data: Data, scratch: Path) -> ImageSource:
    layout = files.find(place, "parquet")
    with scratch.open("wb") as file:
        reader = _Reader(data, file)
        train, train_labels, unlabelled = reader.split(layout.train)
        held_out, held_labels, withheld = reader.split(layout.eval) if layout.eval else ([], [], [])
    if not train:
        raise InputError(f"{layout.train[0]} has no row with a label. Check data.label_field.")
    missing = unlabelled + withheld
    warnings = [f"left out {console.count(len(missing), 'row')} without a label, such as {row}" for row in missing[:1]]
    keys = list(map(str, range(len(reader.classes)))) if reader.classes else in_order(train_labels + held_labels)
    evaluation = labelled(held_out, held_labels, keys) if held_out else None
    notes = [f"not used: {', '.join(layout.unused[:10])}"] if layout.unused else []
    return ImageSource(labelled(train, train_labels, keys), evaluation, reader.classes or keys, warnings, notes)
