"""Notices that a job has stopped moving, and finds the rank that holds up the others."""

import time
from collections import Counter

from trainlane.launch.base import LaunchJob
from trainlane.workspace.records import Failure, Heartbeat

_START_SECONDS = 900  # until rank 0 says how long to wait
_ANSWER_SECONDS = 4


class Watchdog:
    def __init__(self, job: LaunchJob) -> None:
        self._job = job
        self._counter = -1
        self._moved = time.monotonic()
        self._asked: float | None = None

    def check(self) -> Failure | None:
        """Call this while all nodes run. It gives a failure a few seconds after asking for the stacks."""
        folder, now = self._job.folder, time.monotonic()
        if self._asked is not None:
            return self._blame(self._asked - self._moved) if now - self._asked > _ANSWER_SECONDS else None
        heartbeat = Heartbeat.peek(folder.heartbeat(0))
        if self._counter != (counter := heartbeat.counter + heartbeat.progress if heartbeat else 0):
            self._counter, self._moved = counter, now
        if now - self._moved > (heartbeat.timeout if heartbeat else _START_SECONDS) or folder.stack_request.exists():
            folder.stack_request.touch()
            self._asked = now
        return None

    @property
    def is_investigating(self) -> bool:
        return self._asked is not None

    def _blame(self, seconds: float) -> Failure:
        folder, cluster = self._job.folder, self._job.settings.cluster
        heartbeats = {rank: Heartbeat.peek(folder.heartbeat(rank)) for rank in range(cluster.world_size)}
        places = {rank: self._place(rank) for rank in heartbeats}
        # First those that cannot answer, then the one furthest behind, then the one whose stack is the odd one.
        same_place = Counter(places.values())
        keys = {
            rank: (bool(places[rank]), heartbeat.counter if heartbeat else -1, same_place[places[rank]])
            for rank, heartbeat in heartbeats.items()
        }
        rank = min(keys, key=keys.__getitem__)
        heartbeat = heartbeats[rank]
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
