"""The memory that an image classifier takes."""

import functools
from pathlib import Path

import torch
from torch import nn

from trainlane.settings import Settings
from trainlane.tasks.footprint import Footprint, Saved, saved_for_backward
from trainlane.tasks.image_classification import BUILT_IN_MODELS, checks, freezing, libraries, models, pretraining

_LIBRARIES = 800 << 20
_CLASSES = 1000
_BACKWARD_SHARE = 0.1  # of the activations: the gradients of the widest layers, and their kernels' workspace
_EVALUATION_SHARE = 0.2


@functools.cache
def _traced(
    name: str | Path, classes: int, side: int, freeze: bool | tuple[str, ...], dtype: torch.dtype, on_gpu: bool
) -> tuple[nn.Module, Saved, Saved]:
    """A path is a timm or transformers model's folder. Gives what a pass keeps, and would with nothing frozen."""
    if isinstance(name, Path):
        model, head = checks.without_weights(name, classes, (side, side))
    else:
        with torch.device("cpu" if name.startswith(("regnet", "maxvit")) else "meta"):  # these compute as they're built
            model = models.create(name, 3, classes, (side, side), pretrained=False).to("meta")
        head = [models.last_layer(model)]

    def saved() -> Saved:
        return saved_for_backward(model, lambda samples: torch.empty(samples, 3, side, side), dtype, on_gpu=on_gpu)[0]

    whole = saved()
    return model, saved() if freezing.freeze(model, freeze, head) else whole, whole


def footprint(settings: Settings, folder: Path, samples: int, dtype: torch.dtype) -> Footprint:
    name, data, freeze = settings.model.name, settings.data, settings.model.freeze
    is_built_in, smallest = name in BUILT_IN_MODELS, models.smallest_input(name)
    known = pretraining.find(name, folder / settings.model.weights) if settings.model.weights else None
    if settings.has_library_model:
        known = libraries.of(folder).pretraining(folder)
    side = max(data.image_size or (known.size[0] if known else 32 if is_built_in else 224), smallest)
    classes = len(data.classes) or (10 if is_built_in else _CLASSES)
    parts, which = freeze if isinstance(freeze, bool) else tuple(freeze), folder if settings.has_library_model else name
    model, saved, whole = _traced(which, classes, side, parts, dtype, settings.cluster.has_gpus)
    weights = 4 * sum(weight.numel() for weight in model.parameters())
    return Footprint(
        model,
        activations=saved.at(samples),
        temporary=int(_BACKWARD_SHARE * whole.at(samples)),
        evaluation=int(_EVALUATION_SHARE * whole.at(settings.train.batch_size)),
        batch=samples * 3 * side * side,
        libraries=_LIBRARIES,
        base_files=weights if known or settings.model.weights else 0,
        loading=2 * weights,
        export_files=weights,
        notes=[] if data.image_size else [f"images are taken to be {side}x{side} px; data.image_size says otherwise"],
    )
