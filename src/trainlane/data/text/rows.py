"""One stream of rows from a file of any format."""

import contextlib
import itertools
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from trainlane.data.text import csv_rows, json_rows
from trainlane.data.text.streams import Row, first_bytes, lines, open_bytes
from trainlane.errors import InputError

_BATCH = 256
_PASSAGE = 1 << 16  # characters


def _passages(path: Path) -> Iterator[Row]:
    """Paragraphs are the rows. Where the file's start has no blank line between texts, lines are."""
    start = itertools.islice(lines(path, _PASSAGE, split_long=True), 1000)
    by_paragraph = re.search("x +x", "".join("x" if line.strip() else " " for line in start))
    text, number, first = "", 1, 1
    for line in itertools.chain(lines(path, _PASSAGE, split_long=True), ["\n"]):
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


def _columnar(path: Path, format_name: str) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    start = first_bytes(path)
    with contextlib.ExitStack() as stack:
        file: IO[bytes] = stack.enter_context(path.open("rb"))
        if file.read(len(start)) != start:  # compressed, and these formats need to seek
            file = stack.enter_context(tempfile.TemporaryFile())
            with open_bytes(path) as stream:
                shutil.copyfileobj(stream, file)
        file.seek(0)
        try:
            if format_name == "parquet":
                table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
                batches = table.iter_batches(_BATCH, use_threads=False)
            elif start.startswith(b"ARROW1"):
                reader = pyarrow.ipc.open_file(file)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = pyarrow.ipc.open_stream(file)
            parts = (batch.slice(first, _BATCH) for batch in batches for first in range(0, len(batch), _BATCH))
            for number, fields in enumerate((row for part in parts for row in part.to_pylist()), 1):
                yield Row(f"{path}, row {number}", fields)
        except (pyarrow.ArrowException, OSError, UnicodeError) as error:
            raise InputError(
                f"{path} cannot be read as {format_name.title()} ({error}). Copy or download it again."
            ) from None


def read(path: Path, format_name: str, is_header: csv_rows.IsHeader) -> Iterator[Row]:
    if format_name in ("json", "jsonl"):
        return json_rows.read(path)
    if format_name == "csv":
        return csv_rows.read(path, is_header)
    return _passages(path) if format_name == "text" else _columnar(path, format_name)
