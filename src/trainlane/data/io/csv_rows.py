"""Streams the rows of a table as spreadsheets save it. Every cell stays text."""

import csv
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from trainlane.data.io.streams import MAX_ROW, Row, lines, too_long
from trainlane.errors import InputError

IsHeader = Callable[[Sequence[str]], bool]

_DELIMITERS = ",;\t|"
_TITLE_LINES = 20
_TRIED_CELLS = 8


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _is_a_row(line: str, earlier: list[str], delimiter: str, is_header: IsHeader) -> bool:
    """Whether a line holds a field's name only as a value, under a header of other names."""
    cells, spaced = _cells(line, delimiter), delimiter + " "
    if not any(is_header(cells[:place] + cells[place + 1 :]) for place in range(min(len(cells), _TRIED_CELLS))):
        return False  # it is nothing but such names
    headers = (_cells(other, delimiter) for other in earlier if (spaced in other) <= (spaced in line))  # not prose
    # pandas leaves its index without a name, and a spreadsheet pads a title with empty cells.
    return any(len(names) == len(cells) and all(map(str.strip, names[1:])) for names in headers)


def _find_header(path: Path, is_header: IsHeader, encoding: str) -> tuple[int, str, bool]:
    """How many lines precede the header, its delimiter, and whether spaces follow the delimiter.

    The header is known by its field names. Counting delimiters would be misled by the commas of prose.
    """
    start = [line[:65536] for line in itertools.islice(lines(path, encoding), _TITLE_LINES)]
    delimiters = "\t" + _DELIMITERS if ".tsv" in path.name.lower() else _DELIMITERS
    found = []
    for number, line in enumerate(start):
        for delimiter in delimiters:
            cells = _cells(line, delimiter)
            if is_header(cells) and not _is_a_row(line, start[:number], delimiter, is_header):
                found.append((len(cells) == 1, number, delimiter))
    if found:  # a title may be a field's name by chance, so a header of several cells comes first
        _, number, delimiter = min(found, key=lambda candidate: candidate[:2])
    else:  # the likeliest header, for the message that lists its fields
        number = next((number for number, line in enumerate(start) if line.strip()), 0)
        delimiter = max(delimiters, key="".join(start[number : number + 1]).count)
    return number, delimiter, bool(start) and 0 < start[number].count(delimiter) == start[number].count(delimiter + " ")


def read(path: Path, is_header: IsHeader, encoding: str) -> Iterator[Row]:
    csv.field_size_limit(MAX_ROW)
    skipped, delimiter, spaced = _find_header(path, is_header, encoding)
    where, size = "", 0

    def body() -> Iterator[str]:
        nonlocal size
        for line in itertools.islice(lines(path, encoding), skipped, None):
            size += len(line)
            if size > MAX_ROW:  # quoted cells let a row run over any number of lines
                raise too_long(where)
            yield line

    reader = csv.reader(body(), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    header: list[str] = []
    needed = 0
    while True:
        where, size = f"{path}, line {skipped + reader.line_num + 1}", 0
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise InputError(
                f"{where} is not valid CSV ({error}). Close each quoted cell, and double the quotes inside it."
            ) from None
        if cells is None:
            return
        if cells == header or not "".join(cells).strip(" \t\n\x1a"):  # joined files repeat their header
            continue
        if not header:
            header = cells
            names = [name for name in header if name.strip()]
            needed = header.index(names[-1]) + 1
            if len(set(names)) < len(names):
                raise InputError(f"{where} names the column '{Counter(names).most_common(1)[0][0]}' twice. Rename one.")
        elif len(cells) < needed or "".join(cells[needed:]).strip():
            raise InputError(
                f"{where} has {len(cells)} cells, but the header has {needed} ({', '.join(header[:needed])}). "
                f"Give each row all its cells, and put quotes around those that hold {delimiter!r} or a line break."
            )
        else:
            yield Row(where, {name: cell for name, cell in zip(header, cells, strict=False) if name.strip()})
