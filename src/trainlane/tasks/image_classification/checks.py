"""What planning asks about a model, so that no node starts with one that cannot work."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import nn

from trainlane.errors import InputError
from trainlane.tasks.image_classification import BUILT_IN_MODELS, freezing, libraries, models, pretraining
from trainlane.tasks.norms import batch_norms


def _trains_batch_norm(model: nn.Module, freeze: bool | Sequence[str], head: Sequence[str]) -> bool:
    return bool(set(batch_norms(model)).difference(freezing.freeze(model, freeze, head)))


def check(name: str, weights: str, side: int | None, freeze: bool | Sequence[str] = False) -> bool:
    """Refuse an unknown model, and a file of weights that do not fit it. Gives whether it trains BatchNorm."""
    smallest = models.smallest_input(name)
    known = pretraining.find(name, Path(weights)) if weights else None
    side = max(side or (known.size[0] if known else 224), smallest)
    with torch.device("cpu" if name.startswith(("regnet", "maxvit")) else "meta"):  # these compute as they are built
        model = models.create(name, 3, 2, (side, side), pretrained=bool(weights))
    if weights:  # the shapes of a built-in model depend on the data, which has not been read yet
        models.fitting_tensors(model, Path(weights), by_shape=name not in BUILT_IN_MODELS)
    return _trains_batch_norm(model, freeze, [models.last_layer(model)])


def without_weights(folder: Path, classes: int, size: tuple[int, int]) -> tuple[nn.Module, list[str]]:
    """A timm or transformers model on the meta device, and its head."""
    library, names = libraries.of(folder), list(map(str, range(classes)))
    try:
        with torch.device("meta"):
            return library.create(folder, names, size, with_weights=False)
    except RuntimeError:  # some compute as they are built
        model, head = library.create(folder, names, size, with_weights=False)
        return model.to("meta"), head


def _fault_at(folder: Path, size: tuple[int, int]) -> str:
    try:
        without_weights(folder, 2, size)[0].eval()(torch.empty(1, 3, *size, device="meta"))
    except Exception as error:
        return f"{error!s:.200}"
    return ""


def check_library(path: str, side: int | None, freeze: bool | Sequence[str]) -> bool:
    """As `check`, from the configuration of a timm or transformers model."""
    with libraries.loading(folder := Path(path)):
        own = libraries.of(folder).pretraining(folder).size
        model, head = without_weights(folder, 2, own)
    # A model that cannot run without weights fails at its own size too.
    if side and (side, side) != own and (fault := _fault_at(folder, (side, side))) and not _fault_at(folder, own):
        raise InputError(f"The model cannot take data.image_size={side} ({fault}). Remove it: its own is {own[0]}.")
    return _trains_batch_norm(model, freeze, head)
