"""Reads one file that lists images with their labels: CSV, JSON, Parquet, or a plain list."""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from trainlane.data.images import columns, other_tasks, parquet, splits
from trainlane.data.images.source import EXTENSIONS, MAX_FILE_BYTES, is_image
from trainlane.data.io import columnar, csv_rows, json_rows
from trainlane.data.io.streams import Row, lines
from trainlane.errors import InputError
from trainlane.settings.sections.data import Data

CSV, JSON, PARQUET, LIST = KINDS = ("csv", "json", "parquet", "list")  # in order of preference
_SUFFIXES = {".csv": CSV, ".tsv": CSV, ".jsonl": JSON, ".ndjson": JSON, ".json": JSON, ".txt": LIST}
_FOR_LABELS = re.compile(r"metadata|label|annot|class|truth|solution|(?<![a-z])gt(?![a-z])", re.IGNORECASE)
_BOX_FIRST = re.compile(r"(?:[\s,;]+-?\d+(?:\.\d+)?){4}[\s,;]+(\D.*)")
_LINE = re.compile(rf"(.+?(?:{'|'.join(map(re.escape, EXTENSIONS))}))[\s,;|]+(.+)", re.IGNORECASE)
_BARE_LINE = re.compile(r"([^\s,;|]+)[\s,;|]+(.+)")  # the image's name lacks its extension
_PROBED_ROWS = 100
_FLAGS = {"1": True, "1.0": True, "true": True, **dict.fromkeys(("0", "0.0", "-1", "false", ""), False)}


class Entry(NamedTuple):
    where: str
    image: str
    label: str
    split: str | None  # where the table has such a column


def kind_of(path: Path) -> str:
    """By the file's name. Empty if that is no table's."""
    if path.suffix.lower() in parquet.SUFFIXES:
        return PARQUET
    return _SUFFIXES.get(Path(path.name.lower().removesuffix(".gz")).suffix, "")


def is_named_for_labels(path: Path) -> bool:
    return bool(_FOR_LABELS.search(path.name) or splits.role(path.name))


def _text(value: Any) -> str:
    if isinstance(value, dict):  # the datasets library's image
        value = value.get("path")
    if isinstance(value, float) and (value.is_integer() or value != value):  # pandas makes floats of numbers with gaps
        value = int(value) if value.is_integer() else None
    return "" if value is None else str(value).strip()


@dataclass(frozen=True)
class Layout:
    image: str
    label: str | None
    one_hot: list[str] = field(default_factory=list)


def _layout(names: Sequence[str], first: dict[str, Any], data: Data) -> Layout | None:
    """From the columns' names, and where those do not tell, from the first row."""
    image = columns.find(names, columns.IMAGES, data.image_field)
    if image is None and not data.image_field:
        image = next((name for name in names if is_image(_text(first.get(name)))), None)
    if image is None:
        return None
    others = [name for name in names if name != image]
    label = columns.find(others, columns.LABELS, data.label_field)
    if label or data.label_field:
        return Layout(image, label)
    rest = [name for name in others if columns.may_be_label(name)]
    if len(rest) > 1 and all(_text(first.get(name)).lower() in _FLAGS for name in rest):
        return Layout(image, None, rest)
    if len(rest) > 1:  # beside `breed`, an id is no label
        rest = [name for name in rest if not columns.find([name], columns.IMAGES)]
    return Layout(image, rest[0] if len(rest) == 1 else None)


