"""What starting weights were trained with: the input that they expect, and their classes."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt

from trainlane.errors import InputError
from trainlane.tasks.image_classification import BUILT_IN_MODELS, CONFIG, WEIGHT_FILES

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]  # ImageNet's

Interpolation = Literal["bilinear", "bicubic"]
Rounding = Literal["nearest", "down"]  # of a central crop's offset: torchvision's way, or transformers'

_MAX_BYTES = 64 << 20


class Pretraining(BaseModel):
    origin: str  # in words
    size: tuple[PositiveInt, PositiveInt]
    crop_share: Annotated[float, Field(gt=0, le=1)] | None  # of the shorter side. None where the whole image was scaled
    crop_rounding: Rounding = "nearest"
    interpolation: Interpolation = "bilinear"
    mean: list[float] = Field(MEAN, min_length=1)
    std: list[PositiveFloat] = Field(STD, min_length=1)
    classes: list[str] = Field(default_factory=list)


def _interpolation(name: object) -> Interpolation:
    return "bicubic" if name in ("bicubic", "lanczos") else "bilinear"


def _of_ours(config: dict[str, Any], origin: str) -> Pretraining:
    steps = config["preprocessing"]
    share = min(steps["size"]) / steps["resize_shorter"] if steps["resize_shorter"] else None
    return Pretraining(origin=origin, crop_share=share, classes=config["classes"], **steps)


def of_timm(config: dict[str, Any], origin: str) -> Pretraining:
    steps = config.get("pretrained_cfg", config)  # older files have them at the top
    names = config.get("label_names") or config.get("labels") or steps.get("label_names") or []
    return Pretraining(
        origin=origin,
        size=steps["input_size"][-2:],
        crop_share=None if steps.get("crop_mode") == "squash" else min(steps.get("crop_pct") or 0.875, 1),
        interpolation=_interpolation(steps.get("interpolation")),
        mean=steps.get("mean", MEAN),
        std=steps.get("std", STD),
        classes=[str(names[key]) for key in sorted(names, key=int)] if isinstance(names, dict) else map(str, names),
    )


def _beside(name: str, weights: Path) -> Pretraining | None:
    file = weights.with_name(CONFIG)
    if not file.is_file() or file.stat().st_size > _MAX_BYTES:
        return None
    is_theirs = weights.name in WEIGHT_FILES  # any other file may merely share a folder with it
    try:
        config = json.loads(file.read_bytes())
        is_theirs = is_theirs or name in (config.get("architecture"), config.get("model"))
        if is_theirs and "resize_shorter" in config.get("preprocessing", {}):
            return _of_ours(config, f"as their {CONFIG} says")
        if is_theirs and "input_size" in config.get("pretrained_cfg", config):
            return of_timm(config, f"as their {CONFIG} says")
    except (ValueError, LookupError, TypeError, AttributeError, ZeroDivisionError, RecursionError):
        if is_theirs:
            raise InputError(
                f"{file} should say how the weights' images were prepared, with a valid size, mean and std, "
                "and cannot be read. Fix it, or move it away."
            ) from None
    return None


def _of_torchvision(name: str, weights: Path) -> Pretraining:
    import torchvision

    published = list(torchvision.models.get_model_weights(name))
    named = next((one for one in published if one.url.endswith(f"/{weights.name}")), None)
    usual = next((one for one in published if one.name == "IMAGENET1K_V1"), published[-1])
    steps = (named or usual).transforms()
    return Pretraining(
        origin=f"as for torchvision's {named}" if named else f"assumed from torchvision's {usual}",
        size=(steps.crop_size[0], steps.crop_size[0]),
        crop_share=min(steps.crop_size[0] / steps.resize_size[0], 1),
        interpolation=_interpolation(steps.interpolation.value),
        mean=steps.mean,
        std=steps.std,
    )


def find(name: str, weights: Path) -> Pretraining | None:
    """From the configuration beside the weights, or else from torchvision's weights for the architecture."""
    return _beside(name, weights) or (None if name in BUILT_IN_MODELS else _of_torchvision(name, weights))
