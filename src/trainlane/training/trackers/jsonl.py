"""metrics.jsonl: a row for every few steps, and one for each evaluation."""

import json
from typing import Any

from trainlane.workspace import RunFolder
from trainlane.workspace.files import write_text


class JsonLines:
    def __init__(self, run: RunFolder, rows: list[dict[str, Any]]) -> None:
        self._path = run.metrics
        write_text(self._path, "".join(json.dumps(row) + "\n" for row in rows))

    def log(self, row: dict[str, Any]) -> None:
        with self._path.open("a") as file:
            file.write(json.dumps(row) + "\n")
