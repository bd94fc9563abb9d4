"""A source's examples, checked and divided into splits. Of each row, only two hashes are held in memory."""

import array
import contextlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainlane import console
from trainlane.data import splits
from trainlane.data.io.streams import Row
from trainlane.data.sources import SYNTHETIC
from trainlane.data.splits import SampleIds
from trainlane.data.text import files, rows, shapes
from trainlane.data.text.example import Example
from trainlane.data.text.shapes import Shapes
from trainlane.errors import InputError
from trainlane.settings.sections.data import Data

_FORMATS = ("auto", *rows.FORMATS)
_MANY_FILES = 10  # of which one can be held out
_BYTES_PER_TOKEN = 4
_LISTED_FIELDS = 50
_ANSWERS_TO_A_PROMPT = 10  # beyond that, prompts are standing orders such as "Tell a joke", which both splits need
_OF_MESSAGES = {"chat", "prompt-response"}


def check_options(data: Data) -> None:
    if data.source == SYNTHETIC:
        raise InputError("data.source is 'synthetic', which makes only images. Name a file or folder of text.")
    if data.format not in _FORMATS:
        raise InputError(f"data.format is '{data.format}', a format of images. For text, use {', '.join(_FORMATS)}.")
    if data.text_field and (data.prompt_field or data.response_field):
        raise InputError("data.text_field excludes data.prompt_field and data.response_field. Remove one or the other.")
    if data.prompt_field and data.prompt_field == data.response_field:
        raise InputError("data.prompt_field and data.response_field are the same. For one field, set data.text_field.")


class _Reader:
    """The rows of one source."""

    def __init__(self, source: Path, data: Data, kinds: Shapes, *, scoring: bool) -> None:
        self._data, self._kinds, self._fields = data, kinds, dict[str, None]()
        self.layout = files.find(source, data.format, data.encoding, scoring=scoring)
        first = self.layout.train[0]
        self.format = self.layout.formats[first]
        if not scoring:  # else these settings may be meant for the training data
            self._check_options(first)
        texts = [path for path, kind in self.layout.formats.items() if kind == "text"]
        self._has_many_files = sum(not files.is_named_as_split(path) for path in texts) >= _MANY_FILES
        self.whole_files = list(filter(self._is_one_row, texts))
        self.shape = kinds.detect(self._first(self.layout.train), data)

    def _check_options(self, first: Path) -> None:
        data = self._data
        if self.format == "text" and (data.text_field or data.prompt_field or data.response_field):
            raise InputError(
                f"{first} is plain text, so data.text_field, data.prompt_field and "
                "data.response_field do not apply. Remove them, or set data.format."
            )
        if data.sample_by != "auto" and self.format != "text":
            raise InputError(f"data.sample_by applies to plain text, and {first} is not. Remove it.")

    @property
    def unused_fields(self) -> list[str]:
        return self.shape.unused(self._fields)

    def _is_one_row(self, path: Path) -> bool:
        """Among many text files, each that fits a sample is one row."""
        may_be = self._has_many_files and self._data.sample_by == "auto" and not files.is_named_as_split(path)
        return may_be and path.stat().st_size <= _BYTES_PER_TOKEN * self._data.max_seq_length

    def rows(self, paths: Sequence[Path]) -> Iterator[Row]:
        data = self._data
        for path in paths:
            kind = self.layout.formats.get(path) or files.format_of(path, data.format, data.encoding)
            unit = "document" if self._is_one_row(path) else data.sample_by
            yield from rows.read(path, kind, lambda cells: bool(self._kinds.match(cells, data)), data.encoding, unit)

    def _first(self, paths: Sequence[Path]) -> Row:
        for row in self.rows(paths):
            return row
        raise InputError(f"{paths[0]} has no rows. Fill or remove it.")

    def check(self, paths: Sequence[Path], *, hashed: bool) -> SampleIds:
        """Each row's `Example.ids`, or zeros."""
        self._first(paths)
        ids, count, progress = array.array("Q"), 0, console.Progress("checking", len(paths))
        for done, path in enumerate(paths):
            for row in self.rows([path]):
                example = self.shape.example(row)
                if hashed:
                    ids.extend(example.ids())
                if len(self._fields) < _LISTED_FIELDS:
                    self._fields.update(dict.fromkeys(row.fields))
                count += 1
                if count % 10_000 == 0:
                    progress.update(done, f"files, {count:,} rows")
        return np.frombuffer(ids, np.uint64).reshape(-1, 2) if hashed else np.zeros((count, 2), np.uint64)


def _for_scoring(source: Path, data: Data, kinds: Shapes, warnings: list[str]) -> _Reader:
    """The format and the fields that are named may be those of the training data alone."""
    unnamed = dict.fromkeys(("text_field", "prompt_field", "response_field"), "")
    try:
        return _Reader(source, data, kinds, scoring=True)
    except InputError as error:
        for update in ({"format": "auto"}, {"format": "auto", **unnamed}):
            with contextlib.suppress(InputError):
                reader = _Reader(source, data.model_copy(update=update), kinds, scoring=True)
                if "text_field" in update:
                    warnings.append(f"scoring {', '.join(reader.shape.fields)} instead, as {error.args[0]}")
                return reader
        raise


