"""transformers as a `Library`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from torch import nn
from transformers import AutoConfig, AutoImageProcessor, AutoModelForImageClassification

from trainlane.data.text.model_folder import PROCESSOR_FILES, read_config
from trainlane.errors import InputError
from trainlane.settings import unsupported
from trainlane.tasks.image_classification import models
from trainlane.tasks.image_classification.pretraining import Pretraining
from trainlane.tasks.image_classification.transforms import Preprocessing

_LOCAL: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
_FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}
_MOST_NEW = 0.05  # of the weights beside the last layer, such as a pooler that only the classifier has
_RAMP = (1024, 2048)

transformers.logging.disable_progress_bar()


def _config(folder: Path) -> Any:
    stored = read_config(folder)
    kind = stored["model_type"]
    config = AutoConfig.from_pretrained(folder, **_LOCAL) if kind in transformers.CONFIG_MAPPING else None
    if type(config) not in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        if type(config) in transformers.MODEL_FOR_OBJECT_DETECTION_MAPPING:
            unsupported.refuse(f"{kind}, for object detection")
        if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            unsupported.refuse(f"{kind}, for image-text-to-text")
        is_language = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        raise InputError(
            f"transformers {transformers.__version__} has no image classifier of the type '{kind}'. "
            + ("For a language model, set task=causal-lm." if is_language else "Check model.name.")
        )
    return config


def pretraining(folder: Path) -> Pretraining:
    """Measured on the processor itself, as its classes give the same keys different meanings."""
    config = _config(folder)
    if not any((folder / name).exists() for name in PROCESSOR_FILES):
        raise InputError(f"{folder} has no {PROCESSOR_FILES[0]}. Save the model's image processor into that folder.")
    processor = AutoImageProcessor.from_pretrained(folder, **_LOCAL)

    def processed(pixels: Any) -> Any:
        image = Image.fromarray(np.broadcast_to(pixels, (*_RAMP, 3)).round().astype(np.uint8))
        return processor(image, return_tensors="pt")["pixel_values"][0].double().numpy()

    black, white = processed(np.zeros(3)), processed(np.full(3, 255))
    if black.ndim != 3 or len(black) != 3 or black.shape[1] != black.shape[2]:
        raise InputError(f"The model in {folder} does not take square colour images. Choose another model.name.")
    if (white == black).any():
        raise InputError(f"The image processor in {folder} pads images, which we cannot. Choose another model.name.")
    side, std = black.shape[1], 1 / (white - black)[:, 0, 0]
    down, across = np.indices(_RAMP) / np.array(_RAMP)[:, None, None]
    # Each ramp also rises a little along its other side, so that rounding to whole levels averages out.
    ramps = np.dstack([240 * down + 15 * across, 240 * across + 15 * down, 0 * down])
    red, green, blue = (processed(ramps) - black) / (white - black) * 255 / 240
    if blue.max() > 0.01:
        raise InputError(f"The model in {folder} takes its colours in another order than RGB. Use timm's version.")
    # The part of each ramp that is left is the share of that side which the model sees.
    tall, wide = (np.polyfit(np.arange(side), ramp, 1)[0] * side for ramp in (red.mean(1), green.mean(0)))
    is_named = any("Classification" in name for name in config.architectures or ())
    return Pretraining(
        origin="as their image processor has it",
        size=(side, side),
        crop_share=side / max(round(side / tall), side) if wide < 0.75 * tall else None,
        crop_rounding="down",
        interpolation="bilinear" if processor.resample == Image.Resampling.BILINEAR else "bicubic",
        mean=(-black[:, 0, 0] * std).round(5).tolist(),
        std=std.round(5).tolist(),
        classes=[config.id2label[number] for number in sorted(config.id2label)] if is_named else [],
    )


def create(
    folder: Path, classes: Sequence[str], size: tuple[int, int], *, with_weights: bool
) -> tuple[nn.Module, list[str]]:
    config = _config(folder)
    config.id2label, config.problem_type = dict(enumerate(classes)), "single_label_classification"
    config.label2id = {name: number for number, name in enumerate(classes)}
    if not with_weights:
        model = AutoModelForImageClassification.from_config(config, dtype=torch.float32)
        return model, [models.last_layer(model)]
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # it would print a table about the new head
    try:
        model, report = AutoModelForImageClassification.from_pretrained(
            folder, config=config, dtype=torch.float32, ignore_mismatched_sizes=True, output_loading_info=True, **_LOCAL
        )
    finally:
        transformers.logging.set_verbosity(verbosity)
    weights, last = dict(model.named_parameters()), models.last_layer(model)
    new = sorted({*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])} & weights.keys())
    others = [name for name in new if weights[name].shape[0] != len(classes)]
    if sum(weights[name].numel() for name in others) > _MOST_NEW * model.num_parameters():
        raise InputError(
            f"The model in {folder} lacks {len(others)} of its weights, such as {others[0]}, which would start out "
            "random. Check that it was saved whole."
        )
    return model, sorted({last, *(name.rpartition(".")[0] or name for name in new)})


def save(model: Any, base: Path, classes: Sequence[str], steps: Preprocessing, folder: Path) -> None:
    """The processor is always BiT's, which can say exactly what we do."""
    model.save_pretrained(folder)
    square = dict(zip(("height", "width"), steps.size, strict=True))
    processor = {
        "image_processor_type": "BitImageProcessor",
        "size": {"shortest_edge": steps.resize_shorter} if steps.resize_shorter else square,
        "resample": int(_FILTERS[steps.interpolation]),
        "do_center_crop": bool(steps.resize_shorter),
        "crop_size": square,
        "image_mean": steps.mean,
        "image_std": steps.std,
    }
    (folder / PROCESSOR_FILES[0]).write_text(json.dumps(processor, indent=2) + "\n")


def load(folder: Path) -> nn.Module:
    model: nn.Module = AutoModelForImageClassification.from_pretrained(folder, dtype=torch.float32, **_LOCAL)
    return model
