"""How far one model's metric may lie from its value on all such data."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from trainlane.evaluation import metrics
from trainlane.evaluation.predictions import Row

CONFIDENCE = 0.95
Interval = tuple[float, float]

_TAIL = (1 - CONFIDENCE) / 2
_FEWEST_SAMPLES = 10  # resamples of fewer say little of the rest
_MOST_DRAWS = 10_000_000  # over all resamples, so that a large split takes a fraction of a second


def _wilson(right: float, samples: int, tail: float = _TAIL) -> Interval:
    z = NormalDist().inv_cdf(1 - tail)
    middle, half = right + z**2 / 2, z * math.sqrt(right * (samples - right) / samples + z**2 / 4)
    return max((middle - half) / (samples + z**2), 0), min((middle + half) / (samples + z**2), 1)


def _of_lowest_recall(rows: Sequence[Row]) -> Interval:
    """Some class may look the weakest by chance, so the upper end shares its tail among them (Bonferroni)."""
    seen = Counter(row["label"] for row in rows)
    right = Counter(row["label"] for row in rows if row["label"] == row["prediction"])
    return (
        min(_wilson(right[name], samples)[0] for name, samples in seen.items()),
        min(_wilson(right[name], samples, _TAIL / len(seen))[1] for name, samples in seen.items()),
    )


def _outcomes(rows: Sequence[Row], name: str) -> list[float]:
    """Each sample's 0 or 1, if the metric is the share of ones."""
    if "label" in rows[0] and name in ("accuracy", "top5_accuracy"):
        return [row["label"] == row["prediction"] if name == "accuracy" else row["in_top5"] for row in rows]
    given = [(row["scores"][name], row.get("count", 1)) for row in rows if name in row.get("scores", {})]
    return [score for score, _ in given] if set(given) <= {(0, 1), (1, 1)} else []


def of(rows: Sequence[Row], name: str) -> Interval | None:
    """Wilson's interval for a share, and otherwise a bootstrap. None if the rows cannot give one."""
    metric = metrics.of(rows).get(name)
    if metric is None:
        return None
    if outcomes := _outcomes(rows, name):
        return _wilson(sum(outcomes), len(outcomes))
    if name == "min_class_recall" and "label" in rows[0]:
        return _of_lowest_recall(rows)
    size, chance = len(rows), np.random.default_rng(0)
    if size < _FEWEST_SAMPLES:
        return None
    resamples = min(max(_MOST_DRAWS // size, 200), 2000)
    weights = (np.bincount(chance.integers(size, size=size), minlength=size) for _ in range(resamples))
    values = np.array([metric(counts.astype(np.float64)) for counts in weights])
    if not np.isfinite(values).all() or values.min() == values.max():
        return None
    low, middle, high = np.quantile(values, [_TAIL, 0.5, 1 - _TAIL]).tolist()
    if name != "macro_f1":
        return low, high
    bias = middle - metric(np.ones(size))  # resamples lose samples of small classes, and so score lower
    return max(low - bias, 0), min(high - bias, 1)
