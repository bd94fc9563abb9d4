"""A `model.name` that stands for files: a name on the hub, a folder, or a folder's address."""

import os
from collections.abc import Sequence
from pathlib import Path

from trainlane.data.sources import hub, hub_cache, is_remote, local_path
from trainlane.errors import InputError
from trainlane.settings.sections.model import Model
from trainlane.workspace import Workspace


def located(model: Model, workspace: Workspace, folders: Sequence[Path]) -> str:
    """A folder outranks the hub's model of the same name. Its path is written so that it cannot be taken for one."""
    name = model.name.removeprefix("hf://")
    is_folder = name == model.name and any((folder / name).is_dir() for folder in folders)
    if is_folder or not (hub.NAME.fullmatch(name) or is_remote(name)):
        try:
            name = os.path.join(".", workspace.portable(local_path(name, folders)))  # noqa: PTH118 (it keeps the dot)
        except InputError as error:
            raise InputError(f"model.name: {error}") from None
    if model.revision and not hub.NAME.fullmatch(name):
        raise InputError(f"model.revision applies to a model on the hub, and {name} is not one. Remove it.")
    return name


def at_hand(name: str, revision: str, workspace: Workspace, needed: str) -> Path | None:
    """A folder with that file of a hub model, among the downloads or in the client's cache."""
    for file in sorted(workspace.downloads.glob(f"[!.]*/{hub.ORIGIN}")):
        origin = hub.Origin.peek(file)
        if origin and origin.name == name and revision in ("", origin.commit) and file.with_name(needed).exists():
            return file.parent
    cached = hub_cache.snapshot_of(name, hub_cache.commit(name, revision) or revision)
    return cached if (cached / needed).exists() else None
