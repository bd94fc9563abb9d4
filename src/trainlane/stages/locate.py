"""Finds the local files that the settings name."""

from collections.abc import Sequence
from pathlib import Path

from trainlane.data.sources import SYNTHETIC, is_remote, settle_path
from trainlane.errors import InputError
from trainlane.settings import Settings
from trainlane.settings.schema import FILES
from trainlane.settings.sections.data import Data
from trainlane.stages import adapters, eval_settings, own_code
from trainlane.workspace import Workspace


def _check_eval_source(settings: Settings) -> None:
    data = settings.data
    if settings.kind == FILES:
        raise InputError("data.eval_source does not apply, as the script reads its own data. Remove it.")
    if SYNTHETIC in (data.source, data.eval_source):
        raise InputError("data.eval_source does not go with synthetic data. Remove it, or name real data in both.")
    if data.eval_fraction != Data().eval_fraction:
        raise InputError("data.eval_fraction does not apply, as data.eval_source is the evaluation split. Remove one.")


def locate_mix(settings: Settings, workspace: Workspace, folders: Sequence[Path]) -> Settings:
    mix = [
        part.model_copy(update={"source": settle_path("data.mix", part.source, workspace, folders)})
        for part in settings.data.mix
    ]
    return settings.replace(data={"mix": mix})


def locate(settings: Settings, workspace: Workspace, folders: Sequence[Path]) -> Settings:
    """Check that local paths exist, and write them so that every step finds the same files."""
    settings = eval_settings.locate(own_code.locate(settings, workspace, folders), workspace, folders)
    data = settings.data
    if not data.sources and not settings.train.script:
        raise InputError("data.source is not set. Give it in the recipe, or add data.source=... to the overrides.")
    if data.mirrors and not all(map(is_remote, (data.source, *data.mirrors))):
        raise InputError("data.mirrors takes URLs, and applies only where data.source is one.")
    if data.eval_source:
        _check_eval_source(settings)
    settings = adapters.locate(settings.spec.preparation.locate(settings, workspace, folders), workspace, folders)
    settings = locate_mix(settings, workspace, folders)
    paths = {"source": data.source, "eval_source": data.eval_source, "class_map": data.class_map}
    return settings.replace(
        data={key: settle_path(f"data.{key}", path, workspace, folders) for key, path in paths.items()}
    )
