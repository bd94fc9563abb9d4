"""Finds the local files that the settings name."""

from collections.abc import Sequence
from pathlib import Path

from trainlane.data.sources import is_remote, settle_path
from trainlane.errors import InputError
from trainlane.settings import Settings
from trainlane.stages import own_code
from trainlane.workspace import Workspace


def locate(settings: Settings, workspace: Workspace, folders: Sequence[Path]) -> Settings:
    """Check that local paths exist, and write them so that every step finds the same files."""
    settings = own_code.locate(settings, workspace, folders)
    data = settings.data
    if not data.source and not settings.train.script:
        raise InputError("data.source is not set. Give it in the recipe, or add data.source=... to the overrides.")
    if data.mirrors and not all(map(is_remote, (data.source, *data.mirrors))):
        raise InputError("data.mirrors takes URLs, and applies only where data.source is one.")
    settings = settings.spec.preparation.locate(settings, workspace, folders)
    paths = {"source": data.source, "class_map": data.class_map}
    return settings.replace(
        data={key: settle_path(f"data.{key}", path, workspace, folders) for key, path in paths.items()}
    )
