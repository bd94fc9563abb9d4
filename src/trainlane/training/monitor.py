"""A rank's link to the outside: it publishes its heartbeat, and hears requests to save or to stop."""

import contextlib
import faulthandler
import os
import select
import signal
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from trainlane.workspace import AttemptFolder
from trainlane.workspace.records import Heartbeat, JobSpec, Lease, Phase

# How long a phase may last before the follower calls it a hang.
_STEP_FLOOR = 30
_STEP_FACTOR = 10
_SLOW_PHASE = 900  # starting, saving and exporting, whose pace depends on the model and the disk
_COMPILING = 3600

_RELAY_VARIABLE = "TRAINLANE_RELAY"  # the folder of the pipes that `node.relay` writes
_RELAY_TIMEOUT = 10
_POLL_SECONDS = 0.5


def _open_relay() -> int | None:
    """This rank's pipe from its node's supervisor. Under a user's own torchrun there is none."""
    if folder := os.environ.pop(_RELAY_VARIABLE, ""):
        with contextlib.suppress(OSError):
            return os.open(Path(folder, os.environ["LOCAL_RANK"]), os.O_RDONLY | os.O_NONBLOCK)
    return None


class RankMonitor:
    def __init__(self, attempt: AttemptFolder, rank: int) -> None:
        self._attempt, self._rank = attempt, rank
        self._spec = JobSpec.load(attempt.spec)
        self._paces: deque[float] = deque(maxlen=100)
        self._step_timeout: float | None = None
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
        settings = self._spec.settings
        timeout = self._step_timeout
        if slow or timeout is None:
            timeout = max(_COMPILING if settings["train"]["compile"] else _SLOW_PHASE, timeout or 0)
        has_started = self.heartbeat.phase == Phase.STARTING and phase != Phase.STARTING
        self.heartbeat.phase, self.heartbeat.timeout = phase, timeout
        self.heartbeat.counter += 1
        if has_started:  # a node that is told to stop waits for a save only once it has seen this
            self.publish()
        self.on_enter(phase)

    def report_progress(self) -> None:
        """A long phase is moving: a file, a block or a tensor is done. Any thread may say so."""
        self.heartbeat.progress += 1

    def learn(self, seconds: float) -> None:
        """Take note of how long a step or an evaluation batch took."""
        self._paces.append(seconds)
        # A hang may have been a false alarm, so each one doubles the timeout.
        learnt = max(_STEP_FLOOR, _STEP_FACTOR * max(self._paces)) * 2**self._spec.hangs
        self._step_timeout = self._spec.settings["cluster"]["hang_seconds"] or learnt

    def publish(self) -> None:
        counter = self.heartbeat.counter + self.heartbeat.progress
        if self._published != counter and (self._rank == 0 or self._stack_requested):
            with self._publishing, contextlib.suppress(OSError):  # a full disk is for the next checkpoint to report
                self.heartbeat.save(self._attempt.heartbeat(self._rank), durable=False)
                self._published = counter

    def _watch(self) -> None:
        while True:
            if self._relay is None or time.monotonic() - self._relayed_at > _RELAY_TIMEOUT:
                self._poll_volume()
            self.publish()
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
