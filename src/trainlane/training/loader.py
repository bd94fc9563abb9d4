"""Turns steps into a rank's batches. Having no state of its own, it resumes from a step number."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from trainlane.data.order import Order, Window, mix
from trainlane.data.parallel import ordered_map
from trainlane.data.shards.reader import Samples, SplitReader
from trainlane.tasks.base import Batch, Seeds, Task
from trainlane.training.world import World


@dataclass(frozen=True)
class Part:
    """One of a step's micro-batches. A stand-in counts for nothing, and only keeps the ranks in step."""

    batch: Batch
    is_real: bool


class Loader:
    def __init__(
        self,
        reader: SplitReader,
        order: Order,
        task: Task,
        world: World,
        batch_size: int,
        *,
        repeat: bool = False,
    ) -> None:
        """With `repeat`, one batch of each size is decoded and then served again and again."""
        self.order = order
        self._reader, self._task, self._world = reader, task, world
        self._repeated: dict[int, Batch] | None = {} if repeat else None
        self._stand_in: Batch | None = None
        # The same on every rank, because sharded models communicate in each pass.
        self._parts = -(-order.global_batch // (world.size * batch_size))

    def first(self, count: int) -> Part:
        """The split's first samples, the same on every rank."""
        samples = self._reader.read(np.arange(min(count, self.order.samples)))
        return Part(self._task.collate(samples, None), is_real=False)

    def stand_in(self) -> Part:
        if self._stand_in is None:
            self._stand_in = self.first(1).batch
        return Part(self._stand_in, is_real=False)

    def steps(self, steps: range) -> Iterator[list[Part]]:
        parts = ordered_map(self._collate, self._pieces(steps), self._world.loader_threads)
        while step := list(itertools.islice(parts, self._parts)):
            yield step

    def _read(self, window: Window) -> tuple[Window, Samples]:
        return window, self._reader.read(window.ids)

    def _pieces(self, steps: range) -> Iterator[tuple[Samples, Seeds | None]]:
        windows = self.order.windows(steps, self._world.rank, self._world.size)
        for window, samples in ordered_map(self._read, windows, workers=1):  # the next is read during this one
            seeds = None if self.order.seed is None else mix(self.order.seed, window.epoch, window.ids, 1)
            for step in range(max(steps.start, window.steps.start), min(steps.stop, window.steps.stop)):
                mine = window.at(step)
                for part in range(self._parts):
                    rows = mine[part * len(mine) // self._parts : (part + 1) * len(mine) // self._parts]
                    yield samples.take(rows), None if seeds is None else seeds[rows]

    def _collate(self, piece: tuple[Samples, Seeds | None]) -> Part:
        samples, seeds = piece
        if not len(samples):
            return self.stand_in()
        if self._repeated is not None and len(samples) in self._repeated:
            return Part(self._repeated[len(samples)], is_real=True)
        batch = self._task.collate(samples, seeds)
        if self._world.device.type == "cuda":
            batch = {name: tensor.pin_memory() for name, tensor in batch.items()}
        if self._repeated is not None:
            self._repeated[len(samples)] = batch
        return Part(batch, is_real=True)

    def to_device(self, part: Part) -> Batch:
        return {
            name: tensor if name.startswith("cpu_") else tensor.to(self._world.device, non_blocking=True)
            for name, tensor in part.batch.items()
        }
