"""Values that training never changes, such as a frozen backbone's features, computed once for each sample.

Every rank holds them all, as samples move between ranks. Rank 0 keeps them in the run's folder, for the next attempt.
"""

import contextlib
import secrets
import time
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from trainlane import console
from trainlane.tasks.base import SupportsPrecompute
from trainlane.training.loader import BatchLoader
from trainlane.training.monitor import RankMonitor
from trainlane.training.parallel import Parallel
from trainlane.training.world import broadcast_object
from trainlane.workspace.records import Phase

Table = NDArray[np.float32]  # a row for each sample of a split

_SAVE_SECONDS = 300


class Stopped(Exception):
    """The ranks were asked to stop, and what they had computed is kept."""


class Store:
    """`key` stands for all that the values, and the order of the samples, depend on."""

    def __init__(self, path: Path, key: str) -> None:
        self._path, self._key = path, key

    def read(self) -> tuple[Table, int] | None:
        """The table, and the steps whose samples it has. The archive's own checksums find any damage."""
        unreadable = (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile)
        with contextlib.suppress(*unreadable), self._path.open("rb") as file, np.load(file) as kept:
            if str(kept["key"]) == self._key:
                return kept["table"], int(kept["steps"])
        return None

    def write(self, table: Table, steps: int) -> None:
        temporary = self._path.with_name(f".{secrets.token_hex(6)}.npz")
        try:
            np.savez(temporary, table=table, steps=steps, key=self._key)
            temporary.replace(self._path)
        finally:
            temporary.unlink(missing_ok=True)


@torch.no_grad()
def precompute(
    task: SupportsPrecompute,
    parallel: Parallel,
    loader: BatchLoader,
    monitor: RankMonitor,
    steps: int,
    label: str,
    store: Store | None = None,
) -> Table:
    """For the samples of the loader's first steps. Only with a store can it be stopped."""
    order, rank, size = loader.order, dist.get_rank(), dist.get_world_size()
    monitor.enter(Phase.PRECOMPUTING, slow=True)
    kept = broadcast_object(store.read() if store and rank == 0 else None)
    table: Table = kept[0] if kept else np.zeros((order.samples, task.precomputed_width), np.float32)
    first, progress, saved = kept[1] if kept else 0, console.Progress(label, steps), time.monotonic()
    was_training = parallel.model.training
    parallel.model.eval()
    for done, micro_batches in enumerate(loader.steps(range(first, steps)), first + 1):
        made = [np.empty((0, task.precomputed_width), np.float32)]
        for micro_batch in micro_batches:
            monitor.enter(Phase.PRECOMPUTING, slow=True)
            if micro_batch.is_real or parallel.needs_all_ranks:
                values = parallel(task.precompute, loader.to_device(micro_batch)).float().cpu().numpy()
                made += [values] if micro_batch.is_real else []
        parts: list[Any] = [None] * size
        dist.all_gather_object(parts, (order.batch(done - 1, rank, size), np.vstack(made), monitor.stop_requested))
        for ids, values, _ in parts:
            table[ids] = values
        must_stop = store is not None and any(part[2] for part in parts)
        if rank == 0:
            progress.update(done)
            if store and (must_stop or done == steps or time.monotonic() > saved + _SAVE_SECONDS):
                store.write(table, done)
                saved = time.monotonic()
        if must_stop:
            raise Stopped
    parallel.model.train(was_training)
    parallel.state()  # a sharded model is left partly gathered
    return table
