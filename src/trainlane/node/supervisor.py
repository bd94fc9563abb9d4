"""Watches over one node's ranks: passes on requests to stop, obeys the lease, and records how they ended."""

import contextlib
import os
import signal
import socket
import time
from pathlib import Path

import psutil

from trainlane import host
from trainlane.errors import NOT_SHARED, InputError
from trainlane.node.observer import Observer
from trainlane.node.relay import Relay
from trainlane.node.torchrun import Torchrun, describe_exit, environment, local_ranks
from trainlane.settings import Settings
from trainlane.workspace import AttemptFolder, heartbeats
from trainlane.workspace.files import flush, refresh
from trainlane.workspace.layout import SHARED_HOST
from trainlane.workspace.records import STOPPED_EARLY, Cause, Failure, Heartbeat, JobSpec, Lease, Outcome, Phase

_FROZEN_SECONDS = 20
_POLL_SECONDS = 0.5  # every node polls the shared volume, and on cores that its ranks need
_REFRESH_SECONDS = 2
_SUCCESSOR_SECONDS = 30


def _status(process: psutil.Process) -> str:
    with contextlib.suppress(psutil.Error):
        if process.is_running():
            return str(process.status())
    return psutil.STATUS_ZOMBIE


def current_attempt(attempt: AttemptFolder) -> AttemptFolder:
    """A job that its queue has suspended and started again still has the command of its first attempt."""
    deadline = time.monotonic() + _SUCCESSOR_SECONDS
    while True:
        refresh(attempt.path, 3)
        if attempt.successor.exists():
            attempt = attempt.run.attempt(attempt.successor.read_text(encoding="utf-8"))
            continue
        spec = JobSpec.peek(attempt.spec) if attempt.save_request.exists() else None
        if not (spec and spec.settings["cluster"]["queue"]) or time.monotonic() > deadline:
            return attempt
        time.sleep(1)


