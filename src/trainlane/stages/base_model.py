"""The model that training starts from: checked in planning, and fetched in the download step."""

import contextlib
import os
import re
from typing import Any

from trainlane.data.sources import Source, fetch, hub, tell
from trainlane.data.sources.local import entries
from trainlane.errors import InputError
from trainlane.launch.kubernetes import here
from trainlane.settings import Settings
from trainlane.settings.fields import TEXT
from trainlane.stages import language_model
from trainlane.tasks.ask import ask
from trainlane.tasks.image import BUILT_IN_MODELS
from trainlane.workspace import Workspace
from trainlane.workspace.layout import VARIABLE


def names_weights(weights: str) -> bool:
    return bool(re.fullmatch(r"DEFAULT|IMAGENET\w+", weights, re.IGNORECASE))


def check(settings: Settings) -> Settings:
    """Refuse an unknown model, and pin its weights: to an address for torchvision's, to a commit for the hub's."""
    if settings.kind == TEXT:
        # Only a step knows its workspace. Elsewhere the download follows at once, and makes its own checks.
        is_step = VARIABLE in os.environ or here.is_step()
        return language_model.check(settings, Workspace.of_step()) if is_step else settings
    model = settings.model
    is_named = names_weights(model.weights)
    if settings.has_own_code and not is_named:  # the name is the user's to interpret
        return settings
    if model.name in BUILT_IN_MODELS:
        if is_named:
            raise InputError(f"torchvision has no weights for {model.name}. Give model.weights a file.")
        return settings
    url = ask("weights_url", model.name, model.weights if is_named else "")
    return settings.replace(model={"weights": url}) if is_named else settings


def download(settings: Settings, workspace: Workspace) -> Source | None:
    if settings.kind == TEXT:
        return language_model.download(settings, workspace)
    return _weights(settings.model.weights, workspace) if settings.model.weights else None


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
