"""A source's examples, checked and divided into the two splits, without holding any in memory."""

import random
from collections.abc import Iterator, Sequence
from pathlib import Path

from trainlane import console
from trainlane.data.io.streams import Row
from trainlane.data.sources import SYNTHETIC
from trainlane.data.text import files, rows, shapes
from trainlane.data.text.example import Example
from trainlane.errors import InputError
from trainlane.settings.sections.data import Data

SPLIT_NAMES = {"train": "training", "eval": "evaluation"}

_FORMATS = ("auto", *rows.FORMATS)
_MANY_FILES = 10  # of which one can be held out
_BYTES_PER_TOKEN = 4
_LISTED_FIELDS = 50


def check_options(data: Data) -> None:
    if data.source == SYNTHETIC:
        raise InputError("data.source is 'synthetic', which makes only images. Name a file or folder of text.")
    if data.format not in _FORMATS:
        raise InputError(f"data.format is '{data.format}', a format of images. For text, use {', '.join(_FORMATS)}.")
    if data.text_field and (data.prompt_field or data.response_field):
        raise InputError("data.text_field excludes data.prompt_field and data.response_field. Remove one or the other.")
    if data.prompt_field and data.prompt_field == data.response_field:
        raise InputError("data.prompt_field and data.response_field are the same. For one field, set data.text_field.")


def _draw(sizes: Sequence[int], seed: int) -> Iterator[int]:
    """Deal rows into groups of exactly these sizes, as if from an urn. Python keeps `random()` stable."""
    left, chance = list(sizes), random.Random(seed)
    for total in range(sum(sizes), 0, -1):
        place, group = int(chance.random() * total), 0
        while place >= left[group]:
            place -= left[group]
            group += 1
        left[group] -= 1
        yield group


class Corpus:
    """Making one reads every row, so that a bad one is found before the slow work begins."""

    def __init__(self, source: Path, data: Data) -> None:
        self._data = data
        self.layout = files.find(source, data.format, data.encoding)
        self.format = self.layout.formats[self.layout.train[0]]
        if self.format == "text" and (data.text_field or data.prompt_field or data.response_field):
            raise InputError(
                f"{self.layout.train[0]} is plain text, so data.text_field, data.prompt_field and "
                "data.response_field do not apply. Remove them, or set data.format."
            )
        if data.sample_by != "auto" and self.format != "text":
            raise InputError(f"data.sample_by applies to plain text, and {self.layout.train[0]} is not. Remove it.")
        self.whole_files = self._whole_files() if data.sample_by == "auto" else set()
        self.shape = shapes.detect(self._first(self.layout.train), data)
        self._fields: dict[str, None] = {}
        if data.chat_template and self.shape.name in ("text", "tokens"):
            raise InputError(f"data.chat_template does not apply, as {source} holds {self.shape.name}. Remove it.")
        if self.layout.eval and data.eval_fraction != Data().eval_fraction:
            raise InputError(
                f"data.eval_fraction does not apply, as {self.layout.eval[0]} is the evaluation split. "
                "Remove it, or point data.source at the training file alone."
            )
        total = self._count(self.layout.train)
        if self.layout.eval:
            training, held = total, self._count(self.layout.eval)
        elif total == 1:
            raise InputError(f"{source} has a single row, so none can be held out. Add rows, or a test file.")
        else:
            held = min(max(round(total * data.eval_fraction), 1), total - 1)
            training = total - held
        self.available = {"train": training, "eval": held}
        self.sizes = {
            "train": min(training, data.max_samples or training),
            "eval": min(held, data.max_eval_samples or held),
        }

    @property
    def unused_fields(self) -> list[str]:
        return self.shape.unused(self._fields)

    def _whole_files(self) -> set[Path]:
        """Among many text files, each that fits a sample is one row."""
        texts = [path for path, kind in self.layout.formats.items() if kind == "text"]
        texts = [path for path in texts if not files.is_named_as_split(path)]
        longest = _BYTES_PER_TOKEN * self._data.max_seq_length
        return {path for path in texts if path.stat().st_size <= longest} if len(texts) >= _MANY_FILES else set()

    def _rows(self, paths: Sequence[Path]) -> Iterator[Row]:
        data, formats = self._data, self.layout.formats
        for path in paths:
            unit = "document" if path in self.whole_files else data.sample_by
            yield from rows.read(
                path, formats[path], lambda cells: bool(shapes.match(cells, data)), data.encoding, unit
            )

    def _first(self, paths: Sequence[Path]) -> Row:
        for row in self._rows(paths):
            return row
        raise InputError(f"{paths[0]} has no rows. Fill or remove it.")

    def _count(self, paths: Sequence[Path]) -> int:
        self._first(paths)
        count, progress = 0, console.Progress("checking", len(paths))
        for done, path in enumerate(paths):
            for row in self._rows([path]):
                self.shape.example(row)
                if len(self._fields) < _LISTED_FIELDS:
                    self._fields.update(dict.fromkeys(row.fields))
                count += 1
                if count % 10_000 == 0:
                    progress.update(done, f"files, {count:,} rows")
        return count

    def examples(self, split: str) -> Iterator[Example]:
        paths = self.layout.eval if split == "eval" and self.layout.eval else self.layout.train
        chosen, seed = self._rows(paths), self._data.seed
        if not self.layout.eval:
            groups = _draw([self.available["train"], self.available["eval"]], 2 * seed)
            chosen = (row for row, group in zip(chosen, groups, strict=True) if group == (split == "eval"))
        spare = _draw([self.sizes[split], self.available[split] - self.sizes[split]], 2 * seed + 1)
        return (self.shape.example(row) for row, unused in zip(chosen, spare, strict=True) if not unused)
