"""Line charts as coordinates for SVG. Drawing them here leaves the page without any script."""

import math
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from trainlane.report.facts import Points

WIDTH, HEIGHT = 360, 190
LEFT, RIGHT, TOP, BOTTOM = 46, 348, 8, 168

_COLOURS = 6
_MOST_POINTS = 240
_DOTTED = 12  # a line of fewer points shows each
Form = Callable[[float], str]


@dataclass(frozen=True)
class Line:
    name: str
    colour: int
    path: str
    dots: list[tuple[float, float, str]]


@dataclass(frozen=True)
class Chart:
    title: str
    across: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    mark: float | None  # the x of the exported step


def short(value: float) -> str:
    for limit, suffix in ((1e15, ""), (1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= limit:
            return f"{value / limit:.4g}{suffix}" if suffix else f"{value:.2g}"
    return f"{value:.4g}"


def percent(share: float) -> str:
    return f"{share * 100:.4g}%"


def _thinned(points: Points) -> Points:
    size = -(-len(points) // _MOST_POINTS)
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(group[-1][0], statistics.fmean(y / size for _, y in group) * size) for group in groups]


def _ticks(low: float, high: float, least: float = 0) -> list[float]:
    """About five round numbers that span the range."""
    if high - low <= max(abs(high) * 1e-3, 1e-30):
        room = abs(high) * 0.1 or 1
        ceiling = 1 if high <= 1 else 100 if high <= 100 else math.inf  # it may be a share, or a percentage
        low, high = max(low - room, 0) if low >= 0 else low - room, min(high + room, ceiling)
    power = 10 ** math.floor(math.log10((high - low) / 5))
    step = max(next(power * factor for factor in (1, 2, 5, 10, 20) if (high - low) / (power * factor) <= 5), least)
    return [step * index for index in range(math.floor(low / step), math.ceil(high / step - 1e-9) + 1)]


def chart(
    title: str,
    series: Mapping[str, Points],
    *,
    across: str = "step",
    form: Form = short,
    from_zero: bool = False,
    mark: float | None = None,
) -> Chart | None:
    """None when there is nothing to draw."""
    drawable = {name: [(x, y) for x, y in points if abs(y) < 1e300] for name, points in series.items()}
    if not (drawn := {name: _thinned(points) for name, points in drawable.items() if points}):
        return None
    xs, ys = zip(*(point for points in drawn.values() for point in points), strict=True)
    end, y_ticks = max(*xs, 1), _ticks(min(*ys, 0) if from_zero else min(ys), max(ys))

    def x_at(x: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * x / end, 1)

    def y_at(y: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (y - y_ticks[0]) / (y_ticks[-1] - y_ticks[0]), 1)

    lines = [
        Line(
            name,
            list(series).index(name) % _COLOURS,
            " ".join(f"{x_at(x)},{y_at(y)}" for x, y in points),
            [(x_at(x), y_at(y), f"{form(y)} at {across} {x:,.0f}") for x, y in points if len(points) < _DOTTED],
        )
        for name, points in drawn.items()
    ]
    x_ticks = [(x_at(x), short(x)) for x in _ticks(0, end, least=1) if x <= end]
    marked = x_at(mark) if mark and mark <= end else None
    return Chart(title, across, lines, x_ticks, [(y_at(y), form(y)) for y in y_ticks], marked)
