"""Says why a job has not started, and decides when to wait no longer."""

import time

from trainlane import console
from trainlane.errors import TOO_FEW_NODES
from trainlane.launch.base import JobStatus, LaunchJob
from trainlane.workspace.records import Failure

# How long to wait for the last nodes before doing without them, or before allowing a blamed machine again.
_SHRINK_SECONDS, _AUTOSCALER_SECONDS, _AVOID_SECONDS = 60, 180, 180


class Start:
    def __init__(self, job: LaunchJob) -> None:
        self._job, self._cluster = job, job.settings.cluster
        self._waiting_since: dict[str, float] = {}
        self._unqueued = self._last_placed = time.monotonic()
        self.placed = 0  # nodes that have a machine

    def check(self, status: JobStatus) -> Failure | None:
        now, placed = time.monotonic(), sum(bool(node.machine) for node in status.nodes)
        for waiting in status.waiting:
            if waiting.reason not in self._waiting_since:
                console.note(f"waiting: {waiting}")
        self._waiting_since = {w.reason: self._waiting_since.get(w.reason, now) for w in status.waiting}
        if any(waiting.is_queued for waiting in status.waiting):
            self._unqueued = self._last_placed = now
        if placed != self.placed:
            self.placed, self._last_placed = placed, now
        is_lost = [
            waiting
            for waiting in status.waiting
            if waiting.certain_after is not None and now - self._waiting_since[waiting.reason] >= waiting.certain_after
        ]
        if (patience := self._patience()) and now - self._last_placed >= patience:
            return Failure(
                cause="unstarted", message=f"got {placed} of {self._cluster.nodes} nodes", code=TOO_FEW_NODES
            )
        if is_lost and not (patience and all(waiting.is_for_a_machine for waiting in is_lost)):
            return Failure(cause="fatal", message=f"The job cannot start: {is_lost[0]}.")
        if now - self._unqueued > (limit := self._cluster.start_seconds):
            reasons = "; ".join(map(str, status.waiting)) or "its nodes have not appeared"
            return Failure(cause="fatal", message=f"The job did not start in cluster.start_seconds={limit}: {reasons}")
        return None

    def _patience(self) -> float:
        """0 where another attempt would ask for the same."""
        cluster, seconds = self._cluster, _AVOID_SECONDS if self._job.avoided else 0
        if cluster.min_nodes and self.placed >= cluster.min_nodes:
            seconds = _AUTOSCALER_SECONDS if cluster.autoscaling else _SHRINK_SECONDS
        return min(seconds, cluster.start_seconds / 2) if self.placed < cluster.nodes else 0
