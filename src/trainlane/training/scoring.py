"""A rank's part in the evaluate stage: it scores an exported model, and keeps the predictions."""

import gc
import math
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn

from trainlane import console
from trainlane.data.shards import identity
from trainlane.errors import TrainlaneError
from trainlane.evaluation import metrics, predictions
from trainlane.evaluation.predictions import Row
from trainlane.tasks.base import SupportsBaseline
from trainlane.training.evaluation import predict
from trainlane.training.parallel import Parallel
from trainlane.training.stages import Stages
from trainlane.workspace.records import Outcome, Phase

_GENERATIONS = 3


class Scoring:
    """Only rank 0 has the rows and the metrics."""

    def __init__(self, stages: Stages) -> None:
        self._stages, self._task, self._monitor = stages, stages.task, stages.monitor
        self._is_first = stages.world.rank == 0
        # Of another run's model, only the metrics of the evaluation split are wanted.
        self._is_own = not stages.spec.model
        self._with_baseline = self._task if isinstance(self._task, SupportsBaseline) and self._is_own else None

    def run(self) -> Outcome:
        stages, attempt = self._stages, self._stages.attempt
        folder = attempt.run.model if self._is_own else attempt.run.workspace.root / stages.spec.model
        parallel = stages.parallelize(self._load(folder), training=False)
        which = "the trained model" if self._with_baseline else "the model"
        evaluation, rows = self._score(parallel, "eval", f"evaluating {which}")
        test, test_rows = None, list[Row]()
        if self._is_own and "test" in stages.manifest.splits:
            test, test_rows = self._score(parallel, "test", "scoring the test split")
        if self._with_baseline:
            outputs = self._generate(self._with_baseline, parallel, which)
            del parallel
            evaluation |= self._of_baseline(self._with_baseline, outputs)
        if self._is_first:
            attempt.check_lease()
            self._keep(rows, "eval", attempt.run.predictions if self._is_own else attempt.predictions)
            if self._is_own:
                self._keep(test_rows, "test", attempt.run.test_predictions)
        return Outcome(finished=True, evaluation=evaluation, test=test)

    def _load(self, folder: Path) -> nn.Module:
        try:
            return self._task.load(folder)
        except SafetensorError as error:
            raise TrainlaneError(
                f"The weights in {folder}, or those of its base model, are damaged ({error}). "
                "Remove a run's model folder and run again, to export it from the last checkpoint."
            ) from None

    def _score(self, parallel: Parallel, split: str, label: str) -> tuple[dict[str, Any], list[Row]]:
        stages, measure = self._stages, self._task.measure
        rows = predict(measure, parallel, stages.loader(split), self._monitor, label=label)
        summary = self._task.summarize(rows) if rows else {}
        if getattr(self._task, "measures_whole_batches", False):
            singly = predict(measure, parallel, stages.loader(split, batch_size=1), self._monitor)
            rows = singly if self._agree(metrics.values(rows), metrics.values(singly)) else []
        return summary, rows

    def _agree(self, by_batches: dict[str, float], singly: dict[str, float]) -> bool:
        for name, value in by_batches.items():
            if not math.isclose(value, singly.get(name, math.nan), rel_tol=0.02, abs_tol=0.002):
                console.note(f"no predictions are kept, as {name} depends on which samples share a batch")
                return False
        return True

    def _keep(self, rows: list[Row], split: str, path: Path) -> None:
        if not rows:
            path.unlink(missing_ok=True)
            return
        dataset = self._stages.dataset
        ids, names = identity.sample_ids(dataset, split).tolist(), identity.sample_names(dataset, split)
        sources = [{"source": name} for name in names] or [{}] * len(rows)
        predictions.write(
            path,
            ({"id": identity.as_text(i), **source, **row} for i, source, row in zip(ids, sources, rows, strict=True)),
        )

    def _of_baseline(self, task: SupportsBaseline, outputs: list[dict[str, Any]]) -> dict[str, Any]:
        gc.collect()  # there may be room for only one model
        self._monitor.enter(Phase.LOADING_BASE_MODEL, slow=True)
        parallel = self._stages.parallelize(task.baseline(), training=False)
        before, _ = self._score(parallel, "eval", "evaluating the base model")
        earlier = self._generate(task, parallel, "the base model")
        generations = [new | {"base_output": old["output"]} for new, old in zip(outputs, earlier, strict=True)]
        for shown in generations if self._is_first else []:
            console.note(*(f"{name:>11}: {_shortened(text)}" for name, text in shown.items()))
        found = {f"base_{name}": value for name, value in before.items() if isinstance(value, float)}
        return found | {"generations": generations}

    def _generate(self, task: SupportsBaseline, parallel: Parallel, which: str) -> list[dict[str, Any]]:
        self._monitor.enter(Phase.GENERATING, slow=True)
        if not self._is_first and not parallel.needs_all_ranks:
            return []
        if self._is_first:
            console.note(f"answering held-out prompts with {which}")
        loader = self._stages.loader("eval")
        with torch.no_grad():
            outputs: list[dict[str, Any]] = parallel(task.generate, loader.to_device(loader.first(_GENERATIONS)))
        return outputs


def _shortened(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 100 else f"{text[:60]} ... {text[-35:]}"
