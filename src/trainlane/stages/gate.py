"""Checks the gate's settings, and judges a model against their fixed bounds and conditions."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainlane.errors import InputError
from trainlane.settings import Settings
from trainlane.settings.load import suggest
from trainlane.settings.sections.gate import Gate
from trainlane.workspace.records import Condition, Verdict, scalars


def settled(settings: Settings, recipe_file: Path | None) -> Settings:
    """Check the metrics before anything is trained for them, and name the model while its recipe's name is known."""
    gate = settings.gate
    if not (gate.metric or gate.require):
        if settings.registry.url or settings.mlflow.register:
            key = "registry.url" if settings.registry.url else "mlflow.register"
            example = next(iter(settings.metrics), "loss")
            raise InputError(
                f"{key} takes only models that pass the gate, and there is none. Add gate.metric={example}."
            )
        return settings
    metrics = settings.metrics if settings.spec.metrics else {}  # only a user's code knows its own
    gate = gate.model_copy(update={"metric": gate.metric or next(iter(metrics), "") or gate.requirements[0].metric})
    better = gate.better
    if metrics:
        _require(gate, list(metrics))
        is_own = any(name.endswith(f":{gate.metric}") for name in settings.eval.metrics)  # so that is only a guess
        is_settled = better != "auto" or (is_own and gate.higher_is_better is not None)
        if not is_settled and gate.higher_is_better != (metrics[gate.metric] == "higher"):
            better = metrics[gate.metric]
    elif gate.no_worse and gate.higher_is_better is None:
        raise InputError(f"Is a higher or a lower {gate.metric} better? Set gate.better to higher or lower.")
    name = recipe_file.stem if recipe_file else settings.model.name.rstrip("/").rpartition("/")[2]
    name = re.sub(r"[^\w.-]+", "-", name, flags=re.ASCII).strip("._-")[:100]
    return settings.replace(gate={"metric": gate.metric, "better": better, "name": gate.name or name or "model"})


def _require(gate: Gate, known: list[str]) -> None:
    named = [(f"gate.require has '{wanted.text}'", wanted.metric) for wanted in gate.requirements]
    for place, metric in (*named, (f"gate.metric is '{gate.metric}'", gate.metric)):
        if metric not in known:
            has = f"The evaluation has {', '.join(known)}" if known else "The evaluation has no metrics"
            raise InputError(f"{place}. {has}.{suggest(metric, known)}")


def has_bounds(gate: Gate) -> bool:
    return gate.min is not None or gate.max is not None or bool(gate.require)


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def by_bounds(gate: Gate, evaluation: Mapping[str, Any]) -> Verdict:
    """On the whole evaluation. The reason names all that failed."""
    _require(gate, list(scalars(evaluation)))
    value, faults, conditions = evaluation[gate.metric], [], []
    figure = f"{gate.metric} {value:.6g}"
    if not math.isfinite(value):
        faults.append(f"{gate.metric} is {value}")
    elif gate.min is not None and value < gate.min:
        faults.append(f"{figure} is below gate.min={gate.min:g}")
    elif gate.max is not None and value > gate.max:
        faults.append(f"{figure} is above gate.max={gate.max:g}")
    for wanted in gate.requirements:
        own = evaluation[wanted.metric]
        passed = math.isfinite(own) and wanted.holds(own)
        conditions.append(Condition(text=wanted.text, value=_finite(own), passed=passed))
        if not passed:
            faults.append(f"{wanted.metric} {own:.6g} fails the condition {wanted.text}")
    reason = "; ".join(faults) or f"{figure} {'is within the bounds' if has_bounds(gate) else 'has nothing to beat'}"
    return Verdict(passed=not faults, reason=reason, metric=gate.metric, value=_finite(value), conditions=conditions)
