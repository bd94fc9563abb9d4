"""Merges saved adapters into their base model, one weight at a time."""

import functools
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from peft.tuners.lora import ParamWrapper
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from trainlane.tasks import deferred
from trainlane.tasks.causal_lm import models
from trainlane.tasks.causal_lm.models import Model


def _widened(read: Callable[[], Tensor]) -> Tensor:
    return read().to(torch.float32, copy=True)  # a mapped page that is written to stays in memory


def widen(model: Model) -> None:
    """Make it fp32, without reading it. Much of what adapters learn is less than a step of bf16, and rounding would
    undo it."""
    for weight in model.parameters():
        if weight.is_floating_point():
            like = torch.empty(weight.shape, dtype=torch.float32, device="meta")
            deferred.defer(weight, like, functools.partial(_widened, deferred.take_reader(weight)))
    model.float()


def reader(model: Model, folder: Path, report_progress: Callable[[], None]) -> Callable[[str], Tensor]:
    """Gives each of a widened model's weights once, by the name that it has without the adapters in `folder`."""
    state = model.state_dict(keep_vars=True)
    adapters: dict[Tensor, list[Any]] = defaultdict(list)
    for layer in models.with_saved_adapters(model, folder).modules():
        if isinstance(layer, BaseTunerLayer):
            adapted: Any = layer.get_param() if isinstance(layer, ParamWrapper) else layer.get_base_layer().weight
            adapters[adapted].append(layer)

    @torch.no_grad()
    def read(name: str) -> Tensor:
        report_progress()
        weight: Tensor = state[name]
        if not isinstance(weight, nn.Parameter):
            return weight
        empty, weight.data = weight.data, deferred.take_reader(weight)()
        for layer in adapters[weight]:
            layer.merge()
        merged, weight.data = weight.data, empty
        return merged

    return read
