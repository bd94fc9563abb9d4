"""Scores the current model on a run's evaluation split, as the model that it was published as."""

import contextlib
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainlane import console
from trainlane.data.shards.format import MANIFEST, Manifest
from trainlane.errors import InputError, Interrupted, TrainlaneError
from trainlane.evaluation import metrics, predictions
from trainlane.evaluation.predictions import Row
from trainlane.launch.base import is_same_work
from trainlane.launch.registry import launcher_for
from trainlane.launch.restarts import run_job
from trainlane.settings import Settings
from trainlane.stages import kept, lineage, own_code
from trainlane.stages.pointers import DatasetPointer
from trainlane.stages.task_code import TaskCode
from trainlane.workspace import RunFolder
from trainlane.workspace.files import key_of
from trainlane.workspace.models import ModelFolder, Provenance
from trainlane.workspace.records import DamagedRecord, JobSpec, Outcome, scalars

_PREPROCESSING = ("image_size", "crop_mode")  # the data settings that are a model's, and not a dataset's
_PROMPTING = ("chat_template", "chat_template_kwargs", "special_tokens")


class Incomparable(Exception):
    """Its text says why, and follows "as"."""


@dataclass(frozen=True)
class _Candidate:
    """What of a new model's provenance is known before it is trained."""

    settings: dict[str, Any]
    dataset: str
    dataset_digest: str
    classes: list[str]
    base_model: str
    base_model_digest: str


def job_in_advance(
    run: RunFolder, settings: Settings, data: DatasetPointer, base_model: str, base_model_digest: str
) -> JobSpec | None:
    """The job that the gate would have to start, for the run's own job to do while it has the nodes."""
    if not (settings.gate.metric and settings.gate.no_worse):
        return None
    models = ModelFolder(run.workspace, settings.gate.name)
    with contextlib.suppress(InputError, OSError, Incomparable):  # these are for the gate to report
        if version := models.current_version():
            classes = Manifest.load(run.workspace.root / data.path / MANIFEST).classes
            written = settings.model_dump(mode="json")
            new = _Candidate(written, data.path, data.digest, classes, base_model, base_model_digest)
            return CurrentModel(run, new, models, version).job_in_advance()
    return None


