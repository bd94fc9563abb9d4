"""Where rank 0's metrics go. A tracker starts from the rows so far, and has a `log` method for each later one."""

import time
from typing import Any

from trainlane.training.trackers.jsonl import JsonLines
from trainlane.training.trackers.tensorboard import TensorBoard
from trainlane.workspace import AttemptFolder


class Trackers:
    def __init__(self, attempt: AttemptFolder, resumed_step: int) -> None:
        """Rows after the resumed step describe work that was lost, so they go."""
        rows = [row for row in attempt.run.metric_rows() if row["step"] <= resumed_step]
        attempt.check_lease()
        self._attempt, self._trackers = attempt, (JsonLines(attempt.run, rows), TensorBoard(attempt.run, rows))
        self.eval_losses = {row["step"]: row["eval_loss"] for row in rows if "eval_loss" in row}

    def log(self, **row: Any) -> None:
        self._attempt.check_lease()
        row["time"] = round(time.time(), 3)
        for tracker in self._trackers:
            tracker.log(row)
        if "eval_loss" in row:
            self.eval_losses[row["step"]] = row["eval_loss"]
