"""A rank's part in the evaluate stage: it scores an exported model, and keeps the predictions."""

import itertools
import math
from dataclasses import dataclass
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
from trainlane.tasks.base import SupportsBaseline, SupportsGeneration, SupportsReference
from trainlane.training.evaluation import answer, heartbeat, joined, predict
from trainlane.training.parallel import Parallel
from trainlane.training.precomputing import Table, precompute
from trainlane.training.stages import Stages
from trainlane.workspace.records import Outcome, Phase

_GPU_SHARE = 0.7  # that a model's weights may take, which leaves room for a batch


@dataclass
class _Scored:
    """One model on one split."""

    metrics: dict[str, Any]
    rows: list[Row]
    examples: list[dict[str, str]]


class Scoring:
    """Only rank 0 has the rows and the metrics."""

    def __init__(self, stages: Stages) -> None:
        self._stages, self._task, self._monitor = stages, stages.task, stages.monitor
        self._is_first, self._wanted = stages.world.rank == 0, stages.settings.eval
        # Of another run's model only the evaluation split is scored, and the gate needs no baseline or examples.
        self._is_own = not stages.spec.model
        self._is_full = self._is_own or stages.attempt.run.is_evaluation
        self._with_baseline = self._task if isinstance(self._task, SupportsBaseline) and self._is_full else None
        self._references: dict[str, Table] = {}

    def run(self) -> Outcome:
        stages, attempt = self._stages, self._stages.attempt
        folder = attempt.run.model if self._is_own else attempt.run.workspace.root / stages.spec.model
        has_test = self._is_own and "test" in stages.manifest.splits
        splits = ["eval", "test"] if has_test else ["eval"]
        if isinstance(self._task, SupportsReference):
            self._references = self._of_reference(self._task, folder, splits)
            self._make_room()
        scored = self._of_model(self._load(folder), splits, "the trained model" if self._with_baseline else "the model")
        if self._with_baseline:
            self._add_baseline(self._with_baseline, scored)
            self._add_adapter(self._with_baseline, folder, scored["eval"])
        if self._is_first:
            attempt.check_lease()
            self._keep(scored["eval"].rows, "eval", attempt.run.predictions if self._is_own else attempt.predictions)
            if self._is_own:
                self._keep(scored["test"].rows if has_test else [], "test", attempt.run.test_predictions)
        test = scored["test"].metrics if has_test else None
        return Outcome(finished=True, evaluation=scored["eval"].metrics, test=test)

    def _load(self, folder: Path) -> nn.Module:
        try:
            return self._task.load(folder)
        except SafetensorError as error:
            raise TrainlaneError(
                f"The weights in {folder}, or those of its base model, are damaged ({error}). "
                "Remove a run's model folder and run again, to export it from the last checkpoint."
            ) from None

    def _parallelize(self, model: nn.Module) -> Parallel:
        settings, world = self._stages.settings, self._stages.world
        # The merged model of a QLoRA run, and its base, may be too large for a GPU that held them in 4 bits.
        if settings.model.method == "qlora" and world.device.type == "cuda":
            size = sum(weight.numel() for weight in model.parameters() if weight.is_cpu) * world.dtype.itemsize
            if size > _GPU_SHARE * torch.cuda.get_device_properties(world.device).total_memory:
                sharding = "fsdp" if settings.train.parallelism == "ddp" else settings.train.parallelism
                settings = settings.replace(train={"parallelism": sharding, "cpu_offload": True})
        return self._stages.parallelize(model, training=False, settings=settings)

    def _of_reference(self, task: SupportsReference, folder: Path, splits: list[str]) -> dict[str, Table]:
        parallel, label = self._parallelize(task.reference(folder)), f"computing {task.precomputed_name}"
        return {
            split: precompute(task, parallel, loader, self._monitor, loader.order.steps_per_epoch, label)
            for split, loader in zip(splits, map(self._stages.loader, splits), strict=True)
        }

    def _of_model(self, model: nn.Module, splits: list[str], which: str) -> dict[str, _Scored]:
        parallel, task = self._parallelize(model), self._task
        scored = {split: self._score(parallel, split, which) for split in splits}
        if self._wanted.lm_eval and isinstance(task, SupportsGeneration):
            beat = heartbeat(self._monitor, Phase.EVALUATING, f"running lm-eval on {which}")
            with torch.no_grad():
                scored["eval"].metrics |= parallel(lambda model, _: task.lm_eval(model, beat), {})
        return scored

    def _score(self, parallel: Parallel, split: str, which: str) -> _Scored:
        stages, task, loader = self._stages, self._task, self._stages.loader(split)
        loader.precomputed = self._references.get(split)
        label = f"evaluating {which}" if split == "eval" else f"scoring the test split with {which}"
        rows, answers = predict(task.measure, parallel, loader, self._monitor, label=label), list[Row]()
        if isinstance(task, SupportsGeneration) and (self._wanted.metrics or (self._is_full and split == "eval")):
            label = f"answering {'held-out' if split == 'eval' else 'test'} prompts with {which}"
            answers = answer(task, parallel, loader, heartbeat(self._monitor, Phase.GENERATING, label))
        if answers and self._wanted.metrics:
            rows = joined(rows, answers)
            self._tell_of(answers, which)
        summary = task.summarize(rows) if rows else {}
        if getattr(task, "measures_whole_batches", False):
            singly = predict(task.measure, parallel, stages.loader(split, batch_size=1), self._monitor)
            rows = singly if self._agree(metrics.values(rows), metrics.values(singly)) else []
        if rows and (parts := stages.manifest.details.get("mix")):
            summary["per_source"] = _per_source(rows, parts[split])
        return _Scored(summary, rows, [made["example"] for made in answers if "example" in made])

    def _tell_of(self, answers: list[Row], which: str) -> None:
        of = f"of {console.count(len(answers), 'answer')} of {which}"
        if cut := sum(made["cut"] for made in answers):
            console.note(
                f"{cut:,} {of} had not ended at eval.max_new_tokens={self._wanted.max_new_tokens} "
                "or the context's end, and are scored as they stand"
            )
        for name in self._wanted.names:
            if unscored := sum(name not in made["scores"] for made in answers):
                console.note(
                    f"{name} leaves out {unscored:,} {of}: the reference does not suit it, "
                    "or is cut at data.max_seq_length"
                )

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

    def _make_room(self) -> None:
        self._stages.free_memory()  # there may be room for only one model
        self._monitor.enter(Phase.LOADING_BASE_MODEL, slow=True)

    def _add_baseline(self, task: SupportsBaseline, scored: dict[str, _Scored]) -> None:
        self._make_room()
        before = self._of_model(task.baseline(), list(scored), "the base model")
        for new, old in zip(scored.values(), before.values(), strict=True):
            new.metrics |= _named("base", old.metrics)
            for row, earlier in zip(new.rows, old.rows, strict=True):
                row |= {f"base_{name}": earlier[name] for name in ("output", "scores") if name in earlier}
        pairs = zip(scored["eval"].examples, before["eval"].examples, strict=True)
        generations = [new | {"base_output": old["output"]} for new, old in pairs]
        scored["eval"].metrics["generations"] = generations
        for shown in generations:
            console.note(*(f"{name:>11}: {_shortened(text)}" for name, text in shown.items()))

    def _add_adapter(self, task: SupportsBaseline, folder: Path, scored: _Scored) -> None:
        self._make_room()
        if (model := task.unmerged(folder)) is not None:
            parallel, loader = self._stages.parallelize(model, training=False), self._stages.loader("eval")
            rows = predict(self._task.measure, parallel, loader, self._monitor, label="evaluating the unmerged adapter")
            scored.metrics |= _named("adapter", metrics.values(rows))


def _per_source(rows: list[Row], parts: list[tuple[str, int]]) -> list[dict[str, Any]]:
    """A mix's held-out samples lie source by source."""
    ends = itertools.accumulate(count for _, count in parts)
    return [
        {"source": source, "samples": count, **metrics.values(rows[end - count : end])}
        for (source, count), end in zip(parts, ends, strict=True)
    ]


def _named(prefix: str, found: dict[str, Any]) -> dict[str, float]:
    return {f"{prefix}_{name}": value for name, value in found.items() if isinstance(value, float)}


def _shortened(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 100 else f"{text[:60]} ... {text[-35:]}"
