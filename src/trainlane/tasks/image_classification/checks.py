"""What planning asks about a model, so that no node starts with one that cannot work."""

from pathlib import Path

import torch

from trainlane.tasks.image_classification import BUILT_IN_MODELS, models, pretraining
from trainlane.tasks.norms import batch_norms


def check(name: str, weights: str, side: int | None) -> bool:
    """Refuse an unknown model, and a file of weights that do not fit it. Gives whether it has BatchNorm."""
    smallest = models.smallest_input(name)
    known = pretraining.find(name, Path(weights)) if weights else None
    side = max(side or (known.size[0] if known else 224), smallest)
    with torch.device("cpu" if name.startswith(("regnet", "maxvit")) else "meta"):  # these compute as they are built
        model = models.create(name, 3, 2, (side, side), pretrained=bool(weights))
    if weights:  # the shapes of a built-in model depend on the data, which has not been read yet
        models.fitting_tensors(model, Path(weights), by_shape=name not in BUILT_IN_MODELS)
    return bool(batch_norms(model))
