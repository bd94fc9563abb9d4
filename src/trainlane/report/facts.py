"""What a run's folder says, read once. A run may have ended anywhere, so any of it may be missing."""

import contextlib
import functools
import math
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeGuard

import yaml

from trainlane import host
from trainlane.data.parallel import ordered_map
from trainlane.data.shards.format import MANIFEST, Manifest
from trainlane.errors import InputError
from trainlane.evaluation import best, intervals, metrics, predictions
from trainlane.evaluation.predictions import Row
from trainlane.redaction import masked
from trainlane.settings import Settings
from trainlane.workspace import RunFolder, hwstat
from trainlane.workspace.observations import Finding, Observations, Probe, Survey, TimeSplit, Transport
from trainlane.workspace.records import Attempt, JobSpec, Plan, Result

Points = list[tuple[float, float]]

_NODES_READ = 32  # a node's samples of some weeks take seconds to read
_READERS = 8  # threads; parsing releases the GIL
_NO_CURVES = ("step", "epoch", "time")
_MAIN_SCORES = ("accuracy", "perplexity", "loss")  # of a user's own code


def is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def flattened(settings: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, section in settings.items():
        if isinstance(section, dict):
            yield from ((f"{name}.{key}", value) for key, value in section.items())
        else:
            yield name, section


def records(evaluation: dict[str, Any], name: str) -> list[dict[str, Any]]:
    """One of an evaluation's tables."""
    rows = evaluation.get(name)
    return [row for row in rows if isinstance(row, dict)] if isinstance(rows, list) else []


def _predictions(path: Path) -> list[Row]:
    """Empty unless the metrics can be computed from them."""
    with contextlib.suppress(InputError, OSError, KeyError, TypeError, ValueError, AttributeError, RecursionError):
        rows = predictions.read(path)
        metrics.of(rows)
        if all(isinstance(row["id"], str) and isinstance(row["index"], int) for row in rows):
            return rows
    return []


class Facts:
    def __init__(self, run: RunFolder) -> None:
        self.run = run
        self.result = Result.peek(run.result)
        self.status = self.result.status if self.result else "unfinished"
        self.gate = self.result.gate if self.result else None
        self.evaluation = self.result.evaluation if self.result else {}
        self.attempts = run.state().attempts
        self.trainings = [attempt for attempt in self.attempts if attempt.stage == "train"]
        self.scores = self._numbers(self.evaluation)
        self.test_scores = self._numbers(self.result.test or {} if self.result else {})
        self._written = self._settings()
        self.settings = dict(flattened(masked(self._written)))  # version 0.1 stored some secrets
        self.exported_step = self.result.exported_step if self.result else None
        self.metric_rows = [row for row in run.metric_rows() if is_number(row.get("step"))]
        self.curves = self._curves()
        self.steps = int(max([self.result.steps if self.result else 0, *(c[-1][0] for c in self.curves.values())]))

        # The last attempt that got going stands for the run.
        latest_first = [self.observed(attempt) for attempt in reversed(self.trainings)]
        self._main = next((files for files in latest_first if files.surveys()), None)
        self.surveys: list[Survey] = self._main.surveys() if self._main else []
        self.transports: list[Transport] = self._main.transports() if self._main else []
        self.probe = (Probe.peek(self._main.probe) if self._main else None) or Probe()
        timed = ([split for split in files.splits() if split.steps] for files in latest_first)
        self.splits: list[TimeSplit] = next(filter(None, timed), [])
        self.unit = self.splits[0].unit if self.splits else "samples"

    def observed(self, attempt: Attempt) -> Observations:
        return Observations(self.run.attempt(attempt.name))

    def _settings(self) -> dict[str, Any]:
        """As they were written, and not through today's schema, so that an old run can always be shown."""
        with contextlib.suppress(OSError, yaml.YAMLError):
            if isinstance(written := yaml.safe_load(self.run.settings.read_bytes()), dict):
                return written
        plan = Plan.peek(self.run.plan)
        return plan.settings if plan else {}

    @functools.cached_property
    def valid_settings(self) -> Settings | None:
        with contextlib.suppress(ValueError, InputError):
            return Settings.model_validate(self._written)
        return None

    def _numbers(self, values: dict[str, Any]) -> dict[str, float]:
        """Without top-5 accuracy where any model gets 100%."""
        found = {name: value for name, value in values.items() if is_number(value)}
        return {name: value for name, value in found.items() if "top5_accuracy" not in name or self._has_top5}

    @functools.cached_property
    def _has_top5(self) -> bool:
        classes = records(self.evaluation, "per_class") or (self.manifest.classes if self.manifest else [])
        return not 0 < len(classes) <= 5

    def _curves(self) -> dict[str, Points]:
        """Each metric by step. The final evaluation is that of the exported step."""
        rows = list(self.metric_rows)
        if self.result and self.result.steps and not self.run.is_evaluation:
            rows.append({"step": self.exported_step or self.result.steps, **best.eval_columns(self.scores)})
        by_step: dict[str, dict[float, float]] = {}
        for row in rows:
            for name, value in self._numbers(row).items():
                if name not in _NO_CURVES:
                    by_step.setdefault(name, {})[row["step"]] = value
        return {name: sorted(values.items()) for name, values in by_step.items()}

    @functools.cached_property
    def main_score(self) -> str | None:
        """The name of the figure that the run is judged by."""
        known = self.valid_settings.metrics if self.valid_settings else {}
        others = sorted(self.scores.keys() - {"samples"})
        names = (self.settings.get("gate.metric"), *known, *_MAIN_SCORES, *others)
        return next((name for name in names if name in self.scores), None)

    @property
    def higher_is_better(self) -> bool | None:
        """Of the main score."""
        settings, name = self.valid_settings, self.main_score
        if settings and name == settings.gate.metric and settings.gate.higher_is_better is not None:
            return settings.gate.higher_is_better
        known = {"accuracy": "higher", "loss": "lower", **(settings.metrics if settings else {})}
        return known[name] == "higher" if name in known else None

    @functools.cached_property
    def predictions(self) -> list[Row]:
        """Empty unless there is one for each evaluated sample."""
        rows = _predictions(self.run.predictions) if self.scores else []
        return rows if len(rows) == self.scores.get("samples") else []

    @functools.cached_property
    def current_predictions(self) -> list[Row]:
        """Empty unless there is one for each sample that the gate compared."""
        compared = self.gate.comparison if self.gate else None
        rows = _predictions(self.run.current_predictions) if compared else []
        return rows if compared and len({row["id"] for row in rows}) == compared.samples else []

    @functools.cached_property
    def interval(self) -> intervals.Interval | None:
        """Of the main score."""
        return intervals.of(self.predictions, self.main_score) if self.main_score else None

    @property
    def sources(self) -> str:
        valid = self.valid_settings
        return ", ".join(valid.data.sources) if valid else str(self.settings.get("data.source") or "")

    @property
    def throughput(self) -> float | None:
        """The median leaves out the first steps, which are slow."""
        rates = [rate for _, rate in self.curves.get("throughput", [])]
        return statistics.median_high(rates) if rates else None

    @property
    def training_seconds(self) -> float:
        return sum(each.ended - each.started - each.evaluation_seconds for each in self.trainings if each.ended)

    @functools.cached_property
    def findings(self) -> list[Finding]:
        """With the faults of the very last job, which may be an evaluation that could not start."""
        found = self._main.findings() if self._main else []
        last = self.observed(self.attempts[-1]).findings() if self.attempts else []
        return found + [finding for finding in last if finding.level == "error"]

    @functools.cached_property
    def hardware(self) -> dict[int, dict[str, hwstat.Column]]:
        """By node."""
        if self._main is None:
            return {}
        surveys = self.surveys[:_NODES_READ]
        paths = [self._main.hwstat(survey.label) for survey in surveys]
        tables = ordered_map(hwstat.read, paths, min(host.cpu_count(), _READERS))
        return {survey.node: columns for survey, columns in zip(surveys, tables, strict=True) if columns}

    @functools.cached_property
    def _spec(self) -> JobSpec | None:
        """Of the last training, or of the only job where a model was just evaluated."""
        attempts = self.trainings[-1:] or self.attempts[-1:]
        return JobSpec.peek(self.run.attempt(attempts[0].name).spec) if attempts else None

    @property
    def model(self) -> Path:
        return self.run.workspace.root / self._spec.model if self._spec and self._spec.model else self.run.model

    @property
    def dataset(self) -> Path | None:
        return self.run.workspace.root / self._spec.dataset if self._spec and self._spec.dataset else None

    @functools.cached_property
    def manifest(self) -> Manifest | None:
        return Manifest.peek(self.dataset / MANIFEST) if self.dataset else None

    @property
    def data_digest(self) -> str:
        if basis := self.run.state().basis:
            return basis.dataset_digest
        return self.result.dataset.digest if self.result and self.result.dataset else ""
