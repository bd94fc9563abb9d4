"""Frees the space of old runs, unused datasets and outdated downloads."""

import shutil
import time
from collections.abc import Callable
from pathlib import Path

from trainlane import console
from trainlane.client.display import shown_on_stderr
from trainlane.client.remotely import also_on_pvc
from trainlane.client.request import in_workspace
from trainlane.errors import InputError
from trainlane.workspace import Workspace, cleaning, ownership
from trainlane.workspace.files import files_in, lock


def _our_bytes(space: Workspace, folder: Path) -> int:
    try:
        names = set(files_in(folder)).difference(ownership.foreign_files(space, folder))
        return sum((folder / name).lstat().st_size for name in names)
    except FileNotFoundError:  # somebody has just begun to use it, or to remove it
        return 0


@also_on_pvc
@in_workspace()
def _unneeded(since: float, *, workspace: str | Path) -> dict[Path, int]:
    space = Workspace.at(workspace)
    return {path: _our_bytes(space, path) for path in cleaning.unneeded(space, since)}


def clean(
    confirm: Callable[[dict[Path, int]], bool], *, days: float = 30, workspace: str | Path = "workspace"
) -> list[Path]:
    """Remove what is unneeded and `days` old, if `confirm` agrees to those folders and their bytes. Gives what went."""
    if not days >= 0:
        raise InputError(f"The age should be 0 days or more, not {days}.")
    since = time.time() - days * 86400
    offered = _unneeded(since, workspace=workspace)
    return _remove(list(map(str, offered)), since, workspace=workspace) if confirm(offered) and offered else []


@also_on_pvc
@in_workspace()
def _remove(agreed: list[str], since: float, *, workspace: str | Path) -> list[Path]:
    space, offered = Workspace.at(workspace), set(map(Path, agreed))
    with lock(space.planning_lock):  # a run may have started while the user was thinking, but none can now
        still = [path for path in cleaning.unneeded(space, since) if path in offered]
        removed = [path for path in still if cleaning.retire(space, path, since)]
    for path in cleaning.retired(space):
        shutil.rmtree(path, ignore_errors=True)
    with shown_on_stderr():
        for path in removed:
            if left := list(files_in(path)):
                console.note(f"kept {console.count(len(left), 'file')} that Trainlane did not write: {path / left[0]}")
    return removed
