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

# Shares of a metric. A step that is worse by less than the first never gets a warning; by more than the second, always.
_MARGINS = 0.1, 0.7
_NOISE_FACTOR = 12  # times the mean zigzag, which for independent noise makes about six standard deviations


def eval_columns(evaluation: Mapping[str, Any]) -> dict[str, float]:
    """An evaluation's metrics as a row of metrics.jsonl names them."""
    return {f"eval_{name}": value for name, value in evaluation.items() if isinstance(value, float)}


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


def unknown_metric(metric: str, known: Collection[str]) -> InputError:
    return InputError(
        f"train.best_metric is '{metric}'. Evaluations during training have {', '.join(known)}.{suggest(metric, known)}"
    )


def check(settings: Settings) -> None:
    """Refuse a metric that can be known to be missing, or whose direction is unknown."""
    metric, known = settings.train.best_metric, [*settings.eval.names, *settings.spec.metrics]  # not lm-eval's
    if settings.spec.metrics and metric not in known:
        raise unknown_metric(metric, known)
    _higher_is_better(metric, settings)


class History:
    """A run's evaluations by `train.best_metric`."""

    def __init__(self, rows: Iterable[Mapping[str, Any]], settings: Settings) -> None:
        self._metric, self._patience = settings.train.best_metric, settings.train.early_stopping_patience
        self.values = _by_step(rows, self._metric)
        sign = -1 if _higher_is_better(self._metric, settings) else 1
        self.costs = {step: sign * value for step, value in self.values.items() if not math.isnan(value)}
        self.ranking = sorted(self.costs, key=self.costs.__getitem__)  # the best first, and of equals the earliest

    def step_to_export(self, kept: Collection[int]) -> int:
        """The best of the steps whose weights are kept."""
        step = next((step for step in self.ranking if step in kept), None)
        if step is None:
            why = (
                "no evaluated step has a checkpoint" if self.ranking else f"{self._metric} was nan in every evaluation"
            )
            raise InputError(f"There is no best step to export, as {why}. Run again with train.export=last.")
        if step != self.ranking[0]:
            console.warn(
                f"the best is {self.describe(self.ranking[0])}, but its checkpoint was removed, or was not the best by "
                f"the train.best_metric of that time; the best that is kept is {self.describe(step)}"
            )
        return step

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
    least, most = (margin * scale for margin in _MARGINS)
    return costs.get(step, math.inf) - costs[best] > min(max(_NOISE_FACTOR * _zigzag(costs, best), least), most)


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
        f"{values[exported_step]:,.5g} against {values[best]:,.5g}, so the model has probably overfit. "
        + (fix if settings.train.export == "last" else f"The checkpoint of step {best:,} is gone.")
    )
