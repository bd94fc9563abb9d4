"""Works out which runs, datasets and downloads nothing needs any more, and takes them away."""

import contextlib
import json
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import Timeout

from trainlane.errors import InputError
from trainlane.workspace import activity, ownership
from trainlane.workspace.downloads import Download
from trainlane.workspace.files import files_in, lock, lock_of
from trainlane.workspace.layout import EVALUATIONS, RunFolder, Workspace
from trainlane.workspace.models import ModelFolder
from trainlane.workspace.records import Result

_RUNS = ("runs", EVALUATIONS)
_KINDS = (*_RUNS, "datasets", "downloads")


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def _mentions(workspace: Workspace, record: Any, start: Path | None = None) -> set[Path]:
    """The folders that a record names, such as a job's dataset or the weights that it started from."""
    root = f"{workspace.root}/"
    texts = (part for text in _strings(record) for part in {text, text.partition("=")[2]})  # as in --init=PATH
    paths = (os.path.normpath((start or workspace.root) / text) for text in texts if "/" in text)
    heads = (path.removeprefix(root).split("/")[:2] for path in paths)
    return {workspace.root.joinpath(*parts) for parts in heads if len(parts) == 2 and parts[0] in _KINDS}


def _read(path: Path) -> Any:
    with contextlib.suppress(OSError, ValueError, RecursionError):
        return json.loads(path.read_bytes())
    return None


def _needs(workspace: Workspace, folder: Path) -> set[Path]:
    if folder.parent == workspace.datasets:  # it may read its tars in place
        return _mentions(workspace, _read(folder / "manifest.json"), folder)
    if folder.parent == workspace.downloads:
        return set()
    run = RunFolder(folder)
    return _mentions(workspace, [_read(path) for path in (run.plan, *run.logs.glob("*/job.json"))])


def _may_use_any_data(run: RunFolder) -> bool:
    """A live run names its dataset only when its first job starts, and that record may be damaged."""
    planned = activity.changed_at(run.plan)
    jobs = [path for path in run.logs.glob("*/job.json") if activity.changed_at(path) >= planned]
    return not jobs or not all(isinstance(job := _read(path), dict) and "dataset" in job for path in jobs)


def _publisher(workspace: Workspace, version: Path) -> set[Path]:
    """The run that published a version whose own record is lost."""
    found = set()
    for run in workspace.runs():
        with contextlib.suppress(InputError):
            result = Result.peek_brief(run.result)
            if result and result.gate and result.gate.published == workspace.portable(version):
                found.add(run.path)
    return found


def _needed_by_models(workspace: Workspace) -> set[Path]:
    needed: set[Path] = set()
    for models in ModelFolder.all_in(workspace):
        current = models.current_version()
        for version in models.versions():
            if (made := models.readable(version)) is None:
                needed |= _publisher(workspace, models.path / version)
                needed |= _mentions(workspace, _read(models.path / version / "trainlane.json"))  # an adapter's base
                continue
            needed |= _mentions(workspace, [made.base_model, made.settings["model"]])
            if current in (version, None):
                needed.add(workspace.root / "runs" / made.run)
    return needed


def _superseded_downloads(workspace: Workspace) -> dict[Path, float]:
    """Those whose address has since given another copy, each with the time of its last use."""
    by_origin: dict[str, list[tuple[float, Path]]] = {}
    for download in Download.all_in(workspace):
        with contextlib.suppress(InputError):
            if download.path.is_dir() and (listing := download.listing()) and listing.origin:
                by_origin.setdefault(listing.origin, []).append((activity.changed_at(download.record), download.path))
    return {path: used for copies in by_origin.values() for used, path in copies if used < max(copies)[0]}


def unneeded(workspace: Workspace, since: float) -> list[Path]:
    """Those that have not been used since this time. Published models are never among them."""
    runs = [RunFolder(path.parent) for kind in _RUNS for path in sorted(workspace.root.glob(f"{kind}/[!.]*/.state"))]
    live = [run for run in runs if activity.may_be_live(run)]
    used = {run.path: activity.last_change(run) for run in runs}
    used |= {path: activity.changed_at(path) for path in ownership.datasets(workspace)}
    used |= _superseded_downloads(workspace)
    needed = {path for path, when in used.items() if when > since or path.is_symlink()}
    needed |= {run.path for run in live} | {run.path for run in runs if not run.plan.exists()}
    needed |= _needed_by_models(workspace)
    if any(map(_may_use_any_data, live)):
        needed |= {path for path in used if path.parent.name not in _RUNS}
    waiting = list(needed)
    while waiting:
        waiting += (more := _needs(workspace, waiting.pop()) - needed)
        needed |= more
    return [path for path in used if path not in needed]


def _last_use(workspace: Workspace, folder: Path) -> float:
    if folder.parent == workspace.downloads:
        return activity.changed_at(Download(workspace, folder.name).record)
    return (
        activity.changed_at(folder) if folder.parent == workspace.datasets else activity.last_change(RunFolder(folder))
    )


def _move_out(workspace: Workspace, folder: Path, aside: Path) -> None:
    """Move our files to `aside`, and leave the user's where they are."""
    if not (foreign := set(ownership.foreign_files(workspace, folder))):
        folder.rename(aside)
        return
    aside.mkdir()
    # What marks the folder as ours goes last, so that a later call can finish an interrupted one.
    marks = (".state/", *ownership.DATASET_MARKS)
    names = sorted(set(files_in(folder)) - foreign, key=lambda name: name.startswith(marks))
    for number, name in enumerate(names):
        (folder / name).rename(aside / str(number))
    for parent in sorted({above for name in names for above in Path(name).parents}, reverse=True):
        with contextlib.suppress(OSError):  # it is not empty
            (folder / parent).rmdir()


def retire(workspace: Workspace, folder: Path, since: float) -> bool:
    """Take a folder's name away, unless it is in use. `retired` lists what is left to delete.

    The caller holds `workspace.planning_lock`, so no run can begin to need it.
    """
    run = RunFolder(folder)
    guards = [lock(run.pipeline_lock), lock(run.step_lock)] if folder.parent.name in _RUNS else [lock_of(folder)]
    with contextlib.suppress(Timeout), contextlib.ExitStack() as held:
        for guard in guards:
            held.enter_context(guard.acquire(timeout=0))
        if _last_use(workspace, folder) <= since:
            _move_out(workspace, folder, folder.with_name(f".{secrets.token_hex(8)}.cleaned"))
            if folder.parent == workspace.downloads:
                Download(workspace, folder.name).record.unlink()
            return True
    return False


def retired(workspace: Workspace) -> list[Path]:
    return [path for kind in _KINDS for path in workspace.root.glob(f"{kind}/.{'[0-9a-f]' * 16}.cleaned")]
