"""The formats of text data, each read as a stream of rows."""

import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from trainlane.data.io import columnar, csv_rows, json_rows
from trainlane.data.io.streams import MAX_ROW, Row, lines

_PASSAGE = 1 << 16  # characters


def _passages(path: Path, encoding: str) -> Iterator[Row]:
    """Paragraphs are the rows. Where the file's start has no blank line between texts, lines are."""
    start = itertools.islice(lines(path, encoding, _PASSAGE, split_long=True), 1000)
    by_paragraph = re.search("x +x", "".join("x" if line.strip() else " " for line in start))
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


def _table_rows(path: Path, format_name: str) -> Iterator[Row]:
    with columnar.opened(path, format_name) as table:
        for number, fields in enumerate(table.rows(MAX_ROW, "characters"), 1):
            yield Row(f"{path}, row {number}", fields)


@dataclass(frozen=True)
class Format:
    extensions: tuple[str, ...]
    read: Callable[[Path, csv_rows.IsHeader, str], Iterator[Row]]  # the last argument is data.encoding


FORMATS = {
    "jsonl": Format((".jsonl", ".ndjson"), lambda path, _, encoding: json_rows.read(path, encoding)),
    "json": Format((".json",), lambda path, _, encoding: json_rows.read(path, encoding)),
    "csv": Format((".csv", ".tsv"), csv_rows.read),
    "parquet": Format((".parquet", ".pq"), lambda path, *_: _table_rows(path, "parquet")),
    "arrow": Format((".arrow", ".feather"), lambda path, *_: _table_rows(path, "arrow")),
    "text": Format((".txt", ".text", ".md"), lambda path, _, encoding: _passages(path, encoding)),
}


def read(path: Path, format_name: str, is_header: csv_rows.IsHeader, encoding: str) -> Iterator[Row]:
    return FORMATS[format_name].read(path, is_header, encoding)
