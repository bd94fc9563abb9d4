"""predictions.jsonl: a row for each evaluated sample, in the order of its split."""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trainlane.workspace.files import write_text
from trainlane.workspace.records import DamagedRecord

Row = dict[str, Any]


def _finite(value: Any) -> Any:
    """JSON has no NaN and no infinity."""
    if isinstance(value, dict):
        return {name: _finite(item) for name, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write(path: Path, rows: Iterable[Row]) -> None:
    write_text(path, "".join(json.dumps(_finite(row)) + "\n" for row in rows))


def read(path: Path) -> list[Row]:
    """The rows, or none where there is no such file."""
    try:
        rows = [json.loads(line) for line in path.read_bytes().splitlines()]
    except FileNotFoundError:
        return []
    except ValueError as error:
        raise DamagedRecord(f"{path} is damaged: {error}") from None
    if not all(isinstance(row, dict) and "id" in row for row in rows):
        raise DamagedRecord(f"{path} is damaged: a line is not a prediction.")
    return rows