class _Split(NamedTuple):
    reader: _Reader
    paths: list[Path]
    chosen: NDArray[np.bool_]  # for each of their rows


class Corpus:
    """Making one reads every row, so that a bad one is found before the slow work begins."""

    def __init__(
        self,
        source: Path,
        data: Data,
        eval_source: Path | None = None,
        *,
        evaluation_only: bool = False,
        kinds: Shapes = shapes,
    ) -> None:
        self._data, self._kinds, self._splits = data, kinds, dict[str, _Split]()
        self.notes, self.warnings = list[str](), list[str]()
        reader = (
            _for_scoring(source, data, kinds, self.warnings)
            if evaluation_only
            else _Reader(source, data, kinds, scoring=False)
        )
        self._readers = [reader]
        self.layout, self.format, self.shape = reader.layout, reader.format, reader.shape
        self.available, self.sizes = dict[str, int](), dict[str, int]()
        layout, test = self.layout, self.layout.test
        if data.chat_template and self.shape.name in ("text", "tokens") and not evaluation_only:
            raise InputError(f"data.chat_template does not apply, as {source} holds {self.shape.name}. Remove it.")
        if layout.eval and data.eval_fraction != Data().eval_fraction:
            raise InputError(
                f"data.eval_fraction does not apply, as {layout.eval[0]} is the evaluation split. "
                "Remove it, or point data.source at the training file alone."
            )
        if evaluation_only:
            self._take("eval", reader, layout.train)
        elif eval_source:
            fixed = self._fixed(eval_source)
            self._take("train", reader, layout.train)
            self._take("eval", fixed, fixed.layout.train)
            if layout.eval_is_test:
                test = layout.eval
            elif layout.eval:
                self.notes.append("data.eval_source replaces the source's own evaluation split")
        elif layout.eval:
            self._take("train", reader, layout.train)
            self._take("eval", reader, layout.eval)
        else:
            self._hold_out(reader, source)
        try:
            if test:
                self._take("test", reader, test)
        except InputError as error:
            self.leave_out_test(error)

    @property
    def unused_fields(self) -> list[str]:
        return list(dict.fromkeys(name for reader in self._readers for name in reader.unused_fields))

    @property
    def whole_files(self) -> list[Path]:
        return [path for reader in self._readers for path in reader.whole_files]

    def leave_out_test(self, error: InputError) -> None:
        """Training needs no test split, so one that cannot be read is only warned of."""
        self.sizes.pop("test", None)
        self.warnings.append(f"the test split is left out: {error.args[0]}")

    def _fixed(self, source: Path) -> _Reader:
        reader = _for_scoring(source, self._data, self._kinds, self.warnings)
        if len(kinds := {reader.shape.name, self.shape.name}) > 1 and kinds != _OF_MESSAGES:
            raise InputError(
                f"data.eval_source holds {reader.shape.name} ({', '.join(reader.shape.fields)}), but data.source holds "
                f"{self.shape.name} ({', '.join(self.shape.fields)}). Give {source} rows of the same kind."
            )
        if unused := [*reader.layout.unused, *(path.name for path in reader.layout.test)]:
            self.notes.append(f"not used of data.eval_source: {', '.join(unused[:5])}")
        self._readers.append(reader)
        return reader

    def _limit(self, split: str) -> int | None:
        return self._data.max_samples if split == "train" else self._data.max_eval_samples

    def _add(self, name: str, split: _Split, ids: SampleIds) -> None:
        self.available[name] = int(split.chosen.sum())
        if limit := self._limit(name):
            places = np.flatnonzero(split.chosen)
            split.chosen[:] = False
            split.chosen[places[splits.subset(ids[places], np.zeros_like(places), limit, self._data.seed)]] = True
        self._splits[name], self.sizes[name] = split, int(split.chosen.sum())

    def _take(self, name: str, reader: _Reader, paths: list[Path]) -> None:
        ids = reader.check(paths, hashed=bool(self._limit(name)))[:, 0]
        self._add(name, _Split(reader, paths, np.ones(len(ids), bool)), ids)

    def _hold_out(self, reader: _Reader, source: Path) -> None:
        data, paths = self._data, reader.layout.train
        ids, prompts = reader.check(paths, hashed=True).T
        different, asked = (np.count_nonzero(np.unique(column)) for column in (ids, prompts))
        by_prompt = asked > 1 and different <= _ANSWERS_TO_A_PROMPT * asked
        held = splits.held_out(prompts if by_prompt else ids, np.zeros(len(ids), int), data.eval_fraction, data.seed)
        if different and not held.any():  # rows that are all empty have their own message
            raise InputError(f"{source} has a single row, so none can be held out. Add rows, or a test file.")
        self.notes.append(f"the source has no evaluation split, so {console.count(int(held.sum()), 'row')} held out")
        self._add("train", _Split(reader, paths, ~held), ids)
        self._add("eval", _Split(reader, paths, held), ids)

    def examples(self, split: str) -> Iterator[Example]:
        reader, paths, chosen = self._splits[split]
        return map(reader.shape.example, itertools.compress(reader.rows(paths), chosen))
