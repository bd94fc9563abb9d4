"""Follows one job: from submitting it, or attaching to it, until nothing of it is left."""

import contextlib
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar, cast

from trainlane import console, host
from trainlane.errors import MORE_NODES, STOPPED, Evicted, TrainlaneError
from trainlane.launch import diagnose, lease
from trainlane.launch.base import JobStatus, LaunchJob, PodScheduler, Scheduler, Unreachable
from trainlane.launch.starting import Start
from trainlane.launch.watchdog import Watchdog
from trainlane.workspace import AttemptFolder
from trainlane.workspace.files import write_text
from trainlane.workspace.records import Cause, Failure, JobSpec, Outcome

Answer = TypeVar("Answer")

_OUTAGE_SECONDS = 1800  # how long a scheduler may be unreachable
_SETTLE_SECONDS = 6  # how long to look for the cause behind a peer's error
_REMOVAL_SECONDS = 20
_OFTEN_SECONDS = 0.2
_GROW_SECONDS = 10
_OF_MACHINES: tuple[Cause, ...] = ("killed", "lost", "hang", "error")
_OF_SUSPENSION: tuple[Cause, ...] = ("preempted", "lost", "killed", "peer")


def retry(call: Callable[[], Answer], seconds: float = _OUTAGE_SECONDS) -> Answer:
    """Call again, with back-off, for as long as the scheduler is unreachable."""
    began, pause = time.monotonic(), 0.0
    while True:
        try:
            return call()
        except Unreachable as fault:
            if time.monotonic() - began > seconds:
                raise TrainlaneError(f"The scheduler has not answered for {seconds:.0f} s: {fault}") from None
            if not pause:
                console.warn(f"the scheduler did not answer ({fault}); trying again")
            pause = min(pause * 2 or 0.25, 5)
            time.sleep(pause)


def remove(launcher: Scheduler, job: LaunchJob, seconds: float, meanwhile: Callable[[], None] = lambda: None) -> None:
    """Cancel a job, and wait a while for its nodes to end."""
    deadline = time.monotonic() + seconds
    retry(lambda: launcher.cancel(job), seconds)
    while retry(lambda: launcher.status(job), seconds) and time.monotonic() < deadline:
        meanwhile()
        time.sleep(min(launcher.poll_seconds, 0.5))


def relay(log: Path, position: int) -> int:
    """Pass on the whole lines of a log from this position. Gives the next."""
    with contextlib.suppress(OSError), log.open("rb") as file:
        file.seek(position)
        lines, newline, _ = file.read().rpartition(b"\n")
        position += len(lines + newline)
        console.write((lines + newline).decode(errors="replace"))
    return position


