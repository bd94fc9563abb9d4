"""Finds the local files that the settings name."""

from collections.abc import Sequence
from pathlib import Path

from trainlane.data.sources import SYNTHETIC, hub, is_remote, local_path
from trainlane.errors import InputError
from trainlane.settings import Settings
from trainlane.settings.fields import TEXT
from trainlane.stages import language_model, own_code
from trainlane.stages.base_model import names_weights
from trainlane.workspace import Workspace


def locate(settings: Settings, workspace: Workspace, folders: Sequence[Path]) -> Settings:
    """Check that local paths exist, and write them so that every step finds the same files."""

    def settle(key: str, address: str) -> str:
        if not address or address == SYNTHETIC or is_remote(address):
            return address
        try:
            path = local_path(address, folders)
        except InputError as error:
            may_be_hub = key == "model.weights" and "/" in address and hub.NAME.fullmatch(address)
            raise InputError(f"{key}: {error}" + f" For the hub, write hf://{address}" * bool(may_be_hub)) from None
        return address if address.startswith("sample://") else workspace.portable(path)

    settings = own_code.locate(settings, workspace, folders)
    data, weights = settings.data, settings.model.weights
    if not data.source and not settings.train.script:
        raise InputError("data.source is not set. Give it in the recipe, or add data.source=... to the overrides.")
    if data.mirrors and not all(map(is_remote, (data.source, *data.mirrors))):
        raise InputError("data.mirrors takes URLs, and applies only where data.source is one.")
    if settings.kind == TEXT:
        settings = language_model.locate(settings, workspace, folders)
    return settings.replace(
        data={"source": settle("data.source", data.source), "class_map": settle("data.class_map", data.class_map)},
        model={"weights": weights if names_weights(weights) else settle("model.weights", weights)},
    )
