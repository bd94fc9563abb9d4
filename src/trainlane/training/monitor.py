"""A rank's link to the outside: it publishes its heartbeat, and hears requests to save or to stop."""

import contextlib
import faulthandler
import os
import select
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from trainlane.workspace import AttemptFolder, heartbeats
from trainlane.workspace.records import Heartbeat, JobSpec, Lease, Phase

if TYPE_CHECKING:
    from torch import Tensor

# How long a step may last before the follower calls it a hang.
_STEP_FLOOR = 30
_STEP_FACTOR = 10

_RELAY_VARIABLE = "TRAINLANE_RELAY"  # the folder of the pipes that `node.relay` writes
_RELAY_TIMEOUT = 10
_POLL_SECONDS = 0.5


def _open_relay() -> int | None:
    """This rank's pipe from its node's supervisor. Under a user's own torchrun there is none."""
    if folder := os.environ.pop(_RELAY_VARIABLE, ""):
        with contextlib.suppress(OSError):
            return os.open(Path(folder, os.environ["LOCAL_RANK"]), os.O_RDONLY | os.O_NONBLOCK)
    return None


def _kind_of_shape(tensor: "Tensor") -> tuple[int, ...]:
    """Convolutions are tuned for each exact shape. Rows of tokens, which are seldom alike, count by powers of two."""
    return tuple(tensor.shape) if tensor.ndim > 2 else tuple(size.bit_length() for size in tensor.shape)


