"""Frees the space of old runs and unused datasets."""

import contextlib
from collections.abc import Callable
from pathlib import Path

from filelock import Timeout

from trainlane.client.request import explained
from trainlane.errors import InputError
from trainlane.workspace import RunFolder, Workspace
from trainlane.workspace.cleaning import unneeded
from trainlane.workspace.files import exclusive, lock, remove


def _bytes_in(folder: Path) -> int:
    return sum(path.lstat().st_size for path in folder.rglob("*") if not path.is_dir())


def _alone_with(path: Path, space: Workspace) -> contextlib.AbstractContextManager[object]:
    if path.parent == space.datasets:
        return exclusive(path, "using this dataset")
    return lock(RunFolder(path).step_lock).acquire(timeout=0)


@explained()
def clean(
    confirm: Callable[[dict[Path, int]], bool], *, days: float = 30, workspace: str | Path = "workspace"
) -> list[Path]:
    """Remove what is unneeded and `days` old, if `confirm` agrees to those folders and their bytes. Gives what went."""
    if not days >= 0:
        raise InputError(f"The age should be 0 days or more, not {days}.")
    space = Workspace.at(workspace)
    offered = {path: _bytes_in(path) for path in unneeded(space, days * 86400)}
    if not confirm(offered):
        return []
    removed = []
    for path in unneeded(space, days * 86400):  # a run may have started while the user was thinking
        if path in offered:
            with contextlib.suppress(Timeout), _alone_with(path, space):
                remove(path)
                removed.append(path)
    return removed
