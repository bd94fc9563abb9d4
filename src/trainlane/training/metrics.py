"""metrics.jsonl: a row for every few steps, and one for each evaluation. TensorBoard gets the same."""

import json
import time
from typing import Any

from trainlane.training import events
from trainlane.workspace import AttemptFolder
from trainlane.workspace.files import write_text


class MetricsLog:
    def __init__(self, attempt: AttemptFolder, resumed_step: int) -> None:
        """Rows after the resumed step describe work that was lost, so they go."""
        self._attempt, self._path = attempt, attempt.run.metrics
        rows = [row for row in attempt.run.metric_rows() if row["step"] <= resumed_step]
        attempt.check_lease()
        write_text(self._path, "".join(json.dumps(row) + "\n" for row in rows))
        self._events = events.start(attempt.run, rows)
        self.eval_losses = {row["step"]: row["eval_loss"] for row in rows if "eval_loss" in row}

    def add(self, **row: Any) -> None:
        self._attempt.check_lease()
        row["time"] = round(time.time(), 3)
        with self._path.open("a") as file:
            file.write(json.dumps(row) + "\n")
        events.append(self._events, [row])
        if "eval_loss" in row:
            self.eval_losses[row["step"]] = row["eval_loss"]