class RankMonitor:
    def __init__(self, attempt: AttemptFolder, rank: int) -> None:
        self._attempt, self._rank = attempt, rank
        self._spec = JobSpec.load(attempt.spec)
        self._paces: deque[float] = deque(maxlen=100)
        self._step_timeout = 0.0  # until a step has shown the pace
        self._slow_timeout = heartbeats.slow_seconds(self._spec)
        self._fixed_timeout: int | None = self._spec.settings["cluster"]["hang_seconds"]
        self._is_in_slow_phase = self._follows_slow_step = False
        self.is_in_slow_step = False
        self._compiles = self._spec.settings["train"]["compile"] is True  # `auto` does only on a GPU
        self._shapes: set[tuple[object, ...]] = set()
        self._told, self._told_at, self._told_of_slow = (0, 0), time.monotonic(), False
        self._published, self._publishing = -1, threading.Lock()
        self._relay, self._relayed_at = _open_relay(), time.monotonic()
        self._stack_requested = False
        self.stop_requested = False
        self.heartbeat = Heartbeat()
        self.on_enter: Callable[[Phase], None] = lambda phase: None
        self.enter(Phase.STARTING, slow=True)
        faulthandler.enable()
        # Written by the interpreter's C handler, so it works even while a thread holds the interpreter lock.
        faulthandler.register(signal.SIGUSR2, attempt.stack(rank).open("w"))
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(self, "stop_requested", True))
        threading.Thread(target=self._watch, name="monitor", daemon=True).start()

    def enter(self, phase: Phase, *, slow: bool = False) -> None:
        """Mark a point in the program. All ranks pass the same points, so the one behind is the one stuck."""
        self._is_in_slow_phase = slow
        has_started = self.heartbeat.phase == Phase.STARTING and phase != Phase.STARTING
        self.heartbeat.phase, self.heartbeat.timeout = phase, self._timeout()
        self.heartbeat.counter += 1
        if has_started:  # a node that is told to stop waits for a save only once it has seen this
            self.publish()
        self.on_enter(phase)

    def _is_slow(self) -> bool:
        return self._is_in_slow_phase or self.is_in_slow_step or not self._step_timeout

    def _timeout(self) -> float:
        return max(self._slow_timeout, self._step_timeout) if self._is_slow() else self._step_timeout

    def report_progress(self) -> None:
        """A long phase is moving: a file, a block or a tensor is done. Any thread may say so."""
        self.heartbeat.progress += 1

    def note_shapes(self, batch: Mapping[str, "Tensor"]) -> None:
        """A pass over this batch begins. If none like it came before, a GPU or the compiler may need new kernels."""
        if self._compiles or any(tensor.is_cuda for tensor in batch.values()):
            shapes = (self.heartbeat.phase, *map(_kind_of_shape, batch.values()))
            if shapes not in self._shapes:
                self._shapes.add(shapes)
                self.expect_slow_step()

    def expect_slow_step(self) -> None:
        """The rest of this step, or evaluation batch, may compile or search for kernels."""
        self.is_in_slow_step = True
        self.heartbeat.timeout = self._timeout()
        self.report_progress()

    def learn(self, seconds: float | None, *, was_slow: bool = False) -> None:
        """A step or an evaluation batch has ended. It `was_slow` where another rank expected that."""
        was_slow, self.is_in_slow_step = was_slow or self.is_in_slow_step, False
        # The host runs ahead of a GPU, so the wait for a slow rank may fall into the next step.
        if seconds is not None and not (was_slow or self._follows_slow_step):
            self._paces.append(seconds)
        self._follows_slow_step = was_slow
        if self._fixed_timeout:
            self._step_timeout = self._fixed_timeout
        elif self._paces:  # a hang may have been a false alarm, so each one doubles the timeout
            self._step_timeout = max(_STEP_FLOOR, _STEP_FACTOR * max(self._paces)) * 2**self._spec.hangs

    def publish(self) -> None:
        counter = self.heartbeat.counter + self.heartbeat.progress
        if self._published != counter and (self._rank == 0 or self._stack_requested):
            with self._publishing, contextlib.suppress(OSError):  # a full disk is for the next checkpoint to report
                self.heartbeat.save(self._attempt.heartbeat(self._rank), durable=False)
                self._published = counter

    def _tell_of_long_work(self) -> None:
        """Rank 0 may be waiting for us with a step's timeout. Work that is soon over costs the volume no write."""
        heartbeat, now = self.heartbeat.model_copy(), time.monotonic()
        is_slow = self._is_slow() and heartbeat.phase != Phase.RUNNING_SCRIPT
        is_due = now - self._told_at > min(self._fixed_timeout or _STEP_FLOOR, _STEP_FLOOR) / 4
        has_moved = heartbeat.progress != self._told[1] or (is_slow and heartbeat.counter != self._told[0])
        if (is_due and has_moved) or (self._told_of_slow and not is_slow):
            heartbeat.timeout = self._slow_timeout if is_slow else 0  # rank 0's counts where it is longer
            with contextlib.suppress(OSError):
                heartbeat.save(heartbeats.progress_file(self._attempt, self._rank), durable=False)
            self._told, self._told_of_slow = (heartbeat.counter, heartbeat.progress), is_slow
        if is_due:
            self._told_at = now

    def _watch(self) -> None:
        while True:
            if self._relay is None or time.monotonic() - self._relayed_at > _RELAY_TIMEOUT:
                self._poll_volume()
            self.publish()
            if self._rank:
                self._tell_of_long_work()
            if self._relay is None:
                time.sleep(_POLL_SECONDS)
            else:
                self._read_relay(self._relay)

    def _read_relay(self, pipe: int) -> None:
        # Longer than the supervisor's interval, so that its heartbeat sets our pace.
        select.select([pipe], [], [], 1.5 * _POLL_SECONDS)
        with contextlib.suppress(BlockingIOError):
            received = os.read(pipe, 1 << 16)
            if not received:
                os._exit(1)  # the supervisor has died, so this job is lost, and nobody else would end us
            self._relayed_at, names = time.monotonic(), received.decode().split()
            self._note_requests(lambda request: request.name in names)

    def _poll_volume(self) -> None:
        """Only where no supervisor does it for us: there is none, or it is frozen."""
        self._note_requests(Path.exists)
        lease = Lease.peek(self._attempt.run.lease)
        if lease and lease.attempt != self._attempt.name:
            os._exit(1)

    def _note_requests(self, is_made: Callable[[Path], bool]) -> None:
        if is_made(self._attempt.save_request):
            self.stop_requested = True
        if is_made(self._attempt.stack_request):
            self._stack_requested = True
