"""The files of a timm or transformers model, as far as finding them needs no torch."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from trainlane import console
from trainlane.data.sources import Source, fetch, hub, is_remote, tell
from trainlane.data.sources.local import unwrap
from trainlane.data.text.model_folder import PROCESSOR_FILES, needed_files, read_config
from trainlane.errors import InputError
from trainlane.settings import Settings
from trainlane.tasks.image_classification import CONFIG
from trainlane.workspace import Workspace

LibraryName = Literal["timm", "transformers"]

_DESCRIPTIONS = (CONFIG, *PROCESSOR_FILES)


def need_timm() -> None:
    if not importlib.util.find_spec("timm"):
        raise InputError("This model needs timm. Install it with: pip install 'trainlane[timm]'")


def library_of(folder: Path) -> LibraryName:
    if folder.is_file():
        raise InputError(f"model.name: {folder} is a file. Give it as model.weights, or name a model's folder.")
    config = read_config(folder)
    if "architecture" in config:
        need_timm()
        return "timm"
    if "model_type" not in config:
        raise InputError(
            f"{folder} holds neither a timm nor a transformers model. "
            "For torchvision's weights or ours, give the folder as model.weights, and the architecture as model.name."
        )
    return "transformers"


def _from_hub(settings: Settings, workspace: Workspace, *, with_weights: bool) -> Source:
    repository = hub.Repository("model", settings.model.name, workspace)
    commit = repository.commit(settings.model.revision)

    def choose() -> Sequence[hub.File]:
        files = {file.path: file for file in repository.files(commit)}
        if CONFIG not in files:
            raise InputError(f"{repository.name} has no {CONFIG}, so it is neither a timm nor a transformers model.")
        needed = needed_files(repository.name, list(files), with_code=False)
        return [files[path] for path in needed if with_weights or path in _DESCRIPTIONS]

    folder, transferred = repository.download(commit, "model" if with_weights else "image configuration", choose)
    return Source(folder, commit, transferred)


def configuration(settings: Settings, workspace: Workspace) -> Source:
    """A folder that describes the model. Only one at an address is fetched whole for that."""
    name = settings.model.name
    if hub.NAME.fullmatch(name):
        return _from_hub(settings, workspace, with_weights=False)
    path = fetch(name, workspace).path if is_remote(name) else workspace.root / name
    return Source(unwrap(path) if path.is_dir() else path, "")


def download(settings: Settings, workspace: Workspace) -> Source:
    name = settings.model.name
    if hub.NAME.fullmatch(name):
        source = _from_hub(settings, workspace, with_weights=True)
        console.note(f"{'downloaded' if source.transferred else 'already have'} {name} at commit {source.digest[:12]}")
    else:
        source = fetch(name, workspace)
        tell(name, source)
    folder = unwrap(source.path) if source.path.is_dir() else source.path
    library_of(folder)
    needed_files(name, [path.name for path in folder.iterdir()], with_code=False)
    return Source(folder, source.digest, source.transferred)