class LabelFile:
    def __init__(self, path: Path, data: Data) -> None:
        self.path, self.kind, self._data = path, kind_of(path) or CSV, data
        # These are known once it has been read.
        self.classes: list[str] = []  # where the file names them, in their order
        self.has_boxes = False
        self.is_plain = self.kind == CSV  # with usual columns of paths and labels, as version 0.1 read them

    @functools.cached_property
    def layout(self) -> Layout | None:
        start = [row.fields for row in itertools.islice(self.rows(), _PROBED_ROWS if self.kind == JSON else 1)]
        names = list(dict.fromkeys(itertools.chain.from_iterable(start)))  # an object may leave a key out
        return _layout(names, start[0], self._data) if start else None

    def _is_header(self, cells: Sequence[str]) -> bool:
        """Or the first row of a table without one."""
        names = [cell for cell in cells if cell.strip()]
        if len(names) == 2 and any(is_image(name.strip()) for name in names):
            return True
        layout = _layout(names, {}, self._data)
        if layout is None:
            return len(names) > 1 and bool(columns.find(names, columns.LABELS, self._data.label_field))
        return bool(layout.label) or len(names) > 2

    def _csv_rows(self) -> Iterator[Row]:
        rows = csv_rows.read(self.path, self._is_header, self._data.encoding)
        if (first := next(rows, None)) is None:
            return
        names = list(first.fields)
        image = next((name for name in names if is_image(name.strip())), None)
        if image is None or len(names) != 2:
            yield from itertools.chain([first], rows)
            return
        label = names[1 - names.index(image)]
        yield Row(f"{self.path}, first row", {"path": image, "label": label})
        for where, fields in itertools.chain([first], rows):
            yield Row(where, {"path": fields[image], "label": fields[label]})

    @functools.cached_property
    def _has_class_folders(self) -> bool:
        """Whether it lists a split's paths without labels, as Food-101 does, and those lead to several folders."""
        homes = (_folder_of(line.strip()) for line in lines(self.path, self._data.encoding) if line.strip())
        first = next(homes, "") if splits.role(self.path.name) else ""
        return bool(first) and any(home != first for home in homes)

    def _listed_rows(self, skipped: int) -> Iterator[Row]:
        """Lines of an image and then its label, as Caffe's and ImageNet's tools write them."""
        self.is_plain = False
        for number, line in itertools.islice(enumerate(lines(self.path, self._data.encoding), 1), skipped, None):
            if (text := line.replace('"', "").strip().strip(",;\x1a \t")) and not text.startswith("#"):
                match = _LINE.fullmatch(text) or _BARE_LINE.fullmatch(text)
                image, label = match.groups() if match and not is_image(text) else (text, "")
                if not label and self._has_class_folders:
                    label = _folder_of(image)
                if boxed := _BOX_FIRST.fullmatch(f" {label}"):
                    label, self.has_boxes = boxed[1], True
                yield Row(f"{self.path}, line {number}", {"path": image, "label": label})

    def _text_rows(self) -> Iterator[Row]:
        """A .txt file may be a table with a header, and a .csv file a list with boxes and no header."""
        start = [line[:65536].strip() for line in itertools.islice(lines(self.path, self._data.encoding), 20)]
        found = (_LINE.fullmatch(line.replace('"', "")) for line in start)
        skipped, first = next(((number, match) for number, match in enumerate(found) if match), (0, None))
        if self.kind == CSV:
            is_list = first and not skipped and len(re.split("[,;\t]+", first[2].strip(",;"))) > 4
        else:
            is_list = not any(self._is_header(re.split("[,;\t|]", line)) for line in start[: skipped if first else 1])
        return self._listed_rows(skipped) if is_list else self._csv_rows()

    def _json_rows(self) -> Iterator[Row]:
        if other_tasks.is_coco(self.path):
            return
        for row in json_rows.read(self.path, self._data.encoding):
            # One object may map every image to its label, perhaps under a key of its own.
            pairs = row.fields.get("labels", row.fields)
            pairs = list(pairs.items()) if isinstance(pairs, dict) else pairs
            if not (isinstance(pairs, list) and pairs and all(_is_pair(pair) for pair in pairs)):
                yield row
                continue
            for image, label in pairs:
                fields = label if isinstance(label, dict) else {"label": label}
                yield Row(f"{self.path}, at '{image}'", fields | {"path": image})

    def _parquet_rows(self) -> Iterator[Row]:
        with columnar.opened(self.path, "parquet") as table:
            named = parquet.class_labels(table.parquet().schema_arrow)
            wanted = self._data.label_field
            column = (
                next(iter(named)) if len(named) == 1 and not wanted else columns.find(named, columns.LABELS, wanted)
            )
            self.classes = named[column] if column else []
            for number, fields in enumerate(table.rows(MAX_FILE_BYTES, "bytes"), 1):
                if any(isinstance(cell, dict) and cell.get("bytes") for cell in fields.values()):
                    raise InputError(
                        f"{self.path}, row {number} holds its image, where the first rows have only a path. "
                        "Write the file again with all images in it, or none."
                    )
                if column and isinstance(label := fields[column], int):
                    name = self.classes[label] if 0 <= label < len(self.classes) else None
                    fields = {wanted or "label": name} | {key: fields[key] for key in fields if key != column}
                yield Row(f"{self.path}, row {number}", fields)

    def rows(self) -> Iterator[Row]:
        return {JSON: self._json_rows, PARQUET: self._parquet_rows}.get(self.kind, self._text_rows)()

    def images(self, *, labelled: bool) -> Iterator[Entry]:
        """What the rows give for an image, or only those do that have a label. The labels are not looked at."""
        if (layout := self.layout) is None or (labelled and not (layout.label or layout.one_hot)):
            return
        for where, fields in self.rows():
            if not (labelled and layout.label) or _text(fields.get(layout.label)):
                yield Entry(where, _text(fields.get(layout.image)), "", None)

    def _label(self, where: str, value: Any) -> str:
        if isinstance(value, list) and len(value) > 2 and all(item in (0, 1) for item in value):  # one-hot
            value = [place for place, item in enumerate(value) if item]
        if isinstance(value, str) and _is_boxes(words := re.split(r"[\s,;]+", value.strip())):
            self.has_boxes, self.is_plain = True, False
            if len(value := list(dict.fromkeys(words[::5]))) > 1:
                raise other_tasks.detection(f"{where} has boxes of {', '.join(value[:5])} in one image")
        if isinstance(value, list):
            if len(value) > 1 and not isinstance(value[0], dict | list):
                raise other_tasks.multi_label(f"{where} has the labels {', '.join(map(str, value[:5]))}")
            value = value[0] if value else None
        if isinstance(value, dict) and columns.find(value, columns.BOXES):
            raise other_tasks.detection(f"{where} has boxes")
        if isinstance(value, dict | list) or (isinstance(value, float) and "." in _text(value)):
            raise InputError(f"{where} has the label {value!r:.80}, which is not one class. Check data.label_field.")
        return _text(value)

    def _hot(self, row: Row, names: list[str]) -> str:
        cells = {name.strip(): _text(row.fields.get(name)) for name in names}
        if odd := next((name for name, cell in cells.items() if cell.lower() not in _FLAGS), None):
            raise InputError(
                f"{row.where} has '{cells[odd]}' under {odd}, where one-hot columns have 0 or 1. "
                "Fix it, or name the column of labels in data.label_field."
            )
        hot = [name for name, cell in cells.items() if _FLAGS[cell.lower()]]
        if len(hot) > 1:
            raise other_tasks.multi_label(f"{row.where} marks {', '.join(hot[:5])} for one image")
        if not hot and any(cells.values()):
            raise InputError(
                f"{row.where} marks none of its one-hot columns. If the image is of a further class, add a column "
                "for that. If it has no label, remove the row. If the table is multi-label, give each image one label."
            )
        return "".join(hot)

    def entries(self) -> Iterator[Entry]:
        layout, rows = self.layout, self.rows()
        assert layout
        first = next(rows)
        others = first.fields.keys() - {layout.image, layout.label, *layout.one_hot}
        split = columns.find(others, columns.SPLITS)
        self.has_boxes |= bool(columns.find(others, columns.BOXES))
        is_guessed = bool(others) and not columns.find([layout.label or ""], columns.LABELS, self._data.label_field)
        if layout.one_hot or is_guessed or not columns.find([layout.image], columns.IMAGES, self._data.image_field):
            self.is_plain = False
        for row in itertools.chain([first], rows):
            where, fields = row
            label = self._label(where, fields.get(layout.label)) if layout.label else self._hot(row, layout.one_hot)
            yield Entry(where, _text(fields.get(layout.image)), label, _text(fields.get(split)) if split else None)


def _folder_of(image: str) -> str:
    return f"/{image}".replace("\\", "/").rsplit("/", 2)[-2]


def _is_pair(pair: Any) -> bool:
    return isinstance(pair, list | tuple) and len(pair) == 2 and isinstance(pair[0], str) and is_image(pair[0])


def _is_boxes(words: list[str]) -> bool:
    """Each a class's name and four coordinates. Five plain numbers may as well be tags."""
    corners = (word for place, word in enumerate(words) if place % 5)
    return not len(words) % 5 and not words[0].isdigit() and all(word.replace(".", "").isdigit() for word in corners)
