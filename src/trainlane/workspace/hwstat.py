"""Reads HOST-hwstat.csv. Its columns are `elapsed_seconds`, then `SUBJECT_QUANTITY`; a blank was not measured."""

import contextlib
import csv
import math
from dataclasses import dataclass, field
from pathlib import Path

ELAPSED = "elapsed_seconds"
_POINTS = 240


@dataclass
class Column:
    """Each row stands for the time since the one before. So for a rate, `total` is the counter's whole rise."""

    total: float = 0
    seconds: float = 0
    peak: float = 0
    curve: list[tuple[float, float]] = field(default_factory=list)
    _mark: tuple[float, float] = (0, 0)
    _spacing: float = 0

    @property
    def mean(self) -> float:
        return self.total / self.seconds

    def add(self, when: float, seconds: float, value: float) -> None:
        self.total += value * seconds
        self.seconds += seconds
        self.peak = max(self.peak, value)
        if (span := self.seconds - self._mark[1]) >= self._spacing:
            self.curve.append((when, (self.total - self._mark[0]) / span))
            self._mark = self.total, self.seconds
        if len(self.curve) == _POINTS:  # a run of weeks takes no more memory than one of minutes
            pairs = zip(self.curve[::2], self.curve[1::2], strict=True)
            self.curve = [(second[0], (first[1] + second[1]) / 2) for first, second in pairs]
            self._spacing = self.seconds / len(self.curve)


def read(path: Path) -> dict[str, Column]:
    columns: dict[str, Column] = {}
    before = 0.0
    with contextlib.suppress(OSError, csv.Error), path.open(newline="", errors="replace") as file:
        for row in csv.DictReader(line for line in file if line.endswith("\n")):  # a killed node leaves half a line
            with contextlib.suppress(ValueError, TypeError, KeyError):
                values = {name: float(text) for name, text in row.items() if text}
                when = values.pop(ELAPSED)
                if when > before and all(map(math.isfinite, (when, *values.values()))):
                    for name, value in values.items():
                        (columns.get(name) or columns.setdefault(name, Column())).add(when, when - before, value)
                    before = when
    return columns


def subjects(columns: dict[str, Column], quantity: str) -> dict[str, Column]:
    """The columns of one quantity, by the GPU, interface or port that they are about."""
    return {name.removesuffix(f"_{quantity}"): c for name, c in columns.items() if name.endswith(f"_{quantity}")}
