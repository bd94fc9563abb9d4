"""Notices that a job has stopped moving, and finds the rank that holds up the others."""

import functools
import time
from collections import Counter

from trainlane.launch.base import LaunchJob
from trainlane.workspace import heartbeats
from trainlane.workspace.records import Failure, Heartbeat, JobSpec, Phase

_ANSWER_SECONDS, _LAST_ANSWER_SECONDS = 4, 12  # NFS may take its time over the request and the stacks
_LOOKS = 10  # at the other ranks, in one timeout
_STEP_PHASES = (Phase.LOADING, Phase.FORWARD, Phase.BACKWARD, Phase.UPDATING)


class Watchdog:
    def __init__(self, job: LaunchJob) -> None:
        self._job = job
        self._counter = -1
        self.is_stepping = False
        self._moved = self._looked = time.monotonic()
        self._behind: list[Heartbeat] | None = None  # as last seen since rank 0 moved
        self._asked: float | None = None

    def check(self) -> Failure | None:
        """Call this while all nodes run. It gives a failure a few seconds after asking for the stacks."""
        folder, now = self._job.folder, time.monotonic()
        if self._asked is not None:
            waited, ranks = now - self._asked, range(self._job.settings.cluster.world_size)
            is_answered = waited > _LAST_ANSWER_SECONDS or (waited > _ANSWER_SECONDS and all(map(self._place, ranks)))
            return self._blame(self._asked - self._moved) if is_answered else None
        first = Heartbeat.peek(folder.heartbeat(0)) or self._unstarted
        self.is_stepping = first.phase in _STEP_PHASES
        if self._counter != (counter := first.counter + first.progress):
            self._counter, self._moved, self._looked, self._behind = counter, now, now, None
        if now - self._looked > first.timeout / _LOOKS or now - self._moved > self._timeout(first):
            self._look_at_others(first, now)
        if now - self._moved > self._timeout(first) or folder.stack_request.exists():
            folder.stack_request.touch()
            self._asked = now
        return None

    @functools.cached_property
    def _unstarted(self) -> Heartbeat:
        return Heartbeat().model_copy(update={"timeout": heartbeats.slow_seconds(JobSpec.peek(self._job.folder.spec))})

    def _look_at_others(self, first: Heartbeat, now: float) -> None:
        """Rank 0 may only be waiting for one that has further to go, and is on its way."""
        behind = [other for other in heartbeats.progress_of_others(self._job.folder) if other.counter <= first.counter]
        if self._behind is not None and behind != self._behind:
            self._moved = now
        self._behind, self._looked = behind, now

    def _timeout(self, first: Heartbeat) -> float:
        return max(heartbeat.timeout for heartbeat in (first, *(self._behind or ())))

    @property
    def is_investigating(self) -> bool:
        return self._asked is not None

    def _blame(self, seconds: float) -> Failure:
        folder, cluster = self._job.folder, self._job.settings.cluster
        answers = {rank: Heartbeat.peek(folder.heartbeat(rank)) for rank in range(cluster.world_size)}
        places = {rank: self._place(rank) for rank in answers}
        # First those that cannot answer, then the one furthest behind, then the one whose stack is the odd one.
        same_place = Counter(places.values())
        keys = {
            rank: (bool(places[rank]), heartbeat.counter if heartbeat else -1, same_place[places[rank]])
            for rank, heartbeat in answers.items()
        }
        rank = min(keys, key=keys.__getitem__)
        heartbeat = answers[rank]
        doing = "does not answer"
        if heartbeat and places[rank]:
            doing = f"stalled while {heartbeat.phase} in step {heartbeat.step + 1}"
        if len(keys) > 1 and len(set(keys.values())) == 1:
            return Failure(cause="hang", message=f"has every rank at one point: each {doing} for {seconds:.0f} s")
        return Failure(
            cause="hang",
            message=f"{doing}, and no step finished for {seconds:.0f} s",
            node=rank // (cluster.procs_per_node or 1),
            rank=rank,
        )

    def _place(self, rank: int) -> str:
        """The innermost frame of a rank's main thread, which is dumped last."""
        path = self._job.folder.stack(rank)
        text = path.read_text(errors="replace") if path.exists() else ""
        return text.rpartition("(most recent call first):\n")[2].partition("\n")[0]
