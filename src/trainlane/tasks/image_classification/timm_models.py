"""timm as a `Library`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import timm
from safetensors.torch import save_model
from torch import nn

from trainlane.data.text.model_folder import read_config
from trainlane.errors import InputError
from trainlane.settings import unsupported
from trainlane.settings.load import suggest
from trainlane.tasks.image_classification import CONFIG, models
from trainlane.tasks.image_classification.pretraining import Pretraining, of_timm
from trainlane.tasks.image_classification.transforms import Preprocessing

# They would outrank, or contradict, what an export says of its input and its classes.
_OUTDATED = ("test_input_size", "test_crop_pct", "pool_size", "label_offset", "label_names", "label_descriptions")


def hub_name(architecture: str) -> str:
    """Where timm's default weights for an architecture are."""
    if not timm.is_model(architecture):
        unsupported.refuse(architecture)
        raise InputError(f"timm has no model '{architecture}'.{suggest(architecture, timm.list_models())}")
    default = timm.get_pretrained_cfg(architecture)
    if not (default and default.hf_hub_id):
        raise InputError(f"timm has no weights for {architecture} on the hub. Choose another, or name a folder.")
    return str(default.hf_hub_id)


def pretraining(folder: Path) -> Pretraining:
    return of_timm(read_config(folder), f"as their {CONFIG} says")


def _arguments(config: dict[str, Any], size: tuple[int, int]) -> dict[str, Any]:
    steps = config.get("pretrained_cfg", config)
    is_resized = steps.get("fixed_input_size") and tuple(steps["input_size"][-2:]) != size
    return {"img_size": size[0]} if is_resized else {}


def create(
    folder: Path, classes: Sequence[str], size: tuple[int, int], *, with_weights: bool
) -> tuple[nn.Module, list[str]]:
    arguments = _arguments(read_config(folder), size)
    model: Any = timm.create_model(f"local-dir:{folder}", with_weights, num_classes=len(classes), **arguments)
    named = model.pretrained_cfg.get("classifier") or models.last_layer(model)
    return model, [named] if isinstance(named, str) else list(named)


def save(model: nn.Module, base: Path, classes: Sequence[str], steps: Preprocessing, folder: Path) -> None:
    config = read_config(base)
    theirs = config.get("pretrained_cfg", config)
    side, shorter = max(steps.size), steps.resize_shorter or max(steps.size)
    ours = {
        "input_size": [steps.channels, *steps.size],
        "interpolation": steps.interpolation,
        "crop_mode": "center" if steps.resize_shorter else "squash",
        # timm rounds the quotient down, which a rounding error must not take below a whole number.
        "crop_pct": side / shorter if int(side / (side / shorter)) == shorter else side / (shorter + 0.01),
        "mean": steps.mean,
        "std": steps.std,
        "num_classes": len(classes),
    }
    written = {
        "architecture": config["architecture"],
        "num_classes": len(classes),
        "label_names": list(classes),
        "model_args": (config.get("model_args") or {}) | _arguments(config, steps.size),
        "pretrained_cfg": {key: value for key, value in theirs.items() if key not in _OUTDATED} | ours,
    }
    (folder / CONFIG).write_text(json.dumps(written, indent=2) + "\n")
    save_model(model, str(folder / "model.safetensors"))


def load(folder: Path) -> nn.Module:
    model: nn.Module = timm.create_model(f"local-dir:{folder}", pretrained=True)
    return model
