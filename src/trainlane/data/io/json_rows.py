"""Streams the objects of JSON Lines or of a JSON array. One reader takes both, as names often mislead."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from trainlane.data.io.streams import MAX_ROW, Row, lines, too_long
from trainlane.errors import InputError

_STEP = 1 << 16
_SPACE = re.compile(r"\s*")


class _Decimal(float):
    """A number that remembers its spelling: an answer of 1.50 must not be taught as 1.5."""

    _text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number._text = text
        return number

    def __str__(self) -> str:
        return self._text


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"the field '{name}' is given twice")
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_unique, parse_float=_Decimal)


class _Cursor:
    """A place in a file, of which only the current value is in memory."""

    def __init__(self, path: Path, encoding: str) -> None:
        self._path, self._parts = path, lines(path, encoding, _STEP, split_long=True)
        self._text, self._at, self._line = "", 0, 1

    @property
    def where(self) -> str:
        return f"{self._path}, line {self._line}"

    def _read_more(self) -> bool:
        parts, size = [self._text[self._at :]], 0
        for part in self._parts:
            parts.append(part)
            size += len(part)
            if size >= max(_STEP, len(parts[0])):  # doubling keeps a long value's repeated parsing linear
                break
        if size:
            self._text, self._at = "".join(parts), 0
        return size > 0

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def peek(self) -> str:
        """The next character that is not space, or nothing at the end."""
        while True:
            if space := _SPACE.match(self._text, self._at):
                self._move(space.end())
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        if found := self.peek() == character:
            self._at += 1
        return found

    def broken(self, problem: str) -> InputError:
        return InputError(f"{self.where} is not valid JSON: {problem}. Fix or remove that row.")

    def row(self) -> Row:
        if self.peek() != "{":
            found = self._text[self._at : self._at + 30].partition("\n")[0]
            raise InputError(f'{self.where} has {found!r} where a row should be: an object such as {{"text": "..."}}.')
        while True:
            try:
                fields, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                if error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated"):
                    if len(self._text) - self._at > MAX_ROW:
                        raise too_long(self.where) from None
                    if self._read_more():
                        continue
                below = self._text.count("\n", self._at, error.pos)
                place = f" (noticed in line {self._line + below})" if below else ""
                raise self.broken(error.msg.removesuffix(" at").removesuffix(" starting") + place) from None
            except RecursionError:
                raise self.broken("its lists and objects nest too deeply") from None
            except ValueError as error:
                raise self.broken(str(error)) from None
            if end - self._at > MAX_ROW:
                raise too_long(self.where)
            row = Row(self.where, fields)
            self._move(end)
            return row


def read(path: Path, encoding: str) -> Iterator[Row]:
    cursor = _Cursor(path, encoding)
    while cursor.peek():
        if not cursor.take("["):
            yield cursor.row()
            cursor.take(",")
            continue
        while not cursor.take("]"):
            if not cursor.peek():
                raise InputError(f"{cursor.where}: the file ends inside its array. Copy or download it again.")
            yield cursor.row()
            if not cursor.take(",") and cursor.peek() not in ("]", ""):
                raise cursor.broken("a comma is missing before this row")
