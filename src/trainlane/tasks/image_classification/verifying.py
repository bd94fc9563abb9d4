"""Holds a server's answers to an image model's, and looks for the cause of a difference."""

import contextlib
import copy
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from trainlane.errors import TrainlaneError
from trainlane.evaluation.endpoints import OpenInference, Verification
from trainlane.tasks.image_classification import exported
from trainlane.tasks.image_classification.batches import evaluation_images
from trainlane.tasks.image_classification.libraries import logits
from trainlane.tasks.image_classification.pretraining import MEAN, STD
from trainlane.tasks.image_classification.serving import INPUT
from trainlane.tasks.image_classification.transforms import Preprocessing

_SAMPLES = 16
_FOR_CAUSES = 4  # of them, as each possible cause costs a pass
_SAME = 1e-3
_ROUNDING = 3  # times what bf16 does to this model here


def _scores(model: nn.Module, images: Tensor) -> Tensor:
    return logits(model(images)).double()


def _distance(served: Tensor, ours: Tensor) -> float:
    """Relative to ours. A server may give probabilities, and adding a constant to logits changes nothing."""
    if served.shape != ours.shape or not served.isfinite().all():
        return torch.inf
    if served.min() >= 0 and ((served.sum(1) - 1).abs() < 0.01).all():
        served, ours = (chances.clamp(min=1e-6).log() for chances in (served, ours.softmax(1)))
    served, ours = (scores - scores.mean(1, keepdim=True) for scores in (served, ours))
    return float((served - ours).norm() / ours.norm().clamp(min=1e-12))


def _mistakes(steps: Preprocessing) -> dict[str, Callable[[Tensor], Tensor]]:
    """What servers are known to do to a tensor that is already prepared."""

    def column(values: list[float]) -> Tensor:
        return torch.tensor(values[: steps.channels])[:, None, None]

    mean, std = column(steps.mean), column(steps.std)
    return {
        "swaps the colour channels, as between RGB and BGR": lambda x: x.flip(1),
        "normalises them a second time": lambda x: (x - mean) / std,
        "divides them by 255": lambda x: x / 255,
        "divides them by 255, and normalises them a second time": lambda x: (x / 255 - mean) / std,
        "gives the model values from 0 to 1, without the mean and the deviation": lambda x: x * std + mean,
        "gives the model values from 0 to 255": lambda x: (x * std + mean) * 255,
        "normalises them with a mean and a deviation of 0.5": lambda x: (x * std + mean - 0.5) / 0.5,
        "normalises them with ImageNet's mean and deviation": lambda x: (x * std + mean - column(MEAN)) / column(STD),
        "swaps their height and width": lambda x: x.transpose(2, 3).reshape(x.shape),
        "reads them as channels-last": lambda x: x.reshape(len(x), *steps.size, -1).permute(0, 3, 1, 2),
    }


def _of_others(others: dict[str, str], images: Tensor, served: Tensor) -> dict[str, float]:
    distances = {}
    for name, folder in others.items():
        with contextlib.suppress(TrainlaneError, OSError, RuntimeError):  # it may be damaged, or take another size
            distances[name] = _distance(served, _scores(exported.read(Path(folder))[1], images))
    return distances


@torch.no_grad()
def verify(folder: str, dataset: str, others: dict[str, str], url: str, name: str, usual_name: str) -> Verification:
    """`others` are models that the server may have in this one's place, by name."""
    server = OpenInference(url, name, usual_name, INPUT)
    config, model = exported.read(Path(folder))
    images = evaluation_images(Path(dataset), config.preprocessing, _SAMPLES)
    if not server.takes(shape := (1, *images.shape[1:])):
        message = f"The served model takes images of the shape {server.shape}, and this one {list(shape)}."
        return Verification(False, "preprocessing", f"{message} It has another size, or is another model.", 0, 0)

    def ask(batch: Tensor) -> Tensor:
        return torch.from_numpy(np.stack([server.infer(image) for image in batch.numpy()]))

    served, ours = ask(images), _scores(model, images)
    if served.shape != ours.shape:
        message = f"The server has another model: it gives {served.shape[1]} numbers for {ours.shape[1]} classes."
        return Verification(False, "model", message, len(images), 0)
    right, distance = int((served.argmax(1) == ours.argmax(1)).sum()), _distance(served, ours)
    figures = f"It gives the model's class for {right} of {len(images)} evaluated images"
    size = f"under {_SAME:.1%}" if distance <= _SAME else f"{distance:.1%}" if distance < 1 else "over 100%"
    figures += f", and its logits differ by {size}."
    counts = len(images), right / len(images)
    if distance <= _SAME:
        return Verification(True, "same", f"The server answers as the model does. {figures}", *counts)

    rounding = max(_ROUNDING * _distance(_scores(copy.deepcopy(model).bfloat16(), images.bfloat16()), ours), _SAME)
    few = images[:_FOR_CAUSES]
    nearest = min(rounding, _distance(served[: len(few)], ours[: len(few)]) / 2)
    versions = _of_others(others, few, served[: len(few)])
    if versions and min(versions.values()) <= nearest:
        return Verification(
            False, "model", f"The server has {min(versions, key=versions.__getitem__)}. {figures}", *counts
        )
    for what, change in _mistakes(config.preprocessing).items():
        if _distance(served[: len(few)], _scores(model, change(few))) <= nearest:
            message = f"The server has these weights, but prepares images otherwise: it {what}."
            return Verification(False, "preprocessing", f"{message} {figures}", *counts)
    if distance <= rounding:
        message = "The server answers as the model does, but for rounding such as that of 16 bits."
        return Verification(True, "rounding", f"{message} {figures}", *counts)
    blank = torch.zeros_like(images[:1])  # no cropping, scaling or mixing of channels changes it
    if _distance(ask(blank), _scores(model, blank)) <= min(rounding, distance / 10):
        message = "The server has these weights, as a blank image shows, but it crops, resizes, flips or scales images."
        return Verification(False, "preprocessing", f"{message} {figures}", *counts)
    message = (
        "The server has another model, or a quantised one: no usual change of the preprocessing gives its answers."
    )
    return Verification(False, "model", f"{message} {figures}", *counts)
