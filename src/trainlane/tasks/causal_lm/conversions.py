"""Hooks into transformers' loading. It maps most weights from their files, but copies those that it converts, such as
the experts that it stacks. Each rank would then hold nearly all of a mixture of experts."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from transformers.core_model_loading import WeightConverter, WeightRenaming

from trainlane.tasks import deferred

_BLOCK = re.compile(r".*?\.\d+\.")
_CONVERT: Any = WeightConverter.convert


def block_of(name: str) -> str:
    """How the names in this weight's layer begin, or nothing outside the layers. No conversion spans two."""
    return found[0] if (found := _BLOCK.match(name)) else ""


def _convert_later(converter: Any, name: str, **options: Any) -> Any:
    # Embeddings are read before the model is placed, and a quantiser reads what it is given.
    if not block_of(name) or options.get("hf_quantizer"):
        return _CONVERT(converter, name, **options)
    sources, model = converter.materialize_tensors(), options["model"]

    def convert(device: str, **others: Any) -> dict[str, Tensor]:
        converter.collected_tensors = {key: [part.to(device) for part in parts] for key, parts in sources.items()}
        made = _CONVERT(converter, name, **options | others)
        return {target: value[0] if isinstance(value, list) else value for target, value in made.items()}

    def read(target: str) -> Tensor:
        return convert("cpu", loading_info=None)[target]

    try:
        shapes = convert("meta", loading_info=None)
        can_wait = all(model.get_parameter(target).is_floating_point() for target in shapes)
    except Exception:  # it needs values, makes a buffer, or has a fault that transformers is to report
        can_wait = False
    if not can_wait:
        return convert("cpu")
    return {
        target: deferred.defer(nn.Parameter(torch.empty(0)), like, functools.partial(read, target))
        for target, like in shapes.items()
    }


@contextlib.contextmanager
def hooked(report_progress: Callable[[], None], *, defer: bool) -> Iterator[None]:
    """Report each weight that is loaded. With `defer`, those that need converting are left as `deferred` ones."""

    def reporting(convert: Callable[..., Any]) -> Callable[..., Any]:
        def reported(*arguments: Any, **options: Any) -> Any:
            report_progress()
            return convert(*arguments, **options)

        return reported

    with (
        mock.patch.object(WeightRenaming, "convert", reporting(WeightRenaming.convert)),
        mock.patch.object(WeightConverter, "convert", reporting(_convert_later if defer else _CONVERT)),
    ):
        yield
