"""Scores the current model on a run's evaluation split, as the model that it was published as."""

import functools
from pathlib import Path

from trainlane import console
from trainlane.errors import Interrupted, TrainlaneError
from trainlane.evaluation import metrics, predictions
from trainlane.evaluation.predictions import Row
from trainlane.launch.registry import launcher_for
from trainlane.launch.restarts import run_job
from trainlane.settings import Settings
from trainlane.stages import kept, lineage, own_code
from trainlane.stages.task_code import TaskCode
from trainlane.workspace import RunFolder
from trainlane.workspace.models import ModelFolder, Provenance
from trainlane.workspace.records import JobSpec, scalars

_PREPROCESSING = ("image_size", "crop_mode")  # the data settings that are a model's, and not a dataset's
_PROMPTING = ("chat_template", "chat_template_kwargs", "special_tokens")


class Incomparable(Exception):
    """Its text says why, and follows "as"."""


class CurrentModel:
    def __init__(self, run: RunFolder, new: Provenance, models: ModelFolder, version: str) -> None:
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
        # A user's metric may have changed, and a user's task may read any setting.
        is_alike = ours.eval == theirs.eval and not ours.eval.functions and not self._is_users_task
        stored = metrics.of(self.stored_rows) if with_rows else self.made.evaluation
        if self._is_same_data and is_alike and metric in stored:
            return self.made.evaluation, self.stored_rows
        return self._by_job()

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
