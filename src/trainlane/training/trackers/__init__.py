"""Where rank 0's metrics go. A tracker starts from the rows so far, and has a `log` method for each later one."""

import time
from collections.abc import Iterable
from typing import Any

from trainlane.evaluation.best import is_evaluation
from trainlane.training.trackers.jsonl import JsonLines
from trainlane.training.trackers.tensorboard import TensorBoard
from trainlane.workspace import AttemptFolder


class Trackers:
    def __init__(self, attempt: AttemptFolder, resumed_step: int, evaluations: Iterable[dict[str, Any]] = ()) -> None:
        """Rows after the resumed step describe work that was lost, so they go. Any of `evaluations` that is missing
        comes back."""
        rows = [row for row in attempt.run.metric_rows() if row["step"] <= resumed_step]
        evaluated = {row["step"] for row in rows if is_evaluation(row)}
        rows += [row for row in evaluations if row["step"] not in evaluated]
        rows.sort(key=lambda row: row["step"])
        attempt.check_lease()
        self._attempt, self._trackers = attempt, (JsonLines(attempt.run, rows), TensorBoard(attempt.run, rows))
        self.earlier_evaluations = list(filter(is_evaluation, rows))

    def log(self, **row: Any) -> None:
        self._attempt.check_lease()
        row["time"] = round(time.time(), 3)
        for tracker in self._trackers:
            tracker.log(row)
