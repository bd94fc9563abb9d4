"""What a run's folder says, read once. A run may have ended anywhere, so any of it may be missing."""

import contextlib
import functools
import math
import statistics
from collections.abc import Iterator
from typing import Any, TypeGuard

import yaml

from trainlane import host
from trainlane.data.parallel import ordered_map
from trainlane.data.shards.format import MANIFEST, Manifest
from trainlane.redaction import masked
from trainlane.workspace import RunFolder, hwstat
from trainlane.workspace.observations import Finding, Observations, Probe, Survey, TimeSplit, Transport
from trainlane.workspace.records import Attempt, JobSpec, Plan, Result

Points = list[tuple[float, float]]

_NODES_READ = 32  # a node's samples of some weeks take seconds to read
_READERS = 8  # threads; parsing releases the GIL
_NO_CURVES = ("step", "epoch", "time")


def is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def flattened(settings: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, section in settings.items():
        if isinstance(section, dict):
            yield from ((f"{name}.{key}", value) for key, value in section.items())
        else:
            yield name, section


class Facts:
    def __init__(self, run: RunFolder) -> None:
        self.run = run
        self.result = Result.peek(run.result)
        self.status = self.result.status if self.result else "unfinished"
        self.evaluation = self.result.evaluation if self.result else {}
        self.scores = {name: value for name, value in self.evaluation.items() if is_number(value)}
        self.attempts = run.state().attempts
        self.trainings = [attempt for attempt in self.attempts if attempt.stage == "train"]
        self.settings = dict(flattened(masked(self._settings())))  # version 0.1 stored some secrets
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

    def _curves(self) -> dict[str, Points]:
        """Each metric by step. The final evaluation ends the curves of those along the way."""
        rows = [row for row in self.run.metric_rows() if isinstance(row, dict) and is_number(row.get("step"))]
        if self.result and self.result.steps:
            final = {f"eval_{name}": value for name, value in self.scores.items() if isinstance(value, float)}
            rows.append({"step": self.result.steps, **final})
        by_step: dict[str, dict[float, float]] = {}
        for row in rows:
            for name, value in row.items():
                if name not in _NO_CURVES and is_number(value):
                    by_step.setdefault(name, {})[row["step"]] = value
        return {name: sorted(values.items()) for name, values in by_step.items()}

    @property
    def throughput(self) -> float | None:
        """The median leaves out the first steps, which are slow."""
        rates = [rate for _, rate in self.curves.get("throughput", [])]
        return statistics.median_high(rates) if rates else None

    @property
    def training_seconds(self) -> float:
        return sum(attempt.ended - attempt.started for attempt in self.trainings if attempt.ended)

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
    def manifest(self) -> Manifest | None:
        spec = JobSpec.peek(self.run.attempt(self.trainings[-1].name).spec) if self.trainings else None
        return Manifest.peek(self.run.workspace.root / spec.dataset / MANIFEST) if spec and spec.dataset else None

    @property
    def data_digest(self) -> str:
        basis = self.run.state().basis
        return basis.dataset_digest if basis else ""
