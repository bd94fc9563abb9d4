"""Splits a rank's time into data, compute and communication.

On a GPU the marks are events in the stream, read once they have passed. So they show what the GPU waited for, and
the host never waits for them.
"""

import contextlib
import functools
import os
import socket
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch

from trainlane.training.loader import BatchLoader
from trainlane.training.monitor import RankMonitor
from trainlane.training.world import World
from trainlane.workspace import AttemptFolder
from trainlane.workspace.observations import Activity, Observations, TimeSplit, keep
from trainlane.workspace.records import Phase

_ACTIVITIES: dict[Phase, Activity] = {
    Phase.LOADING: "data",
    Phase.SAVING: "checkpoints",
    Phase.EVALUATING: "evaluation",
    Phase.SHARING_STATISTICS: "communication",
}
_RECENT_STEPS = 200
_SAVE_SECONDS = 20  # between saves, which are more frequent at first


class _HostEvent:
    """The part of `torch.cuda.Event` that we use."""

    def record(self) -> None:
        self.time = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, later: "_HostEvent") -> float:
        return (later.time - self.time) * 1000


class Stopwatch:
    def __init__(
        self, attempt: AttemptFolder, world: World, model: torch.nn.Module, unit: str, loader: BatchLoader
    ) -> None:
        self._loader = loader
        self._path = Observations(attempt).split(world.rank)
        node = int(os.environ["GROUP_RANK"])
        self._split = TimeSplit(rank=world.rank, node=node, host=socket.gethostname(), unit=unit)
        self._split.loader_threads, self._split.precision = (
            world.loader_threads,
            str(world.dtype).removeprefix("torch."),
        )
        self._event: Callable[[], Any] = _HostEvent
        if world.device.type == "cuda":
            self._event = functools.partial(torch.cuda.Event, enable_timing=True)
            self._split.device = torch.cuda.get_device_name(world.device)
        self._marks: deque[tuple[Activity, int, Any]] = deque()
        self._step = 0  # counted from this attempt's start
        self._next_save, self._save_seconds = 0.0, 0.5
        self._is_computing = False
        self._time_sharding(model)

    @contextlib.contextmanager
    def following(self, monitor: RankMonitor) -> Iterator[None]:
        """Take the phases from the monitor, and save however the block ends."""
        self._mark("startup")
        before, monitor.on_enter = monitor.on_enter, self._enter
        try:
            yield
        finally:
            monitor.on_enter, self._is_computing = before, False
            with contextlib.suppress(RuntimeError):  # the GPU may be what failed
                self._mark("startup")
                self._add_up()
            self._save()

    def backward(self, loss: torch.Tensor) -> None:
        """The pass ends by waiting for the exchange of gradients, in a callback. Ours is queued before that one."""
        engine = torch.autograd.Variable._execution_engine
        loss.register_hook(lambda _: engine.queue_callback(lambda: self._mark("communication")))
        loss.backward()

    def _time_sharding(self, model: torch.nn.Module) -> None:
        """FSDP also communicates inside the passes, in hooks. Ours run just before and just after each of those."""
        fsdp = sys.modules.get("torch.distributed.fsdp")  # it is slow to import, as is the compiler
        for module in (module for module in model.modules() if fsdp and isinstance(module, fsdp.FSDPModule)):
            on_inputs, on_outputs = map(torch.compiler.disable, (self._on_inputs, self._on_outputs))
            for is_first in (True, False):
                module.register_forward_pre_hook(functools.partial(on_inputs, is_first), prepend=is_first)
                module.register_forward_hook(functools.partial(on_outputs, is_first), prepend=is_first)

    def _on_inputs(self, is_first: bool, _: torch.nn.Module, inputs: Any) -> None:
        self._set_waiting(is_first)  # the weights are gathered
        self._on_gradient(inputs, not is_first)  # the gradients are reduced

    def _on_outputs(self, is_first: bool, _: torch.nn.Module, inputs: Any, outputs: Any) -> None:
        self._on_gradient(outputs, is_first)  # the weights are gathered again

    def _on_gradient(self, values: Any, is_waiting: bool) -> None:
        for value in values if isinstance(values, tuple) else [values]:
            if isinstance(value, torch.Tensor) and value.grad_fn:
                value.register_hook(lambda _: self._set_waiting(is_waiting))

    def _set_waiting(self, is_waiting: bool) -> None:
        if self._is_computing:
            self._mark("communication" if is_waiting else "compute")

    def _enter(self, phase: Phase) -> None:
        if phase is Phase.LOADING:
            self._step += 1
        self._is_computing = phase not in _ACTIVITIES
        self._mark(_ACTIVITIES.get(phase, "compute"))
        if phase in _ACTIVITIES:
            self._add_up()
            if self._loader.totals.steps and time.monotonic() > self._next_save:
                self._save_seconds = min(2 * self._save_seconds, _SAVE_SECONDS)
                self._next_save = time.monotonic() + self._save_seconds
                self._save()

    def _save(self) -> None:
        split, totals, cache = self._split, self._loader.totals, self._loader.reader.cache
        if totals.steps:
            split.step_flops = totals.flops / totals.steps
            split.reading_share = min(totals.reading_seconds / totals.waiting_seconds, 1)
        if cache:
            split.reads = cache.reads
        keep(split, self._path)

    def _mark(self, activity: Activity) -> None:
        if self._step <= 1 and activity not in ("checkpoints", "evaluation"):
            activity = "startup"  # the first step fills the loader, tunes kernels and compiles
        event = self._event()
        event.record()
        self._marks.append((activity, self._step, event))

    def _add_up(self) -> None:
        split, marks = self._split, self._marks
        while len(marks) > 1 and marks[0][2].query() and marks[1][2].query():
            activity, step, began = marks.popleft()
            seconds = began.elapsed_time(marks[0][2]) / 1000
            split.seconds[activity] = split.seconds.get(activity, 0) + seconds
            split.steps = max(step - 1, 0)
            if activity == "communication":
                split.recent_waits[step] = split.recent_waits.get(step, 0) + seconds
                split.recent_waits.pop(step - _RECENT_STEPS, None)
