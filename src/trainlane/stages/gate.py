"""Judges a model: against fixed bounds, and against the one that is being served."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainlane import console
from trainlane.errors import InputError
from trainlane.launch.registry import launcher_for
from trainlane.launch.restarts import run_job
from trainlane.settings import Settings
from trainlane.settings.load import suggest
from trainlane.settings.sections.gate import Gate
from trainlane.workspace import RunFolder
from trainlane.workspace.models import ModelFolder, Provenance
from trainlane.workspace.records import JobSpec, Verdict, scalars


def settled(settings: Settings, recipe_file: Path | None) -> Settings:
    """Check the metric before anything is trained for it, and name the model while its recipe's name is known."""
    gate = settings.gate
    if not gate.metric:
        return settings
    if metrics := settings.spec.metrics:
        _require(gate.metric, list(metrics))
        if gate.better == "auto" and gate.higher_is_better != (metrics[gate.metric] == "higher"):
            settings = settings.replace(gate={"better": metrics[gate.metric]})
            gate = settings.gate
    if gate.no_worse and gate.higher_is_better is None:
        raise InputError(f"Is a higher or a lower {gate.metric} better? Set gate.better to higher or lower.")
    name = recipe_file.stem if recipe_file else settings.model.name.rstrip("/").rpartition("/")[2]
    name = re.sub(r"[^\w.-]+", "-", name, flags=re.ASCII).strip("._-")[:100]
    return settings.replace(gate={"name": gate.name or name or "model"})


def _require(metric: str, known: list[str]) -> None:
    if metric not in known:
        has = f"The evaluation has {', '.join(known)}" if known else "The evaluation has no metrics"
        raise InputError(f"gate.metric is '{metric}'. {has}.{suggest(metric, known)}")


def _has_bounds(gate: Gate) -> bool:
    return gate.min is not None or gate.max is not None


def _verdict(gate: Gate, value: float, finding: str, *, passed: bool = True) -> Verdict:
    return Verdict(passed=passed, reason=f"{gate.metric} {value:.6g} {finding}", metric=gate.metric, value=value)


def by_bounds(gate: Gate, evaluation: Mapping[str, Any]) -> Verdict:
    _require(gate.metric, list(scalars(evaluation)))
    value = evaluation[gate.metric]
    if not math.isfinite(value):
        return Verdict(passed=False, reason=f"{gate.metric} is {value}", metric=gate.metric, value=None)
    if gate.min is not None and value < gate.min:
        return _verdict(gate, value, f"is below gate.min={gate.min:g}", passed=False)
    if gate.max is not None and value > gate.max:
        return _verdict(gate, value, f"is above gate.max={gate.max:g}", passed=False)
    return _verdict(gate, value, "is within the bounds" if _has_bounds(gate) else "has nothing to beat")


def by_current(run: RunFolder, new: Provenance, models: ModelFolder) -> Verdict:
    """Judge a model that is within the bounds. One that cannot be compared is not let through."""
    settings, verdict = Settings.model_validate(new.settings), new.verdict
    gate = settings.gate
    version = models.require_current() if gate.no_worse else models.current_version()
    if version is None or verdict.value is None:
        return verdict
    if not gate.no_worse:
        unopposed = _verdict(gate, verdict.value, f"was not compared with {version}, as gate.no_worse is false")
        return verdict if _has_bounds(gate) else unopposed
    current = models.verified(version)
    if obstacle := _obstacle(new, current):
        reason = (
            f"it cannot be compared with {version}, as {obstacle}. "
            "Set gate.no_worse=false to replace that all the same, or choose another gate.name"
        )
        return verdict.model_copy(update={"passed": False, "reason": reason, "compared_with": version})
    figures = current.evaluation
    if current.dataset_digest != new.dataset_digest:
        console.note(f"evaluating the current model, {version}, on this run's data")
        sections = {name: current.settings[name] for name in ("model", "lora")}
        spec = JobSpec(
            stage="evaluate",
            settings=new.settings | sections,
            dataset=new.dataset,
            base_model=new.base_model,
            model=run.workspace.portable(models.path / version),
        )
        figures = scalars(run_job(launcher_for(settings), run, spec)[1].evaluation)
    _require(gate.metric, list(figures))
    theirs = figures[gate.metric]
    is_worse = (theirs - verdict.value if gate.higher_is_better else verdict.value - theirs) > gate.tolerance
    finding = f"is {'' if is_worse else 'no '}worse than {version}'s {theirs:.6g}"
    compared = {"compared_with": version, "compared_value": theirs if math.isfinite(theirs) else None}
    return _verdict(gate, verdict.value, finding, passed=not is_worse).model_copy(update=compared)


def _obstacle(new: Provenance, current: Provenance) -> str:
    if new.settings["task"] != current.settings["task"]:
        return "their tasks differ"
    if Settings.model_validate(new.settings).spec.has_base_model and new.base_model_digest != current.base_model_digest:
        return "their base models differ"
    if new.dataset_digest == current.dataset_digest:
        return ""
    if any(made.settings["train"].get("script") for made in (new, current)):
        return "the data has changed, and only its own script can evaluate that model"
    if new.classes != current.classes:
        return "their classes differ"
    return ""
