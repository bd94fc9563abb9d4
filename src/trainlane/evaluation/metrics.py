"""Every metric, computed from predictions. Which ones there are follows from the fields that the rows have.

A metric is a function of a weight for each row, so that a comparison can resample the rows without reading them again.
"""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from trainlane.evaluation.predictions import Row

Weights = NDArray[np.float64]
Metric = Callable[[Weights], float]

_MAX_EXPONENT = 700


def _column(values: Iterable[float | None]) -> NDArray[np.float64]:
    return np.array([math.nan if value is None else value for value in values], np.float64)


def _ratio(sums: NDArray[np.float64], counts: NDArray[np.float64]) -> Metric:
    is_finite = bool(np.isfinite(sums).all())

    def metric(weights: Weights) -> float:
        count = float(weights @ counts)
        total = weights @ (sums if is_finite else np.where(weights > 0, sums, 0))  # as 0 times NaN is NaN
        return float(total) / count if count else math.nan

    return metric


def _of_classes(rows: Sequence[Row]) -> dict[str, Metric]:
    """From `label`, `prediction`, `loss` and `in_top5`. Classes go by name, as two models may number them otherwise."""
    numbers: dict[str, int] = {}
    labels, predicted = (
        np.array([numbers.setdefault(row[field], len(numbers)) for row in rows]) for field in ("label", "prediction")
    )
    is_right, ones = (labels == predicted).astype(np.float64), np.ones(len(rows))

    def by_class(classes: NDArray[np.int64], weights: Weights) -> NDArray[np.float64]:
        return np.bincount(classes, weights, len(numbers)).astype(np.float64, copy=False)

    def macro_f1(weights: Weights) -> float:
        """Over the classes that occur among the labels or the predictions, as in scikit-learn."""
        both = by_class(labels, weights) + by_class(predicted, weights)
        return float(np.mean(2 * by_class(labels, weights * is_right)[both > 0] / both[both > 0]))

    def min_class_recall(weights: Weights) -> float:
        seen = by_class(labels, weights)
        return float(np.min(by_class(labels, weights * is_right)[seen > 0] / seen[seen > 0]))

    return {
        "loss": _ratio(_column(row["loss"] for row in rows), ones),
        "accuracy": _ratio(is_right, ones),
        "top5_accuracy": _ratio(_column(row["in_top5"] for row in rows), ones),
        "macro_f1": macro_f1,
        "min_class_recall": min_class_recall,
    }


def _of_tokens(rows: Sequence[Row]) -> dict[str, Metric]:
    """From `loss`, the mean over a row's target `tokens`."""
    tokens = _column(row["tokens"] for row in rows)
    loss = _ratio(_column(row["loss"] for row in rows) * tokens, tokens)
    return {"loss": loss, "perplexity": lambda weights: math.exp(min(loss(weights), _MAX_EXPONENT))}


def _of_scores(rows: Sequence[Row]) -> dict[str, Metric]:
    """From `scores`, each a sum of `count` terms, or of one. A row without a score has no part in that metric."""
    scores = [row.get("scores", {}) for row in rows]
    counts = _column(row.get("count", 1) for row in rows)
    return {
        name: _ratio(_column(given.get(name, 0) for given in scores), counts * [name in given for given in scores])
        for name in dict.fromkeys(name for given in scores for name in given)
    }


def of(rows: Sequence[Row]) -> dict[str, Metric]:
    kinds = {"label": _of_classes, "tokens": _of_tokens}
    found = [kind(rows) for field, kind in kinds.items() if rows and field in rows[0]]
    return {name: metric for metrics in (*found, _of_scores(rows)) for name, metric in metrics.items()}


def values(rows: Sequence[Row]) -> dict[str, float]:
    return {name: metric(np.ones(len(rows))) for name, metric in of(rows).items()}
