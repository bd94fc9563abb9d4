"""What a user's script gets from `trainlane.api.join`."""

import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, Self, SupportsFloat, cast

import torch
import torch.distributed as dist

from trainlane import console
from trainlane.data.order import Order
from trainlane.data.shards.format import MANIFEST, Manifest
from trainlane.data.shards.reader import SplitReader
from trainlane.errors import InputError
from trainlane.settings.schema import FILES
from trainlane.tasks.base import Batch, Context, PlainBatches, Trainer, plain_batches
from trainlane.training.loader import BatchLoader
from trainlane.training.script import ScriptRunner
from trainlane.training.trackers import Trackers
from trainlane.workspace import script_variables
from trainlane.workspace.files import write_text


class Loader:
    """This rank's batches, on its device. Iterating gives the rest of the current epoch."""

    batch_sampler = None  # Lightning reads it from whatever has a `sampler`

    def __init__(self, script: ScriptRunner, split: str, batches: PlainBatches) -> None:
        self._script, self._batches, self._is_training = script, batches, split == "train"
        reader, train = SplitReader(Path(script.variables[script_variables.DATASET]), split), script.settings.train
        size = script.spec.global_batch if self._is_training else train.batch_size * script.world.size
        order = Order(reader.split.samples, reader.sample_bytes, size, train.seed if self._is_training else None)
        self._loader = BatchLoader(reader, order, cast(Trainer, batches), script.world, size)
        self._per_epoch = order.steps_per_epoch
        self._has_begun = False
        self.step = 0  # batches given out, over all epochs

    @property
    def epoch(self) -> int:
        """The number of epochs that are complete."""
        return self.step // self._per_epoch

    def __len__(self) -> int:
        if self._is_training:
            return self._per_epoch
        world = self._script.world
        return self._per_epoch - (not len(self._loader.order.batch(self._per_epoch - 1, world.rank, world.size)))

    def __iter__(self) -> Iterator[Batch]:
        steps = range(self.step, (self.epoch + 1) * self._per_epoch) if self._is_training else range(len(self))
        self._has_begun = True
        for (micro_batch,) in self._loader.steps(steps):
            if self._is_training:
                self._script.monitor.heartbeat.step = self.step = self.step + 1
            self._script.show_life()
            yield self._batches.finish(self._loader.to_device(micro_batch))

    def state_dict(self) -> dict[str, int]:
        return {"step": self.step}

    def load_state_dict(self, state: dict[str, int]) -> None:
        if self._is_training:
            heartbeat = self._script.monitor.heartbeat
            heartbeat.step = self.step = state["step"]
            if not self._has_begun:
                heartbeat.first_step = self.step

    def set_epoch(self, epoch: int) -> None:
        """Go to an epoch's start, unless the loader is already in that epoch."""
        if epoch != self.epoch:
            self.load_state_dict({"step": epoch * self._per_epoch})

    @property
    def sampler(self) -> Self:
        """Where Lightning looks for `set_epoch`. It loads our state only from a checkpoint made within an epoch."""
        return self


class Job:
    """This process's part in the run."""

    def __init__(self, script: ScriptRunner) -> None:
        self._script = script
        self._trackers: Trackers | None = None
        self._reported: dict[str, float] = {}
        self.rank, self.world_size, self.device = script.world.rank, script.world.size, script.world.device
        self.settings = script.settings
        self.output, self.checkpoints = script.attempt.run.model, script.attempt.run.checkpoints

    @functools.cached_property
    def _context(self) -> Context:
        if self.settings.kind == FILES:
            raise InputError(
                "The script asks for prepared data, and there is none. Set data.source, and not data.kind."
            )
        dataset = Path(self._script.variables[script_variables.DATASET])
        return Context(self.settings, Manifest.load(dataset / MANIFEST), None, self.device)

    @property
    def classes(self) -> list[str]:
        return self._context.manifest.classes

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one sample: (channels, height, width), or (tokens,) at most."""
        return plain_batches(self._context).shape

    def loader(self, split: Literal["train", "eval"]) -> Loader:
        """Return this rank's batches of a split.

        Raises:
            InputError: The run has no prepared data, or `split` is neither "train" nor "eval".
        """
        if split not in ("train", "eval"):
            raise InputError(f"The script asks for the split {split!r}. There are 'train' and 'eval'.")
        return Loader(self._script, split, plain_batches(self._context))

    def print(self, *values: object) -> None:
        """Show a line to whoever follows the run. Only rank 0 does."""
        if self.rank == 0:
            console.note(*" ".join(map(str, values)).expandtabs().splitlines())

    def log(self, step: int, **values: SupportsFloat) -> None:
        """Add rank 0's values to metrics.jsonl, and so to the report's curves.

        Args:
            step: The number of steps done. It also counts as progress for the heartbeat.
            **values: Numbers, or tensors of one element.
        """
        heartbeat = self._script.monitor.heartbeat
        if self.rank == 0:
            self._trackers = self._trackers or Trackers(self._script.attempt, heartbeat.first_step or step - 1)
            self._trackers.log(step=int(step), **_numbers(values))
        heartbeat.step = max(heartbeat.step, int(step))
        self._script.show_life()

    def report(self, **values: SupportsFloat) -> None:
        """Give rank 0's values as the run's evaluation, which the gate judges."""
        if self.rank == 0:
            self._reported |= _numbers(values)
            write_text(Path(self._script.variables[script_variables.METRICS]), json.dumps(self._reported))

    def should_stop(self) -> bool:
        """Whether to save and exit now. Every rank must ask at the same step, and all get one answer."""
        script = self._script
        script.asks_when_to_stop = True
        answer = torch.tensor(int(script.monitor.stop_requested), device=self.device)
        dist.all_reduce(answer)
        script.was_told_to_stop |= bool(answer)
        return bool(answer)


def _numbers(values: dict[str, SupportsFloat]) -> dict[str, float]:
    plain = {name: value.item() if hasattr(value, "item") else value for name, value in values.items()}
    return {name: value if type(value) is int else float(value) for name, value in plain.items()}


_job = functools.cache(Job)


def join() -> Job:
    """Start the process group, unless the script already has.

    Returns:
        This process's job, which is the same object on every call.

    Raises:
        InputError: The script was not started by Trainlane.
    """
    script = ScriptRunner.current
    if script is None:
        raise InputError("This script needs a Trainlane job. Start it with: trainlane run RECIPE train.script=FILE")
    if not dist.is_initialized():
        device = script.world.device
        is_gpu = device.type == "cuda"
        dist.init_process_group(
            "nccl" if is_gpu else "gloo", device_id=device if is_gpu else None, timeout=script.world.timeout
        )
    return _job(script)
