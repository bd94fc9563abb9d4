"""Weights that take no memory until they are read, so that a model can be placed or merged one tensor at a time."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

_READER = "_deferred_reader"


def defer(parameter: nn.Parameter, like: Tensor, reader: Callable[[], Tensor]) -> nn.Parameter:
    """Give it the shape and type of `like`, in one element. That is NaN, so a use before reading cannot go unnoticed.
    On the meta device it would take peft's adapters there too."""
    parameter.data = torch.full((), torch.nan, dtype=like.dtype).expand(like.shape)
    setattr(parameter, _READER, reader)
    return parameter


def take_reader(parameter: nn.Parameter) -> Callable[[], Tensor]:
    """What gives its values, whether deferred or not. The caller is to assign them, or to defer them again."""
    values = parameter.data
    reader: Callable[[], Tensor] = vars(parameter).pop(_READER, lambda: values)
    return reader
