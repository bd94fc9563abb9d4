"""Turns steps into a rank's batches. Having no state of its own, it resumes from a step number."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

from trainlane.data.order import Ids, Order, Window, mix
from trainlane.data.parallel import chunks, ordered_map
from trainlane.data.shards.reader import Samples, SplitReader
from trainlane.tasks.base import Batch, RowWise, Seeds, Task
from trainlane.training.world import World

_Piece = tuple[Samples, Seeds | None, list[int]]  # of one or several parts, with the size of each


@dataclass(frozen=True)
class Part:
    """One of a step's micro-batches. A stand-in counts for nothing, and only keeps the ranks in step."""

    batch: Batch
    is_real: bool
    arrival: torch.cuda.Event | None = None  # of a batch that is on its way to a GPU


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
        self._repeated: dict[int, Part] | None = {} if repeat else None
        self._stand_in: Part | None = None
        self._copies = torch.cuda.Stream(world.device) if world.device.type == "cuda" else None
        # The same on every rank, because sharded models communicate in each pass.
        self._parts = -(-order.global_batch // (world.size * batch_size))
        self._together = max(task.collates_at_once // batch_size, 1) if isinstance(task, RowWise) and not repeat else 1

    def first(self, count: int) -> Part:
        """The split's first samples, the same on every rank."""
        samples = self._reader.read(np.arange(min(count, self.order.samples)))
        return replace(self._make(samples, None), is_real=False)

    def stand_in(self) -> Part:
        if self._stand_in is None:
            self._stand_in = self.first(1)
        return self._stand_in

    def steps(self, steps: range) -> Iterator[list[Part]]:
        made = ordered_map(self._collate_several, self._pieces(steps), self._world.loader_threads)
        parts = itertools.chain.from_iterable(made)
        while step := list(itertools.islice(parts, self._parts)):
            yield step

    def _read(self, window: Window) -> tuple[Window, Samples]:
        return window, self._reader.read(window.ids)

    def _pieces(self, steps: range) -> Iterator[_Piece]:
        windows = self.order.windows(steps, self._world.rank, self._world.size)
        for window, samples in ordered_map(self._read, windows, workers=1):  # the next is read during this one
            seeds = None if self.order.seed is None else mix(self.order.seed, window.epoch, window.ids, 1)
            for group in chunks(self._rows_of_parts(window, steps), self._together):
                rows = np.concatenate(group)
                yield samples.take(rows), None if seeds is None else seeds[rows], list(map(len, group))

    def _rows_of_parts(self, window: Window, steps: range) -> Iterator[Ids]:
        for step in range(max(steps.start, window.steps.start), min(steps.stop, window.steps.stop)):
            mine = window.at(step)
            for part in range(self._parts):
                yield mine[part * len(mine) // self._parts : (part + 1) * len(mine) // self._parts]

    def _collate_several(self, piece: _Piece) -> list[Part]:
        samples, seeds, sizes = piece
        whole = self._collate(samples, seeds)
        if len(sizes) == 1 or not whole.is_real:
            return [whole] * len(sizes)
        batches = zip(*(tensor.split_with_sizes(sizes) for tensor in whole.batch.values()), strict=True)
        return [
            Part(dict(zip(whole.batch, tensors, strict=True)), True, whole.arrival) if size else self.stand_in()
            for size, tensors in zip(sizes, batches, strict=True)
        ]

    def _collate(self, samples: Samples, seeds: Seeds | None) -> Part:
        if not len(samples):
            return self.stand_in()
        if self._repeated is not None and len(samples) in self._repeated:
            return self._repeated[len(samples)]
        part = self._make(samples, seeds)
        if self._repeated is not None:
            self._repeated[len(samples)] = part
        return part

    def _make(self, samples: Samples, seeds: Seeds | None) -> Part:
        """Copies, and whatever the task does on the GPU, run on a stream of their own beside the earlier steps."""
        if self._copies is None:
            return Part(self._task.collate(samples, seeds), is_real=True)
        with torch.cuda.device(self._world.device), torch.cuda.stream(self._copies):
            batch = {
                name: tensor if name.startswith("cpu_") or tensor.is_cuda else tensor.pin_memory()
                for name, tensor in self._task.collate(samples, seeds).items()
            }
            return Part(self._moved(batch), is_real=True, arrival=torch.cuda.current_stream().record_event())

    def _moved(self, batch: Batch) -> Batch:
        return {
            name: tensor if name.startswith("cpu_") else tensor.to(self._world.device, non_blocking=True)
            for name, tensor in batch.items()
        }

    def to_device(self, part: Part) -> Batch:
        if part.arrival is None:
            return self._moved(part.batch)
        stream = torch.cuda.current_stream(self._world.device)
        stream.wait_event(part.arrival)
        for tensor in part.batch.values():
            if tensor.is_cuda:  # its memory must not go to the next batch while this stream still needs it
                tensor.record_stream(stream)
        return dict(part.batch)