class CurrentModel:
    def __init__(self, run: RunFolder, new: Provenance | _Candidate, models: ModelFolder, version: str) -> None:
        self._run, self._new, self._models, self.version = run, new, models, version
        self.made = models.verified(version)
        self._settings, self._theirs = (Settings.model_validate(made.settings) for made in (new, self.made))
        self._is_same_data = new.dataset_digest == self.made.dataset_digest
        self._code: Path | None = None  # its own, where it is to be scored with that
        self._scores_alike = True
        self.caveats: list[str] = []

    def check(self) -> None:
        new, made, ours, theirs = self._new, self.made, self._settings, self._theirs
        if ours.task != theirs.task or ours.kind != theirs.kind:
            raise Incomparable("their tasks differ")
        if ours.spec.has_base_model and new.base_model_digest != made.base_model_digest:
            raise Incomparable("their base models differ")
        if ours.model.new_tokens != theirs.model.new_tokens[: len(ours.model.new_tokens)]:
            raise Incomparable(f"{self.version} does not have this run's model.new_tokens")
        if not self._is_same_data:
            self._check_data()
        if lost := sorted(set(made.classes) - set(new.classes)):
            shown = console.some(list(map(repr, lost)))
            raise Incomparable(f"their classes differ: this run's data has lost or renamed {shown}")
        if self._is_users_task:
            self._choose_code()

    def _check_data(self) -> None:
        ours, theirs = self._settings, self._theirs
        if ours.train.script or theirs.train.script:
            raise Incomparable("the data has changed, and only its own script can evaluate that model")
        for name in _PROMPTING:
            if getattr(ours.data, name) != getattr(theirs.data, name):
                raise Incomparable(f"data.{name} has changed, so that model would get prompts that it has not learnt")
        self.caveats += lineage.unmatched(ours, theirs)
        if ours.data.max_side != theirs.data.max_side:
            size = f"shrunk to {ours.data.max_side} px" if ours.data.max_side else "at their full size"
            self.caveats.append(f"data.max_side has changed, and both models were scored on images {size}")

    @property
    def _is_users_task(self) -> bool:
        return ":" in self._theirs.task and not self._theirs.task.startswith("trainlane.")

    def _choose_code(self) -> None:
        """Its weights need the code that built them, and a metric must mean the same for both models."""
        folder, files = kept.code(self._models, self.version, self.made)
        if folder is None:
            return
        ours, theirs = TaskCode(own_code.copied(self._run)), TaskCode(files)
        self._scores_alike = not self._settings.train.code or ours.scores_like(theirs)
        if self._scores_alike:
            self._code = folder
        elif ours.builds_like(theirs):
            self.caveats.append("the task's `score` has changed, and both models were scored with the new one")
        else:
            raise Incomparable("the task's model and its `score` have both changed, so no code can score both alike")

    def score(self, metric: str, *, with_rows: bool) -> tuple[dict[str, float], list[Row]]:
        """Its metrics, and its predictions if it has any. No job is started where those that it stored will do."""
        ours, theirs = self._settings, self._theirs
        if ours.train.script or theirs.train.script:
            return self.made.evaluation, []
        stored = metrics.of(self.stored_rows) if with_rows else self.made.evaluation
        if self._was_scored_alike and metric in stored:
            return self.made.evaluation, self.stored_rows
        return self._scored_in_advance() or self._by_job()

    @property
    def _was_scored_alike(self) -> bool:
        """A user's metric may have changed, and a user's task may read any setting."""
        ours, theirs = self._settings.eval, self._theirs.eval
        return self._is_same_data and ours == theirs and not ours.functions and not self._is_users_task

    def job_in_advance(self) -> JobSpec | None:
        # One process cannot import two versions of a user's task.
        if self._is_users_task or self._settings.train.script or self._theirs.train.script:
            return None
        self.check()
        if self._was_scored_alike and self._settings.gate.metric in self.made.evaluation and self.stored_rows:
            return None
        return self._keyed_spec()

    def _keyed_spec(self) -> JobSpec:
        return self._spec().model_copy(update={"model_key": key_of(self.made.files)})

    def _scored_in_advance(self) -> tuple[dict[str, float], list[Row]] | None:
        if not (name := self._run.state().evaluated_by):
            return None
        attempt = self._run.attempt(name)
        spec, outcome = JobSpec.peek(attempt.spec), Outcome.peek(attempt.outcome)
        if spec and outcome and outcome.published_evaluation and is_same_work(spec.then_score, self._keyed_spec()):
            with contextlib.suppress(DamagedRecord):
                if len(rows := predictions.read(attempt.predictions)) == outcome.published_evaluation.get("samples"):
                    return scalars(outcome.published_evaluation), rows
        return None

    @functools.cached_property
    def stored_rows(self) -> list[Row]:
        """Its predictions on its own evaluation split."""
        path = self._models.kept(self.version, kept.PREDICTIONS)
        return predictions.read(path) if path else []

    def _by_job(self) -> tuple[dict[str, float], list[Row]]:
        console.note(f"evaluating the current model, {self.version}, on this run's data")
        lacks_code = self._is_users_task and self._scores_alike and self._code is None
        try:
            attempt, outcome = run_job(launcher_for(self._settings), self._run, self._spec())
        except TrainlaneError as error:
            if not lacks_code or isinstance(error, Interrupted):
                raise
            failure = str(error).splitlines()[0].rstrip(".")
            raise Incomparable(f"its code was not kept, and with this run's code it failed ({failure})") from None
        if lacks_code:
            self.caveats.append(f"the code of {self.version} was not kept, so it was scored with this run's")
        return scalars(outcome.evaluation), predictions.read(attempt.predictions)

    def _spec(self) -> JobSpec:
        new, made, workspace = self._new, self.made, self._run.workspace
        theirs = self._theirs.model_dump(mode="json")
        data = new.settings["data"] | {name: theirs["data"][name] for name in _PREPROCESSING}
        base_model = new.base_model if new.base_model_digest == made.base_model_digest else made.base_model
        manifest = kept.manifest(self._models, self.version, made)
        return JobSpec(
            stage="evaluate",
            settings=new.settings | {"model": theirs["model"], "lora": theirs["lora"], "data": data},
            dataset=new.dataset,
            base_model=base_model if (workspace.root / base_model).exists() else "",
            model=workspace.portable(self._models.path / self.version),
            code=workspace.portable(self._code) if self._code else "",
            classes=made.classes if made.classes != new.classes else [],
            trained_details=manifest.details if manifest else {},
        )