class Supervisor:
    def __init__(self, attempt: AttemptFolder) -> None:
        self._attempt = attempt
        self._node = int(os.environ.get("PET_NODE_RANK", 0))
        refresh(attempt.path, 3)
        spec = JobSpec.find(attempt.spec)
        if spec is None:
            where = f"node {self._node} ({socket.gethostname()})"
            raise InputError(
                f"{attempt.spec} is missing on {where}. All nodes must share one workspace.", code=NOT_SHARED
            )
        self._slow_seconds = heartbeats.slow_seconds(spec)
        self._saves = spec.stage == "train"
        self._is_doctor = spec.stage == "doctor"
        self._settings = Settings.model_validate(spec.settings)
        self._cluster = self._settings.cluster
        self._oom_kills = host.oom_kills()
        self._stop_reason = ""
        self._deadline: float | None = None
        self._lease: Lease | None = None
        self._lease_seen = self._last_moving = time.monotonic()
        self._stacks_dumped = self._is_frozen = False
        self._requests: set[Path] = set()  # none is ever withdrawn
        self._next_poll = self._next_refresh = 0.0
        self._heartbeat: Heartbeat | None = None
        self._heartbeat_seen = time.monotonic()

    def run(self) -> int:
        os.umask(0o002)  # the next job may run under another UID of the same group
        log = self._attempt.log(self._node)
        if log.exists():  # the operator has replaced a pod, but a rank cannot join a group that has formed
            if not self._attempt.node_failure(self._node).exists():  # the first container knew the cause
                self._record("lost", "was replaced while the job ran")
            return 1
        log.touch()
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda got, _: self._ask_to_stop(f"received {signal.Signals(got).name}"))
        if SHARED_HOST in os.environ:
            host.when_closed(0, lambda: self._ask_to_stop("lost the step that started it"))
        defaults = environment(self._cluster, is_sharded=self._settings.train.parallelism != "ddp")
        observer = Observer(self._attempt, self._node, self._settings, defaults)
        if observer.refusal and not self._is_doctor:  # a doctor wants to hear from every node
            self._record("fatal", observer.refusal)
            return 1
        if self._is_doctor:
            deadline = time.monotonic() + self._cluster.start_seconds
            observer.send_rdma_traffic(
                lambda: self._holds_lease() and not self._stop_reason and time.monotonic() < deadline
            )
        with observer.watching() as variables, contextlib.closing(Relay(local_ranks(variables))) as relay:
            torchrun = Torchrun(self._attempt, log, variables | relay.environment)
            try:
                return self._supervise(torchrun, observer, relay)
            finally:
                torchrun.kill()

    def _ask_to_stop(self, reason: str) -> None:
        self._stop_reason = self._stop_reason or reason

    def _supervise(self, torchrun: Torchrun, observer: Observer, relay: Relay) -> int:
        while True:
            code, ranks = torchrun.wait(0.1), torchrun.ranks()
            is_newly_stopping = self._stop_reason and self._deadline is None  # a signal does not wait for the poll
            is_late = self._deadline is not None and time.monotonic() >= self._deadline
            if code is None and not (is_newly_stopping or is_late) and time.monotonic() < self._next_poll:
                continue
            ended = {rank: p for rank, p in ranks.items() if _status(p) == psutil.STATUS_ZOMBIE}
            if ended or code is not None:
                return self._conclude(torchrun, observer, ended)
            if not self._holds_lease() or self._hangs_unattended():
                return 1
            self._read_requests()
            relay.send(self._requests)
            self._next_poll = time.monotonic() + _POLL_SECONDS
            if self._deadline is not None and time.monotonic() >= self._deadline:
                return STOPPED_EARLY
            self._attend_to_hangs(torchrun, relay)
            if self._is_frozen and (self._deadline is not None or (self._lease and self._lease.unattended)):
                return 1  # nothing can be saved without that rank, and no step may be left to end the job

    def _holds_lease(self) -> bool:
        lease = Lease.peek(self._attempt.run.lease)
        if lease and lease != self._lease:
            self._lease, self._lease_seen = lease, time.monotonic()
        if self._lease and self._lease.unattended:
            self._lease_seen = time.monotonic()
        # Judged by our own clock alone, so clocks need not agree.
        if time.monotonic() - self._lease_seen > self._cluster.lease_seconds:
            self._ask_to_stop(f"saw no lease for {self._cluster.lease_seconds} s")
        return lease is None or lease.attempt == self._attempt.name

    def _hangs_unattended(self) -> bool:
        """With no step to follow the job, the first node sees to it that a hang does not keep the GPUs."""
        now, is_ours = time.monotonic(), self._node == 0 and self._lease and self._lease.unattended
        heartbeat = Heartbeat.peek(self._attempt.heartbeat(0)) if is_ours else None
        if heartbeat is None or heartbeat != self._heartbeat:
            self._heartbeat, self._heartbeat_seen = heartbeat, now
            return False
        if (seconds := now - self._heartbeat_seen) < 2 * max(heartbeat.timeout, self._slow_seconds):
            return False
        self._record("hang", f"saw no progress for {seconds:.0f} s, while no step followed the job")
        return True

    def _read_requests(self) -> None:
        attempt = self._attempt
        if time.monotonic() >= self._next_refresh:
            refresh(attempt.path)
            self._next_refresh = time.monotonic() + _REFRESH_SECONDS
        self._requests |= set(filter(Path.exists, {attempt.save_request, attempt.stack_request} - self._requests))
        if self._deadline is None and (self._stop_reason or attempt.save_request in self._requests):
            if attempt.save_request not in self._requests:
                print(f"node {self._node} {self._stop_reason}: stopping", flush=True)
                self._failure("preempted", self._stop_reason).leave(attempt.save_request)
                self._requests.add(attempt.save_request)
            heartbeat = Heartbeat.peek(attempt.heartbeat(0))
            has_work_to_save = self._saves and heartbeat is not None and heartbeat.phase != Phase.STARTING
            self._deadline = time.monotonic() + (self._cluster.grace_seconds if has_work_to_save else 0)
        if self._deadline is not None and attempt.exported.exists():  # an evaluation has nothing to save
            self._deadline = time.monotonic()

    def _attend_to_hangs(self, torchrun: Torchrun, relay: Relay) -> None:
        if self._stacks_dumped:
            return
        ranks = torchrun.ranks()
        stopped = [rank for rank, p in (*ranks.items(), (None, torchrun.agent)) if _status(p) == psutil.STATUS_STOPPED]
        if not stopped:
            self._last_moving = time.monotonic()
        elif time.monotonic() - self._last_moving > _FROZEN_SECONDS:  # certain, even in a phase that may be slow
            self._attempt.stack_request.touch()
            self._requests.add(self._attempt.stack_request)
            relay.send(self._requests)
        if self._attempt.stack_request in self._requests:
            self._stacks_dumped = True
            time.sleep(1.5)  # the ranks that can, say where they are
            if stopped:
                self._is_frozen = True
                what = "is frozen (stopped by a signal)"
                self._record("hang", what if stopped[0] is not None else f"has a torchrun that {what}", stopped[0])
            host.send(ranks.values(), signal.SIGUSR2)
            for rank in (rank for rank in stopped if rank is not None):
                self._wake_for_its_stack(rank, ranks[rank])
            time.sleep(0.2)
            for rank in ranks:  # NFS keeps what is written to an open file to itself
                with contextlib.suppress(OSError):
                    flush(self._attempt.stack(rank))

    def _wake_for_its_stack(self, rank: int, process: psutil.Process) -> None:
        """A stopped process prints only when woken. It must not train on, as it has been named and will be replaced."""
        stack, deadline = self._attempt.stack(rank), time.monotonic() + 1
        host.send([process], signal.SIGCONT)
        while time.monotonic() < deadline and not (stack.exists() and stack.stat().st_size):
            time.sleep(0.01)
        time.sleep(0.05)
        host.send([process], signal.SIGSTOP)

    def _conclude(self, torchrun: Torchrun, observer: Observer, ended: dict[int, psutil.Process]) -> int:
        refresh(self._attempt.path)  # another process of this machine may have found the outcome missing
        if outcome := Outcome.peek(self._attempt.outcome):
            if not outcome.finished:
                return STOPPED_EARLY
            if self._has_succeeded(torchrun):
                self._attempt.done(self._node).touch()
                return 0
        noticed = time.time()
        code = torchrun.wait(1.5)  # for its account of the exit codes
        silent = [rank for rank in ended if not self._attempt.rank_failure(rank).exists()]
        torchrun.kill()
        if host.oom_kills() > self._oom_kills:
            self._record("host-memory", "was killed for want of memory", min(silent, default=None), noticed)
        elif fault := observer.fabric_fault():
            self._record("error", fault, None, noticed)
        elif silent:
            self._record("killed", torchrun.end_of(ended[silent[0]].pid), silent[0], noticed)
        elif not ended:
            error = torchrun.last_error()
            cause: Cause = "peer" if "Dist" in error or "Rendezvous" in error else "error" if error else "killed"
            self._record(cause, error or f"has a torchrun that {describe_exit(code or 0)}", None, noticed)
        return 1

    def _has_succeeded(self, torchrun: Torchrun) -> bool:
        """The first node's torchrun succeeds only once all have reached its exit barrier. One that it has left waiting
        there takes seconds to say so, as torch's logger imports its compiler for a traceback."""
        deadline = time.monotonic() + 60
        while (code := torchrun.wait(0.1)) is None and time.monotonic() < deadline:
            refresh(self._attempt.path)
            if self._attempt.done(0).exists():
                return True
        return code == 0

    def _failure(self, cause: Cause, message: str, rank: int | None = None, when: float = 0) -> Failure:
        return Failure(
            cause=cause,
            message=message,
            time=when or time.time(),
            node=self._node,
            host=socket.gethostname(),
            rank=rank,
        )

    def _record(self, cause: Cause, message: str, rank: int | None = None, when: float = 0) -> None:
        self._failure(cause, message, rank, when).leave(self._attempt.node_failure(self._node))
