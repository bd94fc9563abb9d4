"""Makes one MLflow run hold what a run's folder does. The server says what it has, so nothing is sent twice."""

import itertools
import json
import math
import re
import secrets
import time
from collections.abc import Iterator
from typing import Any

from mlflow import MlflowClient, MlflowException
from mlflow.entities import Metric, Param, RunTag

from trainlane.data.parallel import chunks
from trainlane.settings import Settings
from trainlane.settings.schema import Entry
from trainlane.tracking.state import Tracked, path_of
from trainlane.workspace import RunFolder, activity
from trainlane.workspace.records import Plan, Result, scalars

MISSING = "RESOURCE_DOES_NOT_EXIST"

_KEY = "trainlane.key"
_LONGEST = 500  # of a value, on the oldest servers
_ALWAYS = ("train.epochs", "train.batch_size", "cluster.nodes")
_ENDINGS = {"succeeded": "FINISHED", "rejected": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}


def legal(name: str) -> str:
    return re.sub(r"[^\w./ -]|\.\.+|//+|^[./]|[./]$", "_", name, flags=re.ASCII)[:240]


def experiment_id(client: MlflowClient, name: str) -> str:
    found = client.get_experiment_by_name(name or "trainlane")
    return str(found.experiment_id if found else client.create_experiment(name or "trainlane"))


def _text(value: Any) -> str:
    return (value if isinstance(value, str) else json.dumps(value, default=lambda part: part.model_dump()))[:_LONGEST]


def _entries(settings: Settings) -> Iterator[Entry]:
    for entry in settings.entries():
        is_unused = entry.key.startswith("lora.") and settings.model.method == "full"
        if entry.only in ("", settings.kind, settings.task) and not is_unused:
            yield entry


class MlflowRun:
    def __init__(self, client: MlflowClient, run: RunFolder) -> None:
        self._client, self._run, self._state = client, run, Tracked.load(path_of(run))
        self._settings = Settings.model_validate(Plan.load(run.plan).settings)
        self._steps: dict[str, set[int]] = {}  # that the server has, for each metric
        self._stamp: tuple[float, int] | None = None
        self._found = self._open()
        self.id = str(self._found.info.run_id)
        self._describe()

    def _parameters(self) -> dict[str, str]:
        fixed = (entry for entry in _entries(self._settings) if not entry.free)
        return {entry.key: _text(entry.value) for entry in fixed if entry.value not in (None, "", [], {})}

    def _stored(self) -> Any:
        """None where it has been deleted, or the run has begun afresh with other settings."""
        try:
            found = self._client.get_run(self._state.run_id)
        except MlflowException as error:
            if error.error_code != MISSING:
                raise
            return None
        differs = any(found.data.params.get(key, value) != value for key, value in self._parameters().items())
        return None if found.info.lifecycle_stage != "active" or (differs and not self._state.is_joined) else found

    def _open(self) -> Any:
        state = self._state
        if state.run_id and (found := self._stored()):
            return found
        if state.run_id or not state.key:
            state.run_id, state.is_joined, state.key = "", False, secrets.token_hex(8)
            state.save(path_of(self._run))
        place = state.experiment_id or experiment_id(self._client, state.experiment)
        earlier = self._client.search_runs([place], f"tags.`{_KEY}` = '{state.key}'", max_results=1)
        began = min([activity.changed_at(self._run.plan), *(attempt.started for attempt in self._run.state().attempts)])
        found = (
            earlier[0]
            if earlier
            else self._client.create_run(place, int(1000 * began), {_KEY: state.key}, self._run.name)
        )
        state.run_id = found.info.run_id
        state.save(path_of(self._run))
        return found

    def _describe(self) -> None:
        """A parameter cannot change, so what a continued run may change is a tag."""
        has = self._found.data
        parameters = [Param(key, value) for key, value in self._parameters().items() if key not in has.params]
        tags = {
            entry.key: _text(entry.value)
            for entry in _entries(self._settings)
            if entry.free and (entry.value != entry.field.default or entry.key in (*_ALWAYS, *has.tags))
        }
        for some in chunks(parameters, 100):
            self._client.log_batch(self.id, params=some)
        self._tag(tags | {"trainlane.run": self._run.name})

    def _tag(self, tags: dict[str, str]) -> None:
        for some in chunks(tags.items(), 100):
            self._client.log_batch(self.id, tags=list(itertools.starmap(RunTag, some)))

    def _log(self, points: Iterator[tuple[str, float, int, float]]) -> None:
        new = []
        for name, value, step, when in points:
            if (key := legal(name)) not in self._steps:
                history = self._client.get_metric_history(self.id, key) if key in self._found.data.metrics else []
                self._steps[key] = {point.step for point in history}
            if step not in self._steps[key] and math.isfinite(value):
                self._steps[key].add(step)
                new.append(Metric(key, float(value), int(1000 * when), step))
        for some in chunks(new, 1000):
            self._client.log_batch(self.id, metrics=some)

    def send_metrics(self) -> None:
        """MLflow cannot take a value back. So steps that are done again after a restart keep their first."""
        if not self._run.metrics.exists():
            return
        status = self._run.metrics.stat()
        if self._stamp != (stamp := (status.st_mtime, status.st_size)):
            self._log(
                (
                    f"eval/{name[5:]}" if name.startswith("eval_") else f"train/{name}",
                    value,
                    row["step"],
                    row.get("time", 0),
                )
                for row in self._run.metric_rows()
                for name, value in scalars(row).items()
                if name not in ("step", "time")
            )
            self._stamp = stamp

    def reopen(self) -> None:
        if self._found.info.status != "RUNNING" and not self._state.is_joined:
            self._client.update_run(self.id, status="RUNNING")
        self._tag({"trainlane.status": "running"})

    def finish(self) -> None:
        run, result = self._run, Result.peek_brief(self._run.result)
        status = "stopped" if run.stopped.exists() else result.status if result else "failed"
        self.send_metrics()
        tags: dict[str, str] = {"trainlane.status": status}
        if result:
            ended = activity.changed_at(run.result)
            self._log(
                (f"{prefix}/{name}", value, result.steps, ended)
                for prefix, evaluation in (("result", result.evaluation), ("test", result.test or {}))
                for name, value in scalars(evaluation).items()
            )
            facts = {
                "error": result.error,
                "exported_step": result.exported_step,
                "global_batch_size": result.global_batch_size,
                "data_digest": result.dataset and result.dataset.digest,
                "gate": result.gate and result.gate.reason,
                "published": result.gate and result.gate.published,
            }
            named = {f"trainlane.{name}": _text(value or "") for name, value in facts.items()}
            tags |= {name: value for name, value in named.items() if value or name in self._found.data.tags}
        self._tag(tags)
        if not self._state.is_joined:
            self._client.set_terminated(
                self.id, _ENDINGS.get(status, "FAILED"), int(1000 * min(activity.last_change(run), time.time()))
            )

    def send_files(self) -> None:
        """These go last, as their store may be another service."""
        run = self._run
        for file in (run.report, run.result, run.settings):
            if file.exists():
                self._client.log_artifact(self.id, str(file))
        self._state.is_behind = False
        self._state.save(path_of(run))
