"""An image model's part in an estimate, as far as it needs no torch."""

from collections.abc import Sequence
from pathlib import Path

from trainlane.data.sources import hub
from trainlane.errors import InputError
from trainlane.settings import Settings
from trainlane.tasks import model_names
from trainlane.tasks.image_classification import BUILT_IN_MODELS, CONFIG, library_files, preparation
from trainlane.workspace import Workspace

_LARGEST_ON_A_GPU = 6 << 30  # twice the weights of torchvision's largest
_BUILT_IN_BYTES_A_PIXEL = 8000  # the activations of the deepest


def configuration(settings: Settings, workspace: Workspace, folders: Sequence[Path], *, may_fetch: bool) -> Path | None:
    if not settings.has_library_model:
        return workspace.root  # the name says all. Local weights, which may name their images' size, are found there
    try:
        settings = preparation.locate(settings, workspace, folders)
    except InputError:
        if may_fetch:
            raise
        return None  # it may lie only on the cluster
    if may_fetch or settings.model.name.startswith((".", "/")):
        return library_files.configuration(settings, workspace).path
    is_on_hub = hub.NAME.fullmatch(settings.model.name)
    return model_names.at_hand(settings.model.name, settings.model.revision, workspace, CONFIG) if is_on_hub else None


def host_bytes_at_most(settings: Settings, folder: Path | None) -> int | None:
    is_built_in = settings.model.name in BUILT_IN_MODELS
    if settings.cluster.has_gpus and not settings.has_library_model:
        return 0 if is_built_in else _LARGEST_ON_A_GPU
    pixels = settings.train.batch_size * (settings.data.image_size or 32) ** 2
    return _BUILT_IN_BYTES_A_PIXEL * pixels if is_built_in else None


def shard_bytes(source_bytes: int) -> int:
    """Images are stored as they are."""
    return source_bytes
