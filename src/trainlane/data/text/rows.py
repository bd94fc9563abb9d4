"""The formats of text data, each read as a stream of rows."""

import io
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from trainlane.data.io import columnar, csv_rows, json_rows
from trainlane.data.io.streams import MAX_ROW, Row, lines, too_long

_PASSAGE = 1 << 16  # characters


class Reading(NamedTuple):
    """How the user's files are to be read."""

    is_header: csv_rows.IsHeader
    encoding: str = ""
    sample_by: str = "auto"


def _whole(path: Path, encoding: str) -> Iterator[Row]:
    text = io.StringIO()
    for line in lines(path, encoding, _PASSAGE, split_long=True):
        if text.tell() + text.write(line) > MAX_ROW:
            raise too_long(f"{path}, with data.sample_by=document,")
    if content := text.getvalue().strip("\n").rstrip():
        yield Row(str(path), {"text": content})


def _text_rows(path: Path, reading: Reading) -> Iterator[Row]:
    if reading.sample_by == "document":
        return _whole(path, reading.encoding)
    start = itertools.islice(lines(path, reading.encoding, _PASSAGE, split_long=True), 1000)
    if reading.sample_by == "auto" and re.search("x +x", "".join("x" if line.strip() else " " for line in start)):
        return _passages(path, reading.encoding, by_paragraph=True)
    return _passages(path, reading.encoding, by_paragraph=reading.sample_by == "paragraph")


def _passages(path: Path, encoding: str, *, by_paragraph: bool) -> Iterator[Row]:
    text, number, first = "", 1, 1
    for line in itertools.chain(lines(path, encoding, _PASSAGE, split_long=True), ["\n"]):
        first = first if text else number
        number += line.endswith("\n")
        text += line
        rest = ""
        if len(text) >= _PASSAGE:  # end between lines or words, where that is possible
            cut = len(text) if text.endswith("\n") else text.rfind(" ")
            text, rest = (text[:cut], text[cut:]) if cut > len(text) // 2 else (text, "")
        elif line.strip() and (by_paragraph or not line.endswith("\n")):
            continue
        if text.strip():
            yield Row(f"{path}, line {first}", {"text": text.rstrip()})
        text, first = rest, number
    if text.strip():
        yield Row(f"{path}, line {first}", {"text": text.rstrip()})


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object all the keys that any in its column has, such as the arguments of every tool."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return (
        list(map(_without_nulls, value)) if isinstance(value, list) and value and isinstance(value[0], dict) else value
    )


def _table_rows(path: Path, format_name: str) -> Iterator[Row]:
    with columnar.opened(path, format_name) as table:
        for number, fields in enumerate(table.rows(MAX_ROW, "characters"), 1):
            yield Row(f"{path}, row {number}", {name: _without_nulls(value) for name, value in fields.items()})


@dataclass(frozen=True)
class Format:
    extensions: tuple[str, ...]
    read: Callable[[Path, Reading], Iterator[Row]]


FORMATS = {
    "jsonl": Format((".jsonl", ".ndjson"), lambda path, reading: json_rows.read(path, reading.encoding)),
    "json": Format((".json",), lambda path, reading: json_rows.read(path, reading.encoding)),
    "csv": Format((".csv", ".tsv"), lambda path, reading: csv_rows.read(path, reading.is_header, reading.encoding)),
    "parquet": Format((".parquet", ".pq"), lambda path, _: _table_rows(path, "parquet")),
    "arrow": Format((".arrow", ".feather"), lambda path, _: _table_rows(path, "arrow")),
    "text": Format((".txt", ".text", ".md"), _text_rows),
}


def read(
    path: Path, format_name: str, is_header: csv_rows.IsHeader, encoding: str, sample_by: str = "auto"
) -> Iterator[Row]:
    return FORMATS[format_name].read(path, Reading(is_header, encoding, sample_by))
