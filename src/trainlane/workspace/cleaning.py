"""Works out which runs and datasets nothing needs any more."""

import contextlib
import json
import time
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from trainlane.workspace import activity
from trainlane.workspace.layout import RunFolder, Workspace
from trainlane.workspace.models import ModelFolder
from trainlane.workspace.records import DamagedRecord


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def _mentions(workspace: Workspace, record: Any) -> set[Path]:
    """The runs and datasets that a record names, such as a job's dataset or the weights that it started from."""
    paths = (PurePosixPath(text.removeprefix(f"{workspace.root}/")).parts[:2] for text in _strings(record))
    return {workspace.root.joinpath(*parts) for parts in paths if len(parts) == 2 and parts[0] in ("runs", "datasets")}


def _needs(run: RunFolder) -> set[Path]:
    found = {run.path}
    for path in (run.plan, *run.logs.glob("*/job.json")):
        with contextlib.suppress(OSError, ValueError):
            found |= _mentions(run.workspace, json.loads(path.read_bytes()))
    return found


def _is_live(run: RunFolder) -> bool:
    try:
        return activity.is_live(run)
    except DamagedRecord:
        return activity.is_followed(run)


def _may_still_choose_data(run: RunFolder) -> bool:
    """A live run names its dataset only when its first job starts."""
    return all(job.stat().st_mtime < run.plan.stat().st_mtime for job in run.logs.glob("*/job.json"))


def unneeded(workspace: Workspace, seconds: float) -> list[Path]:
    """Those that have not changed for this long. Downloads and published models are never among them."""
    limit, runs = time.time() - seconds, {run.path: run for run in workspace.runs()}
    live = [run for run in runs.values() if _is_live(run)]
    needed = {run.path for run in runs.values() if run in live or activity.last_change(run) > limit}
    for models in ModelFolder.all_in(workspace):
        for version in models.versions():
            made = models.provenance(version)
            needed |= _mentions(workspace, [made.base_model, made.settings["model"]])
            if version == models.current_version():
                needed.add(workspace.run(made.run).path)
    waiting = list(needed)
    while waiting:
        if (path := waiting.pop()) in runs:
            waiting += (more := _needs(runs[path]) - needed)
            needed |= more
    datasets = [] if any(map(_may_still_choose_data, live)) else sorted(workspace.datasets.glob("[!.]*"))
    return [path for path in (*runs, *(d for d in datasets if d.stat().st_mtime <= limit)) if path not in needed]
