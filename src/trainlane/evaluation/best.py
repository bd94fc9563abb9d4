"""Which step of a run is the best, when to stop early, and whether the exported step is clearly worse.

All of it follows from the rows of metrics.jsonl, so a resumed run decides as an undisturbed one does.
"""

import math
import statistics
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from trainlane import console
from trainlane.errors import InputError
from trainlane.settings import Settings
from trainlane.settings.load import suggest
from trainlane.settings.sections.gate import Gate

_MARGIN = 0.1  # the share of a metric by which a step must be worse for a warning
_NOISE_FACTOR = 6  # times the mean zigzag, which for independent noise is 3.4 standard deviations


def is_evaluation(row: Mapping[str, Any]) -> bool:
    return any(name.startswith("eval_") for name in row)


def _by_step(rows: Iterable[Mapping[str, Any]], metric: str) -> dict[int, float]:
    key = f"eval_{metric}"
    return dict(sorted({row["step"]: row[key] for row in rows if isinstance(row.get(key), int | float)}.items()))


def _higher_is_better(metric: str, settings: Settings) -> bool:
    if metric in settings.metrics:
        return settings.metrics[metric] == "higher"
    higher = (settings.gate if settings.gate.metric == metric else Gate(metric=metric)).higher_is_better
    if higher is None:
        raise InputError(
            f"train.best_metric is '{metric}', and its name does not tell whether higher or lower is better. "
            f"End the name in _accuracy or _error, or set gate.metric={metric} and gate.better."
        )
    return higher


def require_metric(metric: str, known: Collection[str]) -> None:
    if metric not in known:
        raise InputError(
            f"train.best_metric is '{metric}'. Evaluations during training have {', '.join(known)}."
            f"{suggest(metric, known)}"
        )


def check(settings: Settings) -> None:
    """Refuse a metric that can be known to be missing, or whose direction is unknown."""
    if settings.spec.metrics:
        require_metric(settings.train.best_metric, settings.metrics)
    _higher_is_better(settings.train.best_metric, settings)


class History:
    """A run's evaluations by `train.best_metric`."""

    def __init__(self, rows: Iterable[Mapping[str, Any]], settings: Settings) -> None:
        self._metric, self._patience = settings.train.best_metric, settings.train.early_stopping_patience
        self.values = _by_step(rows, self._metric)
        sign = -1 if _higher_is_better(self._metric, settings) else 1
        self.costs = {step: sign * value for step, value in self.values.items() if not math.isnan(value)}
        self.ranking = sorted(self.costs, key=self.costs.__getitem__)  # the best first, and of equals the earliest

    def best_of(self, steps: Collection[int]) -> int | None:
        return next((step for step in self.ranking if step in steps), None)

    def describe(self, step: int) -> str:
        return f"step {step:,} ({self._metric} {self.values[step]:.4g})"

    def reason_to_stop(self, step: int) -> str:
        """Empty unless this step was evaluated, and the patience is used up."""
        best = self.ranking[0] if self.ranking else 0
        waited = sum(best < evaluated <= step for evaluated in self.values)
        if self._patience is None or step not in self.values or waited < self._patience:
            return ""
        evaluations = console.count(waited, "evaluation")
        if not best:
            return f"{self._metric} was nan in {evaluations}"
        return f"{evaluations} brought no improvement on {self.describe(best)}"


def _zigzag(costs: Mapping[int, float], best: int) -> float:
    """The mean distance of a value from the median of it and its neighbours. A curve that falls and rises has none."""
    steps = [step for step, cost in costs.items() if math.isfinite(cost)]
    distances = [
        abs(costs[step] - statistics.median(costs[near] for near in (before, step, after)))
        for before, step, after in zip(steps, steps[1:], steps[2:], strict=False)
        if step != best
    ]
    return statistics.fmean(distances or [0])


def _is_clearly_worse(costs: Mapping[int, float], step: int, best: int, scale: float) -> bool:
    gap = costs.get(step, math.inf) - costs[best]
    return gap > max(_MARGIN * scale, _NOISE_FACTOR * _zigzag(costs, best))


def overfitting_warning(rows: list[dict[str, Any]], settings: Settings, exported_step: int) -> str:
    """Empty unless the exported step is clearly worse than the best one, by `train.best_metric`."""
    if settings.train.script:  # it chooses for itself what to export
        return ""
    metric, history = settings.train.best_metric, History(rows, settings)
    if exported_step not in history.values or not history.ranking or (best := history.ranking[0]) >= exported_step:
        return ""
    shown, costs, values = metric, history.costs, history.values
    # Small values differ by large shares. Our own metrics have the unit 1; a user's is guessed from its first value.
    scale = max(abs(costs[best]), 1 if metric in settings.metrics else abs(next(iter(costs.values()))))
    main = next(iter(settings.spec.metrics), "accuracy")
    of_main = _by_step(rows, main)
    if metric in ("loss", "perplexity") and {best, exported_step} <= of_main.keys():
        if main == "perplexity":  # a share of that is a difference in the loss
            shown, values, scale = main, of_main, 1
            costs = {step: math.log(value) for step, value in of_main.items() if value > 0}
        elif _higher_is_better(main, settings) and of_main[exported_step] > of_main[best]:
            return ""  # a classifier's loss often rises as it grows surer, while it still gets more right
    if not _is_clearly_worse(costs, exported_step, best, scale):
        return ""
    fix = f"Run the same name again with train.export=best to export step {best:,} without training."
    return (
        f"The exported step {exported_step:,} is clearly worse than step {best:,}: its {shown} is "
        f"{values[exported_step]:,.4g} against {values[best]:,.4g}, so the model has probably overfit. "
        + (fix if settings.train.export == "last" else f"The checkpoint of step {best:,} is gone.")
    )
