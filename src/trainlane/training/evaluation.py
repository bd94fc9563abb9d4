"""Evaluation across ranks, with every sample counted exactly once."""

import itertools
import time
from typing import Any

import torch
import torch.distributed as dist

from trainlane import console
from trainlane.evaluation.predictions import Row
from trainlane.tasks.base import Heartbeat, SupportsGeneration, Trainer
from trainlane.training.loader import BatchLoader
from trainlane.training.monitor import RankMonitor
from trainlane.training.parallel import Function, Parallel
from trainlane.training.world import broadcast_object
from trainlane.workspace.records import Phase, scalars


def gathered(rows: list[Row]) -> list[Row]:
    """All ranks' rows by their `index`, on rank 0. The others get none."""
    parts: list[Any] | None = [None] * dist.get_world_size() if dist.get_rank() == 0 else None
    dist.gather_object(rows, parts)
    return sorted(itertools.chain.from_iterable(parts or []), key=lambda row: row["index"])


@torch.no_grad()
def predict(
    function: Function, parallel: Parallel, loader: BatchLoader, monitor: RankMonitor, *, label: str = ""
) -> list[Row]:
    """Apply `function` to a split, and give rank 0 its rows. Progress is shown if it has a label."""
    was_training = parallel.model.training
    parallel.model.eval()
    steps, rank, size = loader.order.steps_per_epoch, dist.get_rank(), dist.get_world_size()
    progress = console.Progress(label, steps)
    rows: list[Row] = []
    monitor.enter(Phase.EVALUATING, slow=True)
    began = time.monotonic()
    for step, (micro_batch,) in enumerate(loader.steps(range(steps))):
        monitor.note_shapes(micro_batch.batch)
        made = parallel(function, loader.to_device(micro_batch))
        if micro_batch.is_real:  # a row for a whole batch gets its first sample's index
            indices = loader.order.batch(step, rank, size).tolist()
            rows += [{"index": index, **row} for index, row in zip(indices, made, strict=False)]
        monitor.report_progress()  # rank 0 may be done, and waiting
        monitor.learn(None if step + 1 == steps else time.monotonic() - began)  # the last has a new shape on some rank
        began = time.monotonic()
        monitor.enter(Phase.EVALUATING, slow=step + 1 == steps)  # ranks drift apart here, and meet only at the end
        if label and rank == 0:
            progress.update(step + 1)
    parallel.model.train(was_training)
    return gathered(rows)


def heartbeat(monitor: RankMonitor, phase: Phase, label: str = "") -> Heartbeat:
    """Progress is shown if it has a label."""
    progress = console.Progress(label, 0)
    monitor.enter(phase, slow=True)

    def beat(done: int, total: int) -> None:
        monitor.enter(phase, slow=True)
        if label and dist.get_rank() == 0:
            progress.total = total
            progress.update(done)

    return beat


@torch.no_grad()
def answer(task: SupportsGeneration, parallel: Parallel, loader: BatchLoader, beat: Heartbeat) -> list[Row]:
    """Generate the answers of a split, and give them to rank 0."""
    was_training = parallel.model.training
    parallel.model.eval()
    rows = parallel(lambda model, _: task.answer(model, loader.reader, beat), {})
    parallel.model.train(was_training)
    return gathered(rows)


def joined(rows: list[Row], answers: list[Row]) -> list[Row]:
    return [
        row | {name: value for name, value in made.items() if name != "example"}
        for row, made in zip(rows, answers, strict=True)
    ]


def evaluate(
    task: Trainer, parallel: Parallel, loader: BatchLoader, monitor: RankMonitor, *, with_answers: bool = False
) -> dict[str, Any]:
    """The metrics that are plain numbers, the same on every rank. Those of `eval.metrics` only `with_answers`."""
    rows = predict(task.measure, parallel, loader, monitor)
    if with_answers and isinstance(task, SupportsGeneration):
        rows = joined(rows, answer(task, parallel, loader, heartbeat(monitor, Phase.EVALUATING)))
    metrics = task.summarize(rows) if rows else {}
    shared: dict[str, Any] = broadcast_object(scalars(metrics))
    return shared