class Follower:
    def __init__(self, launcher: Scheduler, job: LaunchJob, predecessor: AttemptFolder | None = None) -> None:
        """A `predecessor` is the attempt that the job was at when its queue suspended it."""
        self._launcher, self._job, self._folder, self._predecessor = launcher, job, job.folder, predecessor
        self._log_position = 0
        self._signal = ""
        self._status: JobStatus | None = None
        self._machines: dict[int, str] = {}
        spec = JobSpec.peek(job.folder.spec)
        self._is_shrunk = bool(spec and spec.nodes_asked and spec.stage == "train")
        self._saved_before, self._grow_after = max(job.folder.run.checkpoint_steps(), default=0), 0.0
        self.start = Start(job)
        self.has_kept_job = False

    def run(self) -> Failure | None:
        """Gives the cause of the job's failure, or None when every node has succeeded."""
        try:
            with host.on_signals(self._on_signal, signal.SIGTERM, signal.SIGINT), lease.held(self._job):
                retry(self._submit)
                failure = self._watch()
                self._keep_logs()
            failure = failure and self._completed(failure)
        except Evicted:
            self.has_kept_job = True
            with contextlib.suppress(Unreachable, TrainlaneError):
                cast(PodScheduler, self._launcher).disown(self._job)
            raise
        finally:
            if not self.has_kept_job:
                with contextlib.suppress(TrainlaneError):
                    remove(self._launcher, self._job, _REMOVAL_SECONDS, self._relay_log)
        self._relay_log()
        return failure

    def _completed(self, failure: Failure) -> Failure:
        if self._status and self._status.is_suspended and failure.cause in _OF_SUSPENSION:
            self.has_kept_job = True  # a new one would lose its place in the queue
            return Failure(cause="preempted", message="was suspended by its queue")
        if self._folder.exported.exists():
            failure.step = 0  # as in a job that only evaluates
        is_shared = len(self._machines) > 1 and len(set(self._machines.values())) == 1
        if failure.cause in _OF_MACHINES and failure.node is not None and not is_shared:
            failure.machine = self._machines.get(failure.node, "")
        return failure

    def _on_signal(self, number: int) -> None:
        self._signal = signal.Signals(number).name

    def _stop_reason(self) -> str:
        return self._signal or ("`trainlane stop`" if self._folder.run.stop_request.exists() else "")

    def _submit(self) -> None:
        if not self._stop_reason():
            if self._predecessor:  # only now, as its nodes need the lease
                write_text(self._predecessor.successor, self._folder.name)
            self._launcher.submit(self._job)

    def _poll(self) -> None:
        self._relay_log()
        if not self._stop_reason():
            self._status = self._launcher.status(self._job)
            nodes = self._status.nodes if self._status else []
            self._machines |= {index: node.machine for index, node in enumerate(nodes) if node.machine}

    def _watch(self) -> Failure | None:
        watchdog = Watchdog(self._job)
        first_sign: float | None = None
        while True:
            retry(self._poll)
            if reason := self._stop_reason():
                return self._stop(reason)
            status = self._status
            states = {node.state for node in status.nodes} if status else set()
            outcome = Outcome.peek(self._folder.outcome)
            if states == {"succeeded"} and outcome and outcome.finished:
                return None
            has_ended = status is None or status.failure or "failed" in states or states == {"succeeded"}
            if watchdog.is_investigating:
                if hang := watchdog.check():
                    return next((f for f in diagnose.evidence(self._job, None) if f.cause == "hang"), hang)
            elif has_ended or any(f.cause != "hang" for f in self._recorded()):
                first_sign = first_sign or time.monotonic()
                if failure := self._cause(time.monotonic() - first_sign):
                    return failure
            elif status and "waiting" in states:
                if failure := self.start.check(status):
                    return failure
                watchdog = Watchdog(self._job)
            else:
                watchdog.check()
                self._grow_if_possible()
            self._pause(is_calm=watchdog.is_stepping and not first_sign)

    def _recorded(self) -> list[Failure]:
        return [failure for path in self._folder.failures() if (failure := Failure.peek(path))]

    def _pause(self, *, is_calm: bool) -> None:
        """A launcher that is polled often runs on this machine, where that takes time from the ranks' steps."""
        seconds = self._launcher.poll_seconds
        until = time.monotonic() + (3 * seconds if is_calm and seconds < _OFTEN_SECONDS else seconds)
        while (left := until - time.monotonic()) > 0 and not self._signal:
            time.sleep(min(left, 0.125))

    def _cause(self, waited: float) -> Failure | None:
        if self._status is None:
            return Failure(cause="fatal", message=f"Somebody deleted the job {self._job.name}.")
        folder, is_running = self._folder, any(node.state == "running" for node in self._status.nodes)
        has_saved = folder.outcome.exists() or folder.exported.exists()
        may_be_saving = folder.save_request.exists() and not has_saved and not self._recorded()
        found = diagnose.evidence(self._job, self._status)
        # A pod can vanish from the scheduler's view while its ranks still save.
        if is_running and may_be_saving and waited < self._job.settings.cluster.grace_seconds:
            return None
        if found and (found[0].cause != "peer" or waited > _SETTLE_SECONDS):
            return self._with_its_rank(found[0])
        if waited <= _SETTLE_SECONDS:
            return None
        node = next((index for index, node in enumerate(self._status.nodes) if node.state == "failed"), 0)
        return self._from_logs(node)

    def _with_its_rank(self, failure: Failure) -> Failure:
        """A rank that could leave no record has still written to its node's log."""
        is_nameless = failure.cause in ("error", "gpu-memory") and failure.rank is None
        has_aborted = failure.cause == "killed" and "SIGABRT" in failure.message  # as NCCL and ROCm do on a full GPU
        if (is_nameless or has_aborted) and failure.node is not None:
            logged = self._from_logs(failure.node)
            if logged.cause == "gpu-memory":
                rank = failure.rank if logged.rank is None else logged.rank
                return logged.model_copy(update={"host": failure.host, "rank": rank})
        return failure

    def _from_logs(self, node: int) -> Failure:
        log = self._folder.log(node)
        written = log.read_text(errors="replace") if log.exists() else ""
        return diagnose.from_log(node, written + self._scheduler_log(node))

    def _grow_if_possible(self) -> None:
        """Only after a checkpoint, so that nodes which come and go cannot keep a run from getting anywhere."""
        folder = self._folder
        if not (self._is_shrunk and isinstance(self._launcher, PodScheduler)) or time.monotonic() < self._grow_after:
            return
        self._grow_after = time.monotonic() + _GROW_SECONDS
        if max(folder.run.checkpoint_steps(), default=0) <= self._saved_before or folder.exported.exists():
            return
        with contextlib.suppress(Unreachable, TrainlaneError):
            if self._launcher.has_spare_node(self._job) and not folder.save_request.exists():
                Failure(cause="preempted", message="can have more nodes", code=MORE_NODES).leave(folder.save_request)

    def _stop(self, reason: str) -> Failure:
        """Have the nodes save. The job is cancelled first, as we may have only a second to live."""
        is_wanted = self._folder.run.stop_request.exists()
        if not is_wanted and isinstance(self._launcher, PodScheduler) and self._launcher.is_evicting_us():
            raise Evicted(
                f"This step's pod is being evicted. The job {self._job.name} goes on; retry the run to attach."
            )
        Failure(cause="preempted", message=f"was stopped by {reason}", code=STOPPED).leave(self._folder.save_request)
        console.note("stopping")
        with contextlib.suppress(TrainlaneError):
            remove(self._launcher, self._job, self._job.settings.cluster.grace_seconds + 5, self._relay_log)
        steps = self._folder.run.checkpoint_steps()
        saved = f" Step {steps[-1]:,} is saved." if steps else ""
        return Failure(cause="stopped", message=f"Stopped by {reason}.{saved} {self._folder.run.how_to_continue}")

    def _relay_log(self) -> None:
        self._log_position = relay(self._folder.log(0), self._log_position)

    def _scheduler_log(self, node: int) -> str:
        with contextlib.suppress(Unreachable, TrainlaneError):
            return self._launcher.logs(self._job, node)
        return ""

    def _keep_logs(self) -> None:
        """Nodes write their own logs. Fetch those of the ones that never got that far."""
        for index, node in enumerate(self._status.nodes if self._status else []):
            log = self._folder.log(index)
            if node.state == "failed" and not (log.exists() and log.stat().st_size):
                with contextlib.suppress(OSError):
                    log.write_text(self._scheduler_log(index))
