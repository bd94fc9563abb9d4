"""Who reads what: a pure function of (sample count and size, seed, step, global batch, rank, world size).

A full shuffle would make every read a small one. The shards were shuffled once when written, so an epoch
shuffles only *blocks* of a few megabytes, and cuts the resulting sequence into *windows*. Each slot of the
global batch is a *lane* that owns one stretch of a window and serves it in a random order, one sample a step.
A rank serves a run of lanes, so it reads one stretch of each window, in a few large reads.

Nothing but the choice of lanes depends on the world size, and the step number is the only state.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]

# Stored checkpoints continue in this order, so neither these figures nor `mix` may change.
_BLOCK_BYTES = 4 << 20
_WINDOW_BYTES = 128 << 20
_LANE_BYTES = (512 << 10, 2 << 20)
_MIN_BLOCKS = 8


def mix(*values: int | NDArray[np.integer]) -> NDArray[np.uint64]:
    """Hash integers with SplitMix64's finaliser. Unlike a library's generator, it is the same for ever."""
    state = np.zeros(1, np.uint64)
    for value in values:
        state = state + np.asarray(value).astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state ^= state >> np.uint64(31)
    return state


def permutation(count: int, *seeds: int) -> Ids:
    return np.argsort(mix(*seeds, np.arange(count)), kind="stable")


@dataclass(frozen=True)
class Window:
    """One rank's part of a run of steps."""

    epoch: int
    first_step: int
    ids: Ids  # the samples, in the order in which they are best read
    slots: Ids  # for each step and lane, a position in `ids`; -1 in an epoch's short last step

    def at(self, step: int) -> Ids:
        row: Ids = self.slots[step - self.first_step]
        return row[row >= 0]

    @property
    def steps(self) -> range:
        return range(self.first_step, self.first_step + len(self.slots))


@dataclass(frozen=True)
class Order:
    samples: int
    sample_bytes: int
    global_batch: int
    seed: int | None  # None reads in stored order, for evaluation

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.samples // self.global_batch)

    @property
    def _window_steps(self) -> int:
        lane_bytes = min(max(_WINDOW_BYTES // self.global_batch, _LANE_BYTES[0]), _LANE_BYTES[1])
        return max(lane_bytes // self.sample_bytes, 1)

    def lanes(self, rank: int, world_size: int) -> range:
        return range(rank * self.global_batch // world_size, (rank + 1) * self.global_batch // world_size)

    def window(self, step: int, rank: int, world_size: int) -> Window:
        """The window that holds `step`, counted from 0 over all epochs."""
        epoch, within = divmod(step, self.steps_per_epoch)
        number, into = divmod(within, self._window_steps)
        start = number * self._window_steps * self.global_batch
        size = min(self._window_steps * self.global_batch, self.samples - start)
        mine = self.lanes(rank, world_size)
        # Longer lanes are spread evenly, so a short last step is shared evenly between ranks.
        bounds = np.arange(mine.start, mine.stop + 1) * size // self.global_batch
        lengths = np.diff(bounds)
        turns = np.arange(-(-size // self.global_batch))[:, None]
        slots = bounds[:-1] - bounds[0] + turns
        ids = np.arange(start + bounds[0], start + bounds[-1])
        if self.seed is not None:
            keys = mix(self.seed, epoch, start + bounds[0] + slots) >> np.uint64(1)
            keys[turns >= lengths] = np.iinfo(np.uint64).max
            slots = np.take_along_axis(slots, np.argsort(keys, axis=0, kind="stable"), axis=0)
            ids = self._shuffle(ids, self.seed, epoch)
        return Window(epoch, step - into, ids, np.where(turns < lengths, slots, -1))

    def windows(self, steps: range, rank: int, world_size: int) -> Iterator[Window]:
        step = steps.start
        while step < steps.stop:
            window = self.window(step, rank, world_size)
            yield window
            step = window.steps.stop

    def batch(self, step: int, rank: int = 0, world_size: int = 1) -> Ids:
        """A rank's samples in one step. All ranks' together, in rank order, are the global batch."""
        window = self.window(step, rank, world_size)
        return window.ids[window.at(step)]

    def _shuffle(self, positions: Ids, seed: int, epoch: int) -> Ids:
        block = max(min(_BLOCK_BYTES // self.sample_bytes, self.samples // _MIN_BLOCKS), 1)
        blocks = _block_order(self.samples // block, seed, epoch)
        number, inside = np.divmod(positions, block)
        moved = np.where(number < len(blocks), blocks[np.minimum(number, len(blocks) - 1)], number)
        # The rotation moves the blocks' edges, and with them the short block at the end.
        rotation = int(mix(seed, epoch)[0]) % self.samples
        ids: Ids = (moved * block + inside + rotation) % self.samples
        return ids


_block_order = functools.lru_cache(maxsize=2)(permutation)
