"""Whether two models differ on the same samples, and by how much.

The interval is a Bayesian bootstrap. On its own that is too narrow where the models seldom disagree, so each end is
computed with one more sample, which pulls it outwards. For accuracy, that amounts to McNemar's exact test. A difference
must also pass a paired permutation test, which is exact for interchangeable models with any number of samples.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from statistics import NormalDist

import numpy as np

from trainlane.evaluation import metrics
from trainlane.evaluation.metrics import Metric, Weights
from trainlane.evaluation.predictions import Row
from trainlane.workspace.records import Comparison

Pair = tuple[Row, Row]  # the new model's row for a sample, and the current model's

_FEW = 20  # with fewer samples, finding no difference means nothing
_BY_PREDICTION = ("accuracy", "macro_f1", "min_class_recall")
_NO_CLASS = "\0"
_BLOCK = 100  # resamples that are drawn at once


def distinct(pairs: Sequence[Pair]) -> list[Pair]:
    """Each sample once: its copies are no further evidence."""
    first: dict[str, Pair] = {}
    for pair in pairs:
        first.setdefault(pair[0]["id"], pair)
    return list(first.values())


def compare(pairs: Sequence[Pair], metric: str, *, higher_is_better: bool, confidence: float = 0.95) -> Comparison:
    """The same pairs always give the same answer. There must be at least one."""
    pairs = distinct(pairs)
    by_prediction = metric in _BY_PREDICTION and "label" in pairs[0][0]
    kinds, counts = _tally(pairs) if by_prediction else (pairs, np.ones(len(pairs)))
    value, current = (_metric(rows, metric)(counts) for rows in zip(*kinds, strict=True))
    found = Comparison(
        finding="too few samples",
        value=value,
        current_value=current,
        interval=None,
        confidence=confidence,
        samples=len(pairs),
    )
    if not math.isfinite(value - current):
        return found
    resampling = _Resampling(kinds, counts, metric, 1 - confidence)
    of_lowest = by_prediction and metric == "min_class_recall"
    if of_lowest:
        low = -_lowest_recall_bound(_swapped(kinds), counts, 1 - confidence)
        low, high = min(low, value - current), max(_lowest_recall_bound(kinds, counts, 1 - confidence), value - current)
    else:
        extremes = _wrong_in_each_class(kinds) if by_prediction else [_furthest_apart(kinds, metric)]
        low, high = resampling.interval(extremes)
    if (low > 0 or high < 0) and not resampling.is_significant():
        low, high = min(low, 0), max(high, 0)
    if low > 0 or high < 0:
        found.finding, found.interval = "better" if (low > 0) == higher_is_better else "worse", (low, high)
    elif len(pairs) >= _FEW and not (of_lowest and _has_tiny_class(pairs, confidence)):
        found.finding, found.interval = "no clear difference", (low, high)
    return found


def _has_tiny_class(pairs: Sequence[Pair], confidence: float) -> bool:
    """One whose recall could fall from all to nothing, and pass for chance."""
    fewest = min(Counter(new["label"] for new, _ in pairs).values())
    return 2 * 0.5**fewest > 1 - confidence


def _lowest_recall_bound(pairs: Sequence[Pair], counts: Weights, alpha: float) -> float:
    """The upper end of the difference. A model with many weak classes has a bad one by chance, which resampling the
    minimum takes for real. So each class gets a bound against the other model's lowest, with Bonferroni's correction.
    """
    numbers = {label: number for number, label in enumerate(dict.fromkeys(new["label"] for new, _ in pairs))}
    table = np.zeros((len(numbers), 2, 2))  # by class, and by whether each model is right
    table[:, 1, 0] = 1  # the sample that pulls outwards
    for pair, count in zip(pairs, counts, strict=True):
        table[numbers[pair[0]["label"]], *(int(row["prediction"] == row["label"]) for row in pair)] += count
    random, blocks = np.random.default_rng(0), []
    for _ in range(1000 // _BLOCK):
        weights = random.standard_gamma(table, (_BLOCK, *table.shape))
        new, current = (right.sum(2) / weights.sum((2, 3)) for right in (weights[:, :, 1], weights[:, :, :, 1]))
        blocks.append(new - current.min(1, keepdims=True))
    gaps = np.vstack(blocks)
    deviations = NormalDist().inv_cdf(1 - alpha / 2 / len(numbers))  # too far out to count draws
    return min(float((gaps.mean(0) + deviations * gaps.std(0)).min()), 1)


def _answer(label: str, prediction: str) -> Row:
    return {"label": label, "prediction": prediction, "loss": 0, "in_top5": 0}


def _tally(pairs: Sequence[Pair]) -> tuple[list[Pair], Weights]:
    """Samples with the same label and the same two predictions are resampled as one, which is much quicker."""
    labels = {new["label"] for new, _ in pairs}
    counts = Counter(
        (pair[0]["label"], *(row["prediction"] if row["prediction"] in labels else _NO_CLASS for row in pair))
        for pair in pairs
    )
    kinds = [(_answer(label, new), _answer(label, current)) for label, new, current in counts]
    return kinds, np.array(list(counts.values()), np.float64)


def _metric(rows: Sequence[Row], name: str) -> Metric:
    """Macro F1 is over the labels' classes alone, or one guess at an added class would cost a whole class's share."""
    metric = metrics.of(rows)[name]
    strays = np.array([row.get("prediction") == _NO_CLASS for row in rows], np.float64)
    if name != "macro_f1" or not strays.any():
        return metric
    classes = len({row["label"] for row in rows})
    return lambda weights: metric(weights) * (1 + bool(weights @ strays) / classes)


def _wrong_in_each_class(pairs: Sequence[Pair]) -> list[Pair]:
    labels = dict.fromkeys(new["label"] for new, _ in pairs)
    return [(_answer(label, _NO_CLASS), _answer(label, label)) for label in labels]


def _furthest_apart(pairs: Sequence[Pair], metric: str) -> Pair:
    """The sample on which the models differ most. For a metric that is right or wrong, one on which they disagree."""
    row = pairs[0][0]
    if metric in row.get("scores", {}):
        terms = np.array([[own["scores"][metric] for own in pair] for pair in pairs], np.float64)
        if np.isin(terms, (0, 1)).all():
            return row | {"scores": {metric: 0}}, row | {"scores": {metric: 1}}
    elif metric == "top5_accuracy":
        return row | {"in_top5": 0}, row | {"in_top5": 1}
    else:
        terms = np.array([[own["loss"] * own.get("tokens", 1) for own in pair] for pair in pairs])
    return pairs[int(np.abs(terms[:, 0] - terms[:, 1]).argmax())]


def _swapped(pairs: Sequence[Pair]) -> list[Pair]:
    return [(current, new) for new, current in pairs]


class _Resampling:
    """Of pairs, each of which stands for `counts` samples."""

    def __init__(self, pairs: Sequence[Pair], counts: Weights, metric: str, alpha: float) -> None:
        self._pairs, self._counts, self._metric, self._alpha = pairs, counts, metric, alpha
        self._observed = self._difference(pairs)(counts)
        self._random = np.random.default_rng(0)

    def _difference(self, pairs: Sequence[Pair]) -> Metric:
        new, current = (_metric(rows, self._metric) for rows in zip(*pairs, strict=True))
        return lambda weights: new(weights) - current(weights)

    def _resamples(self, draw: Callable[[], Weights]) -> Iterator[Weights]:
        """1,000 at 95%, and more for a thinner tail."""
        for _ in range(round(min(max(50 / self._alpha, 1000), 20_000) / _BLOCK)):
            yield from draw()

    def interval(self, extremes: Sequence[Pair]) -> tuple[float, float]:
        """Each end gets the one of `extremes` that moves it furthest."""
        extremes = [*extremes, *_swapped(extremes)]
        with_all, places = self._difference([*self._pairs, *extremes]), np.arange(len(extremes))
        effects = np.array([with_all(np.append(self._counts, places == place)) for place in places])
        lower, upper = (self._difference([*self._pairs, extremes[i]]) for i in (effects.argmin(), effects.argmax()))
        counts = np.append(self._counts, 1)
        resamples = self._resamples(lambda: self._random.standard_gamma(counts, (_BLOCK, len(counts))))
        draws = np.array([(lower(weights), upper(weights)) for weights in resamples])
        low, high = np.quantile(draws[:, 0], self._alpha / 2), np.quantile(draws[:, 1], 1 - self._alpha / 2)
        if self._metric == "macro_f1" and "label" in self._pairs[0][0]:  # small classes bias it, resampling twice so
            bias = draws.mean() - self._observed
            low, high = low - 2 * max(bias, 0), high - 2 * min(bias, 0)
            low, high = max(low, -1), min(high, 1)
        return float(min(low, self._observed)), float(max(high, self._observed))

    def is_significant(self) -> bool:
        """Whether so large a difference is rare when each sample's two rows are swapped at random."""
        difference, counts = self._difference([*self._pairs, *_swapped(self._pairs)]), self._counts

        def draw() -> Weights:
            swapped = self._random.binomial(counts.astype(np.int64), 0.5, (_BLOCK, len(counts)))
            return np.hstack([counts - swapped, swapped])

        as_large = [abs(difference(weights)) >= abs(self._observed) * (1 - 1e-9) for weights in self._resamples(draw)]
        return (1 + sum(as_large)) / (1 + len(as_large)) <= self._alpha
