"""Reads HOST-hwstat.csv. Its columns are `elapsed_seconds`, then `SUBJECT_QUANTITY`; a blank was not measured."""

import contextlib
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

ELAPSED = "elapsed_seconds"
_POINTS = 240
_BLOCK_BYTES = 2 << 20
_FEW_BYTES = 1 << 15  # these are parsed sooner than pyarrow is imported

Samples = NDArray[np.float64]  # a row for each line, with NaN for a blank


@dataclass(frozen=True)
class Column:
    """Each row stands for the time since the one before. So for a rate, `total` is the counter's whole rise."""

    total: float
    seconds: float
    peak: float
    curve: list[tuple[float, float]]

    @property
    def mean(self) -> float:
        return self.total / self.seconds


class _Bins:
    """Sums over runs of rows. The runs double as needed, so weeks of samples take no more memory than minutes."""

    def __init__(self, names: list[str]) -> None:
        self._names, self._clock = names, names.index(ELAPSED)
        self._totals, self._seconds = np.zeros((2, _POINTS, len(names)))
        self._ends, self._peaks = np.zeros(_POINTS), np.zeros(len(names))
        self._rows, self._rows_per_bin = 0, 1

    def _merge_pairs(self) -> None:
        for values, merge in ((self._totals, np.add), (self._seconds, np.add), (self._ends, np.maximum)):
            values[: _POINTS // 2] = merge(values[::2], values[1::2])
            values[_POINTS // 2 :] = 0
        self._rows_per_bin *= 2

    def add(self, samples: Samples) -> None:
        clock = np.fmax.accumulate(np.append(self._ends.max(), samples[:, self._clock]))
        is_later = np.diff(clock) > 0
        if not is_later.any():
            return
        samples = samples if is_later.all() else samples[is_later]
        times, seconds = clock[1:][is_later], np.diff(clock)[is_later, None]
        while self._rows + len(samples) > _POINTS * self._rows_per_bin:
            self._merge_pairs()
        places = (self._rows + np.arange(len(samples))) // self._rows_per_bin
        bins, starts = np.unique(places, return_index=True)
        is_measured = ~np.isnan(samples)
        self._totals[bins] += np.add.reduceat(np.where(is_measured, samples, 0) * seconds, starts)
        self._seconds[bins] += np.add.reduceat(is_measured * seconds, starts)
        self._ends[bins] = np.maximum.reduceat(times, starts)
        self._peaks = np.fmax(self._peaks, np.fmax.reduce(samples))
        self._rows += len(samples)

    def columns(self) -> dict[str, Column]:
        columns = {}
        for name, totals, seconds, peak in zip(self._names, self._totals.T, self._seconds.T, self._peaks, strict=True):
            if name != ELAPSED and (used := seconds > 0).any():
                curve = zip(self._ends[used].tolist(), (totals[used] / seconds[used]).tolist(), strict=True)
                columns[name] = Column(float(totals.sum()), float(seconds.sum()), float(peak), list(curve))
        return columns


def _parse_lines(block: bytes, width: int) -> Samples:
    """Leaves out the lines that are damaged."""
    rows = []
    for line in block.splitlines():
        cells = line.split(b",")
        with contextlib.suppress(ValueError):
            row = [float(cell) if cell else math.nan for cell in cells]
            if len(row) <= width and sum(map(math.isfinite, row)) == len(cells) - cells.count(b""):
                rows.append(row + [math.nan] * (width - len(row)))
    return np.array(rows).reshape(-1, width)


def _parse(block: bytes, width: int) -> Samples:
    if len(block) <= _FEW_BYTES or not (middle := block.rfind(b"\n", 0, len(block) // 2) + 1):
        return _parse_lines(block, width)
    import pyarrow.csv

    names = list(map(str, range(width)))
    with contextlib.suppress(pyarrow.ArrowInvalid):
        table = pyarrow.csv.read_csv(
            pyarrow.BufferReader(block),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(block)),
            pyarrow.csv.ParseOptions(quote_char=False),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pyarrow.float64()), null_values=[""]),
        )
        samples = np.stack([column.to_numpy() for column in table.columns]).T
        if np.count_nonzero(~np.isfinite(samples)) == sum(column.null_count for column in table.columns):
            return samples
    # Halving keeps the slow parser to the lines around a damaged one.
    return np.vstack([_parse(block[:middle], width), _parse(block[middle:], width)])


def read(path: Path) -> dict[str, Column]:
    with contextlib.suppress(OSError), path.open("rb") as file:
        names = file.readline(_BLOCK_BYTES).decode(errors="replace").rstrip("\r\n").split(",")
        if ELAPSED in names:
            bins = _Bins(names)
            while block := file.read(_BLOCK_BYTES) + file.readline(_BLOCK_BYTES):
                bins.add(_parse(block[: block.rfind(b"\n") + 1], len(names)))  # a killed node leaves half a line
            return bins.columns()
    return {}


def subjects(columns: dict[str, Column], quantity: str) -> dict[str, Column]:
    """The columns of one quantity, by the GPU, interface or port that they are about."""
    return {name.removesuffix(f"_{quantity}"): c for name, c in columns.items() if name.endswith(f"_{quantity}")}
