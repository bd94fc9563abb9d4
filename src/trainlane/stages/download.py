"""Brings the data and the starting weights onto the workspace. No rank ever downloads."""

import re

from trainlane import console
from trainlane.data.sources import SYNTHETIC, Source, fetch, is_remote
from trainlane.data.sources.local import entries
from trainlane.errors import InputError
from trainlane.settings import Settings
from trainlane.stages.pointers import Downloads
from trainlane.stages.step import step
from trainlane.workspace import Workspace


def download(ticket: str) -> str:
    with step("download", ticket) as current:
        return fetch_all(current.settings, current.workspace).model_dump_json()


def fetch_all(settings: Settings, workspace: Workspace) -> Downloads:
    data = settings.data
    if data.source == SYNTHETIC:
        downloads = Downloads(data=SYNTHETIC, data_digest=SYNTHETIC)
    else:
        source = fetch(data.source, workspace, data.sha256, data.mirrors)
        _tell(data.source, source)
        downloads = Downloads(data=workspace.portable(source.path), data_digest=source.digest)
    if settings.model.weights:
        weights = _weights(settings.model.weights, workspace)
        downloads.base_model, downloads.base_model_digest = workspace.portable(weights.path), weights.digest
    return downloads


def _tell(address: str, source: Source) -> None:
    how = "downloaded" if source.transferred else "already have" if is_remote(address) else "using"
    console.note(f"{how} {address}")


def _weights(address: str, workspace: Workspace) -> Source:
    # torchvision ends a file's name with the start of its SHA-256.
    named = re.fullmatch(r"https://download\.pytorch\.org/models/.*-([0-9a-f]{8})\.pth", address)
    source = fetch(address, workspace, named[1] if named else "", unpack=False)
    _tell(address, source)
    files = entries(source.path) if source.path.is_dir() else [source.path]
    files = [file for file in files if file.name == "model.safetensors"] or files
    if len(files) != 1:
        raise InputError(f"model.weights: {source.path} is a folder without model.safetensors. Name a file.")
    return Source(files[0], source.digest)
