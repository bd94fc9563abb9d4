"""Before training an image model: its name is checked, its starting weights fetched, and its dataset written."""

import contextlib
import importlib.util
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainlane import console
from trainlane.data.images.prepare import ImageWriter
from trainlane.data.shards.format import Manifest
from trainlane.data.sources import Source, fetch, hub, settle_path, tell
from trainlane.data.sources.local import entries
from trainlane.errors import InputError
from trainlane.settings import Settings
from trainlane.settings.sections.data import Data
from trainlane.tasks import model_names
from trainlane.tasks.ask import ask
from trainlane.tasks.image_classification import (
    BUILT_IN_MODELS,
    CONFIG,
    WEIGHT_FILES,
    class_weights,
    library_files,
    review,
)
from trainlane.workspace import Workspace

_URL = f"{__package__}.models:weights_url"
_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".ckpt")


def _is_torchvision_name(weights: str) -> bool:
    return bool(re.fullmatch(r"DEFAULT|IMAGENET\w+", weights, re.IGNORECASE))


def locate(settings: Settings, workspace: Workspace, folders: Sequence[Path]) -> Settings:
    if settings.has_library_model:
        name = model_names.located(settings.model, workspace, folders)
        if untagged := re.fullmatch(r"timm/([^./]+)", name):
            library_files.need_timm()
            name = ask(f"{__package__}.timm_models:hub_name", untagged[1])
        return settings.replace(model={"name": name})
    weights = settings.model.weights
    if _is_torchvision_name(weights):
        return settings
    hint = f" For the hub, write hf://{weights}" if "/" in weights and hub.NAME.fullmatch(weights) else ""
    return settings.replace(model={"weights": settle_path("model.weights", weights, workspace, folders, hint)})


def _refuse_another_resnet(name: str, weights: str) -> None:
    """The photos recipe's weights stay when only model.name is overridden. Telling so needs no download."""
    timm = re.fullmatch(r"hf://timm/(resnet\d+)\.[^/]+", weights)
    if timm and timm[1] != name:
        if name not in BUILT_IN_MODELS:
            ask(_URL, name, "")  # a typo has a better message
        example = f", such as hf://timm/{name}.a1_in1k" if re.fullmatch(r"resnet(18|34|50|101|152)", name) else ""
        default = "" if name in BUILT_IN_MODELS else "; or to DEFAULT, for torchvision's"
        raise InputError(
            f"model.name is {name}, but model.weights is {weights}, which is for {timm[1]}.",
            f"Set model.weights to weights for {name}{example}{default}. An empty model.weights= trains from scratch.",
        )


def _refuse_a_small_max_side(data: Data) -> None:
    if data.max_side and data.image_size and data.max_side < data.image_size:
        raise InputError(
            f"data.max_side is {data.max_side}, less than the data.image_size of {data.image_size}, so images would "
            f"be shrunk and then scaled up again. Raise it, to about {2 * data.image_size} for photos, or remove it."
        )


def check_model(settings: Settings, workspace: Workspace | None) -> Settings:
    """Refuse an unknown model or weights that do not fit it. torchvision's name for weights becomes their address."""
    _refuse_a_small_max_side(settings.data)
    has_onnx = all(map(importlib.util.find_spec, ("onnxscript", "onnxruntime")))
    if workspace and settings.export.formats and not has_onnx and not settings.cluster.image:
        raise InputError("export.formats needs the onnx extra. Install it with: pip install 'trainlane[onnx]'")
    name, is_built_in = settings.model.name, settings.model.name in BUILT_IN_MODELS
    if _is_torchvision_name(settings.model.weights):
        if is_built_in:
            raise InputError(f"torchvision has no weights for {name}. Give model.weights a file.")
        settings = settings.replace(model={"weights": ask(_URL, name, settings.model.weights)})
    if settings.has_own_code:  # the name is the user's to interpret
        return settings
    has_batch_norm, wishes = name.startswith("resnet"), (settings.data.image_size, settings.model.freeze)
    if not settings.has_library_model:
        _refuse_another_resnet(name, settings.model.weights)
        weights = download_model(settings, workspace) if workspace else None
        if weights or not is_built_in:  # asking takes seconds
            has_batch_norm = ask(f"{__package__}.checks:check", name, str(weights.path) if weights else "", *wishes)
    elif workspace:
        described = library_files.configuration(settings, workspace)
        has_batch_norm = ask(f"{__package__}.checks:check_library", str(described.path), *wishes)
        settings = settings.replace(model={"revision": described.digest})
    if has_batch_norm and (warning := settings.train.batch_norm_warning(settings.cluster.world_size)):
        console.warn(warning)
    return settings


def download_model(settings: Settings, workspace: Workspace) -> Source | None:
    if settings.has_library_model:
        return library_files.download(settings, workspace)
    return _weights(settings.model.weights, workspace) if settings.model.weights else None


class _ReviewedWriter(ImageWriter):
    def review(self, folder: Path, manifest: Manifest) -> None:
        if isinstance(named := self._settings.train.class_weights, dict) and "train" in manifest.splits:
            class_weights.of(named, folder, manifest)  # a misspelt class shows before any node starts
        for warning in review.of_dataset(self._settings, folder, manifest):
            console.warn(warning)


def dataset(
    source: Source,
    model: Path,
    settings: Settings,
    workspace: Workspace,
    eval_source: Source | None = None,
    *,
    evaluation_only: bool = False,
) -> ImageWriter:
    _refuse_a_small_max_side(settings.data)  # `prepare` and `evaluate` make no plan
    return _ReviewedWriter(source, settings, workspace, eval_source, evaluation_only=evaluation_only)


def _from_hub(name: str, revision: str, workspace: Workspace) -> Source:
    repository = hub.Repository("model", name, workspace)
    commit = repository.commit(revision)

    def choose() -> list[Any]:
        files = {file.path: file for file in repository.files(commit)}
        if not (found := [files[path] for path in WEIGHT_FILES if path in files]):
            raise InputError(f"model.weights: {name} has no {' or '.join(WEIGHT_FILES)}. Give a file's URL.")
        return found[:1] + [files[path] for path in (CONFIG,) if path in files]

    try:
        folder, transferred = repository.download(commit, "weights and configuration", choose)
    except hub.Unreachable:
        if not repository.has(commit, "weights"):  # as version 0.1 fetched them
            raise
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
    usual = [file for name in WEIGHT_FILES for file in files if file.name == name]
    files = usual[:1] or [file for file in files if file.suffix in _SUFFIXES] or files
    if len(files) != 1:
        raise InputError(f"model.weights: {source.path} is a folder without model.safetensors. Name a file.")
    return Source(files[0], source.digest)
