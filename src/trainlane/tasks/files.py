"""Before a script that reads its own files: the model that `model.name` names is fetched for it."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainlane import console
from trainlane.data.sources import Source, fetch, hub, is_remote, tell
from trainlane.data.sources.local import unwrap
from trainlane.errors import InputError, TrainlaneError
from trainlane.settings import Settings
from trainlane.tasks import registry
from trainlane.tasks.spec import DatasetWriter
from trainlane.workspace import Workspace

_OF_TORCH = (".bin", ".pt", ".pth", ".ckpt")
_OF_OTHER_RUNTIMES = (".h5", ".msgpack", ".ot", ".onnx", ".onnx_data", ".gguf", ".tflite", ".mlmodel")


def _names_files(settings: Settings) -> bool:
    """A bare name, such as resnet18, is the script's to interpret, unless the task's models are downloaded."""
    task, name = registry.builtin(settings.task), settings.model.name
    return "/" in name or bool(name and task and task.has_base_model)


def locate(settings: Settings, workspace: Workspace, folders: Sequence[Path]) -> Settings:
    paths = (folder / os.path.expanduser(settings.model.name) for folder in folders)  # noqa: PTH111 (any text)
    if not _names_files(settings) or (path := next(filter(os.path.exists, paths), None)) is None:
        return settings
    name = os.path.join(".", workspace.portable(path.resolve()))  # noqa: PTH118 (it keeps the dot)
    return settings.replace(model={"name": name})


def check_model(settings: Settings, workspace: Workspace | None) -> Settings:
    return settings


def _from_hub(name: str, workspace: Workspace) -> Source:
    repository = hub.Repository("model", name, workspace)
    commit = repository.commit("")

    def choose() -> list[Any]:
        files = repository.files(commit)
        has_safetensors = any(file.path.endswith(".safetensors") for file in files)
        spare = _OF_OTHER_RUNTIMES + (_OF_TORCH if has_safetensors else ())
        return [file for file in files if not file.path.endswith(spare)]

    folder, transferred = repository.download(commit, "for a script", choose)
    return Source(folder, commit, transferred)


def download_model(settings: Settings, workspace: Workspace) -> Source | None:
    if not _names_files(settings):
        return None
    name = settings.model.name.removeprefix("hf://")
    try:
        is_on_hub = hub.NAME.fullmatch(name) and not is_remote(name)
        source = _from_hub(name, workspace) if is_on_hub else fetch(name, workspace)
    except TrainlaneError as error:  # the script may know better where to find it
        console.warn("TRAINLANE_BASE_MODEL will be empty, as model.name cannot be fetched:", *error.args)
        return None
    tell(f"hf://{name}" if is_on_hub else name, source)
    return Source(unwrap(source.path) if source.path.is_dir() else source.path, source.digest, source.transferred)


def dataset(
    source: Source,
    model: Path,
    settings: Settings,
    workspace: Workspace,
    eval_source: Source | None = None,
    *,
    evaluation_only: bool = False,
) -> DatasetWriter:
    raise InputError(
        "There is nothing to shard, as the script reads its own data. Set data.source, and unset data.kind."
    )
