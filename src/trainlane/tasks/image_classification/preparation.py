"""Before training an image model: its name is checked, its starting weights fetched, and its dataset written."""

import contextlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainlane.data.images.prepare import ImageWriter
from trainlane.data.sources import Source, fetch, hub, settle_path, tell
from trainlane.data.sources.local import entries
from trainlane.errors import InputError
from trainlane.settings import Settings
from trainlane.tasks.ask import ask
from trainlane.tasks.image_classification import BUILT_IN_MODELS
from trainlane.workspace import Workspace


def _is_torchvision_name(weights: str) -> bool:
    return bool(re.fullmatch(r"DEFAULT|IMAGENET\w+", weights, re.IGNORECASE))


def locate(settings: Settings, workspace: Workspace, folders: Sequence[Path]) -> Settings:
    weights = settings.model.weights
    if _is_torchvision_name(weights):
        return settings
    hint = f" For the hub, write hf://{weights}" if "/" in weights and hub.NAME.fullmatch(weights) else ""
    return settings.replace(model={"weights": settle_path("model.weights", weights, workspace, folders, hint)})


def check_model(settings: Settings, workspace: Workspace | None) -> Settings:
    """Refuse an unknown model, and replace torchvision's name for its weights by their address."""
    model = settings.model
    is_named = _is_torchvision_name(model.weights)
    if settings.has_own_code and not is_named:  # the name is the user's to interpret
        return settings
    if model.name in BUILT_IN_MODELS:
        if is_named:
            raise InputError(f"torchvision has no weights for {model.name}. Give model.weights a file.")
        return settings
    url = ask(f"{__package__}.models:weights_url", model.name, model.weights if is_named else "")
    return settings.replace(model={"weights": url}) if is_named else settings


def download_model(settings: Settings, workspace: Workspace) -> Source | None:
    return _weights(settings.model.weights, workspace) if settings.model.weights else None


def dataset(source: Source, model: Path, settings: Settings, workspace: Workspace) -> ImageWriter:
    return ImageWriter(source, settings, workspace)


def _from_hub(name: str, revision: str, workspace: Workspace) -> Source:
    repository = hub.Repository("model", name, workspace)
    commit = repository.commit(revision)

    def choose() -> list[Any]:
        files = {file.path: file for file in repository.files(commit)}
        if not (found := [files[path] for path in ("model.safetensors", "pytorch_model.bin") if path in files]):
            raise InputError(f"model.weights: {name} has no model.safetensors or pytorch_model.bin. Give a file's URL.")
        return found[:1]

    folder, transferred = repository.download(commit, "weights", choose)
    return Source(folder, commit, transferred)


def _fetched(address: str, workspace: Workspace) -> Source:
    if model := re.fullmatch(r"hf://(?!datasets/)([\w.-]+/[\w.-]+)(?:@([^/]+))?", address):
        try:
            return _from_hub(model[1], model[2] or "", workspace)
        except InputError:
            with contextlib.suppress(InputError):  # the same form also names a dataset
                return fetch(address, workspace, unpack=False)
            raise
    # torchvision ends a file's name with the start of its SHA-256.
    named = re.fullmatch(r"https://download\.pytorch\.org/models/.*-([0-9a-f]{8})\.pth", address)
    return fetch(address, workspace, named[1] if named else "", unpack=False)


def _weights(address: str, workspace: Workspace) -> Source:
    source = _fetched(address, workspace)
    tell(address, source)
    files = entries(source.path) if source.path.is_dir() else [source.path]
    files = [file for file in files if file.name == "model.safetensors"] or files
    if len(files) != 1:
        raise InputError(f"model.weights: {source.path} is a folder without model.safetensors. Name a file.")
    return Source(files[0], source.digest)
