"""Turns steps into a rank's batches. Having no state of its own, it resumes from a step number."""

import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray

from trainlane.data.order import Ids, Order, Window, mix
from trainlane.data.parallel import chunks, ordered_map
from trainlane.data.shards.reader import Samples, SplitReader
from trainlane.tasks.base import Batch, Seeds, SupportsBulkCollate, SupportsMixing, Trainer
from trainlane.training.partners import Partners
from trainlane.training.world import World

_Piece = tuple[Samples, Seeds | None, list[int]]  # of one or several micro-batches, with the size of each


@dataclass(frozen=True)
class MicroBatch:
    """One of a step's micro-batches. A padding batch counts for nothing, and only keeps the ranks in step."""

    batch: Batch
    is_real: bool
    arrival: torch.cuda.Event | None = None  # of a batch that is on its way to a GPU
    flops: float = 0


@dataclass
class Totals:
    """Of the steps after the first, which fills the loader."""

    steps: int = 0
    flops: float = 0
    waiting_seconds: float = 0
    reading_seconds: float = 0  # the part of that wait in which samples had not yet been read


class BatchLoader:
    def __init__(
        self,
        reader: SplitReader,
        order: Order,
        task: Trainer,
        world: World,
        batch_size: int,
        *,
        repeat: bool = False,
    ) -> None:
        """With `repeat`, one batch of each size is decoded and then served again and again."""
        self.reader, self.order = reader, order
        self.count_flops: Callable[[Batch, int], float] | None = None  # of a batch of so many samples
        self.totals = Totals()
        self.precomputed: NDArray[np.float32] | None = None  # a row for each sample
        self._task, self._world = task, world
        self._repeated: dict[int, MicroBatch] | None = {} if repeat else None
        self._padding_batch: MicroBatch | None = None
        self._copies = torch.cuda.Stream(world.device) if world.device.type == "cuda" else None
        # The same on every rank, because sharded models communicate in each pass.
        self._per_step = -(-order.global_batch // (world.size * batch_size))
        mixes = isinstance(task, SupportsMixing) and task.mixes_samples and order.seed is not None
        self._partners = Partners(order, reader) if mixes else None
        is_bulk = isinstance(task, SupportsBulkCollate) and not (repeat or mixes)
        self._together = max(cast(SupportsBulkCollate, task).collates_at_once // batch_size, 1) if is_bulk else 1

    def padding_batch(self) -> MicroBatch:
        if self._padding_batch is None:
            self._padding_batch = replace(self._make(self.reader.read(np.arange(1)), None), is_real=False, flops=0)
        return self._padding_batch

    def steps(self, steps: range) -> Iterator[list[MicroBatch]]:
        made = ordered_map(self._collate_several, self._pieces(steps), self._world.loader_threads)
        micro_batches = itertools.chain.from_iterable(made)
        for number in range(len(steps)):
            began = time.perf_counter()
            step = list(itertools.islice(micro_batches, self._per_step))
            if number:
                self.totals.steps += 1
                self.totals.flops += sum(micro_batch.flops for micro_batch in step)
                self.totals.waiting_seconds += time.perf_counter() - began
            else:
                self.totals = Totals()
            yield step

    def _read(self, window: Window) -> tuple[Window, Samples]:
        return window, self.reader.read(window.ids)

    def _pieces(self, steps: range) -> Iterator[_Piece]:
        windows = self.order.windows(steps, self._world.rank, self._world.size)
        began = time.perf_counter()
        for window, samples in ordered_map(self._read, windows, workers=1):  # the next is read during this one
            self.totals.reading_seconds += time.perf_counter() - began
            seeds = None if self.order.seed is None else mix(self.order.seed, window.epoch, window.ids, 1)
            for group in chunks(self._micro_batch_rows(window, steps), self._together):
                rows, sizes = np.concatenate([part for _, part in group]), [len(part) for _, part in group]
                if self._partners and len(rows):
                    mixed = self._partners.add_to(samples.take(rows), group[0][0])
                    yield mixed, mix(self.order.seed or 0, window.epoch, mixed.ids, 1), sizes
                else:
                    yield samples.take(rows), None if seeds is None else seeds[rows], sizes
            began = time.perf_counter()

    def _micro_batch_rows(self, window: Window, steps: range) -> Iterator[tuple[int, Ids]]:
        for step in range(max(steps.start, window.steps.start), min(steps.stop, window.steps.stop)):
            mine = window.at(step)
            for index in range(self._per_step):
                yield step, mine[index * len(mine) // self._per_step : (index + 1) * len(mine) // self._per_step]

    def _collate_several(self, piece: _Piece) -> list[MicroBatch]:
        samples, seeds, sizes = piece
        whole = self._collate(samples, seeds)
        if len(sizes) == 1 or not whole.is_real:
            return [whole] * len(sizes)
        batches = zip(*(tensor.split_with_sizes(sizes) for tensor in whole.batch.values()), strict=True)
        flops = whole.flops / len(samples)
        return [
            MicroBatch(dict(zip(whole.batch, tensors, strict=True)), True, whole.arrival, flops * size)
            if size
            else self.padding_batch()
            for size, tensors in zip(sizes, batches, strict=True)
        ]

    def _collate(self, samples: Samples, seeds: Seeds | None) -> MicroBatch:
        if not len(samples):
            return self.padding_batch()
        if self._repeated is not None and len(samples) in self._repeated:
            return self._repeated[len(samples)]
        micro_batch = self._make(samples, seeds)
        if self._repeated is not None:
            self._repeated[len(samples)] = micro_batch
        return micro_batch

    def _make(self, samples: Samples, seeds: Seeds | None) -> MicroBatch:
        """Copies, and whatever the task does on the GPU, run on a stream of their own beside the earlier steps."""
        if self._copies is None:
            return self._on_host(samples, seeds)
        with torch.cuda.device(self._world.device), torch.cuda.stream(self._copies):
            made = self._on_host(samples, seeds)
            batch = {
                name: tensor if name.startswith("cpu_") or tensor.is_cuda else tensor.pin_memory()
                for name, tensor in made.batch.items()
            }
            return replace(made, batch=self._moved(batch), arrival=torch.cuda.current_stream().record_event())

    def _on_host(self, samples: Samples, seeds: Seeds | None) -> MicroBatch:
        if self.precomputed is not None:
            samples = replace(samples, precomputed=self.precomputed[samples.ids])
        batch = self._task.collate(samples, seeds)
        own = len(samples if samples.partners is None else samples.partners)
        return MicroBatch(batch, is_real=True, flops=self.count_flops(batch, own) if self.count_flops else 0)

    def _moved(self, batch: Batch) -> Batch:
        return {
            name: tensor if name.startswith("cpu_") else tensor.to(self._world.device, non_blocking=True)
            for name, tensor in batch.items()
        }

    def to_device(self, micro_batch: MicroBatch) -> Batch:
        if micro_batch.arrival is None:
            return self._moved(micro_batch.batch)
        stream = torch.cuda.current_stream(self._world.device)
        stream.wait_event(micro_batch.arrival)
        for tensor in micro_batch.batch.values():
            if tensor.is_cuda:  # its memory must not go to the next batch while this stream still needs it
                tensor.record_stream(stream)
        return dict(micro_batch.batch)
