"""Notices that a job has stopped moving, and finds the rank that holds up the others."""

import time
from collections import Counter

from trainlane.launch.base import Job
from trainlane.workspace.records import Beat, Failure

_START_SECONDS = 900  # until rank 0 says how long to wait
_ANSWER_SECONDS = 4


class Watchdog:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._ticks = -1
        self._moved = time.monotonic()
        self._asked: float | None = None

    def check(self) -> Failure | None:
        """Call this while all nodes run. It gives a failure a few seconds after asking for the stacks."""
        folder, now = self._job.folder, time.monotonic()
        if self._asked is not None:
            return self._blame(self._asked - self._moved) if now - self._asked > _ANSWER_SECONDS else None
        beat = Beat.peek(folder.beat(0))
        if self._ticks != (ticks := beat.ticks if beat else 0):
            self._ticks, self._moved = ticks, now
        if now - self._moved > (beat.patience if beat else _START_SECONDS) or folder.stack_request.exists():
            folder.stack_request.touch()
            self._asked = now
        return None

    @property
    def is_investigating(self) -> bool:
        return self._asked is not None

    def _blame(self, seconds: float) -> Failure:
        folder, cluster = self._job.folder, self._job.settings.cluster
        beats = {rank: Beat.peek(folder.beat(rank)) for rank in range(cluster.world_size)}
        places = {rank: self._place(rank) for rank in beats}
        # First those that cannot answer, then the one furthest behind, then the one whose stack is the odd one.
        same_place = Counter(places.values())
        keys = {
            rank: (bool(places[rank]), beat.ticks if beat else -1, same_place[places[rank]])
            for rank, beat in beats.items()
        }
        rank = min(keys, key=keys.__getitem__)
        beat = beats[rank]
        doing = f"stalled while {beat.phase} in step {beat.step + 1}" if beat and places[rank] else "does not answer"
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
