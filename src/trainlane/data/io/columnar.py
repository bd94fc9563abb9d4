"""Streams the rows of Parquet and Arrow files in bounded memory.

A few bytes of either can stand for gigabytes, through compression, dictionaries or run lengths, and their metadata
does not tell. So a worker with limited memory first decodes the file and measures its rows.
"""

import contextlib
import functools
import importlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from trainlane import console
from trainlane.data.io.streams import first_bytes, import_arrow, open_bytes
from trainlane.data.worker import Worker
from trainlane.errors import InputError

# Each limit is this much, and so many times the file's size.
MAX_CONTENT, CONTENT_RATIO = 1 << 30, 200  # as for an archive
MAX_MEMORY, MEMORY_RATIO = 1 << 30, 8

# Rows to a batch, and the memory for them. They are tried in turn, and less memory makes a failure quicker.
_TRIALS = ((256, MAX_MEMORY // 4), (16, MAX_MEMORY // 4), (1, MAX_MEMORY))
_BATCH_SIZE = 1 << 24  # characters or bytes
_ROW_OVERHEAD = 64  # so that countless empty rows count too
_SURVEYS: dict[tuple[object, ...], int] = {}  # a file is read several times

Columns = tuple[str, ...] | None


def _check_content(path: Path, size: int, stored: int) -> None:
    if size > MAX_CONTENT + CONTENT_RATIO * stored:
        raise InputError(
            f"{path} has {console.size(stored)}, and unpacks to more than its limit of {MAX_CONTENT >> 30} GiB plus "
            f"{CONTENT_RATIO} times that. Remove repeated rows, or write it without compression and dictionaries."
        )


@contextlib.contextmanager
def _seekable(path: Path) -> Iterator[IO[bytes]]:
    """These formats need to seek, which a compressed stream cannot."""
    start, stored = first_bytes(path), path.stat().st_size
    # Unbuffered, since a worker moves the same file position.
    with path.open("rb", buffering=0) as file:
        if file.read(len(start)) == start:
            yield file
            return
    with tempfile.TemporaryFile(buffering=0) as copy:
        with open_bytes(path) as stream:
            while block := stream.read(1 << 20):
                copy.write(block)
                _check_content(path, copy.tell(), stored)
        yield copy


class Table:
    def __init__(self, path: Path, format_name: str, file: IO[bytes]) -> None:
        self._path, self._format, self._file, self._stat = path, format_name, file, path.stat()

    def parquet(self) -> Any:
        import pyarrow.parquet

        return pyarrow.parquet.ParquetFile(self._file, buffer_size=1 << 20, pre_buffer=False)

    def _batches(self, count: int, columns: Columns) -> Iterator[Any]:
        import pyarrow

        if self._format == "parquet":
            yield from self.parquet().iter_batches(count, columns=columns, use_threads=False)
            return
        self._file.seek(0)
        is_file = self._file.read(6) == b"ARROW1"
        self._file.seek(0)
        options = pyarrow.ipc.IpcReadOptions(use_threads=False)
        reader = (pyarrow.ipc.open_file if is_file else pyarrow.ipc.open_stream)(self._file, options=options)
        for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader:
            yield from (batch.slice(first, count) for first in range(0, len(batch), count))

    def _measure(self, count: int, columns: Columns, max_row: int, unit: str) -> int:
        """Check the file in batches of `count` rows, and tell how many rows may be held at once."""
        from trainlane.data.io.row_sizes import sizes  # it imports pyarrow

        if self._format == "parquet":
            _check_content(self._path, _ROW_OVERHEAD * self.parquet().metadata.num_rows, self._stat.st_size)
        done = content = largest_row = largest_batch = 0
        for batch in self._batches(count, columns):
            rows = sum(map(sizes, batch.columns), np.zeros(len(batch), np.int64))
            if (rows > max_row).any():
                place = int(np.argmax(rows > max_row))
                raise InputError(
                    f"{self._path}, row {done + place + 1} has {rows[place]:,} {unit}, and the limit is {max_row:,}. "
                    "Split or remove that row."
                )
            done, content = done + len(batch), content + int(rows.sum())
            _check_content(self._path, content + _ROW_OVERHEAD * done, self._stat.st_size)
            largest_row, largest_batch = max(largest_row, rows.max(initial=0)), max(largest_batch, rows.sum())
        return count if largest_batch <= _BATCH_SIZE else max(_BATCH_SIZE // int(largest_row), 1)

    def _survey(self, columns: Columns, max_row: int, unit: str) -> int:
        for module in ("pyarrow.compute", "pyarrow.parquet"):  # once, and not in each worker
            importlib.import_module(module)
        measure = functools.partial(self._measure, columns=columns, max_row=max_row, unit=unit)
        for count, base in _TRIALS:
            memory = base + MEMORY_RATIO * self._stat.st_size
            with contextlib.suppress(MemoryError), Worker(measure, memory) as worker:
                return next(worker.map([count]))
        part = "page" if self._format == "parquet" else "record batch"
        raise InputError(
            f"{self._path} has a row or a {part} that takes more memory to decode than is free, or than the limit of "
            f"{MAX_MEMORY >> 30} GiB plus {MEMORY_RATIO} times the file's size. Keep each row within {max_row:,} "
            f"{unit}, and write fewer rows to a {part}."
        )

    def rows(self, max_row: int, unit: str, columns: Columns = None) -> Iterator[dict[str, Any]]:
        """Refuses the file, before its first row, if any row is larger than `max_row`."""
        key = (self._path, self._stat.st_size, self._stat.st_ctime_ns, self._format, columns, max_row)
        if key not in _SURVEYS:
            _SURVEYS[key] = self._survey(columns, max_row, unit)
        for batch in self._batches(_SURVEYS[key], columns):
            yield from batch.to_pylist()


@contextlib.contextmanager
def opened(path: Path, format_name: str) -> Iterator[Table]:
    pyarrow = import_arrow()
    with _seekable(path) as file:
        try:
            yield Table(path, format_name, file)
        except (pyarrow.ArrowException, OSError, UnicodeError) as error:
            raise InputError(
                f"{path} cannot be read as {format_name.title()} ({error}). Copy or download it again."
            ) from None
