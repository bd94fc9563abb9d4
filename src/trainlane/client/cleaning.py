"""Frees the space of old runs, unused datasets and outdated downloads."""

import shutil
import time
from collections.abc import Callable
from pathlib import Path

from trainlane import console
from trainlane.client.display import shown_on_stderr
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


@in_workspace()
def clean(
    confirm: Callable[[dict[Path, int]], bool], *, days: float = 30, workspace: str | Path = "workspace"
) -> list[Path]:
    """Remove what is unneeded and `days` old, if `confirm` agrees to those folders and their bytes. Gives what went."""
    if not days >= 0:
        raise InputError(f"The age should be 0 days or more, not {days}.")
    space, since = Workspace.at(workspace), time.time() - days * 86400
    offered = {path: _our_bytes(space, path) for path in cleaning.unneeded(space, since)}
    if not confirm(offered) or not offered:
        return []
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
