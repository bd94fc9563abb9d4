"""Evaluation across ranks, with every sample counted exactly once."""

import time
from typing import Any

import torch
import torch.distributed as dist

from trainlane import console
from trainlane.tasks.base import Totals, Trainer
from trainlane.training.loader import BatchLoader
from trainlane.training.monitor import RankMonitor
from trainlane.training.parallel import Parallel
from trainlane.workspace.records import Phase


@torch.no_grad()
def evaluate(
    task: Trainer, parallel: Parallel, loader: BatchLoader, monitor: RankMonitor, *, label: str = ""
) -> dict[str, Any]:
    """Progress is shown if it has a label."""
    was_training = parallel.model.training
    parallel.model.eval()
    steps = loader.order.steps_per_epoch
    progress = console.Progress(label, steps)
    totals: Totals = {}
    monitor.enter(Phase.EVALUATING, slow=True)
    began = time.monotonic()
    for done, (micro_batch,) in enumerate(loader.steps(range(steps)), 1):
        for name, value in parallel(task.measure, loader.to_device(micro_batch)).items():
            counted = value if micro_batch.is_real else torch.zeros_like(value)
            totals[name] = totals.get(name, 0) + counted.double()
        monitor.learn(time.monotonic() - began)
        began = time.monotonic()
        monitor.enter(Phase.EVALUATING, slow=done == steps)  # ranks drift apart here, and meet only at the end
        if label:
            progress.update(done)
    for name in sorted(totals):
        dist.all_reduce(totals[name])
    parallel.model.train(was_training)
    return task.summarize(totals)
