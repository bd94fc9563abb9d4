"""Model FLOPs: those of the matrix products, convolutions and attention in a forward and a backward pass.

A task may give a formula. Otherwise the warm-up pass is watched, and a batch counts in proportion to that one.
torch's FlopCounterMode would count recomputation too, and overcounts the backward pass of grouped convolutions.
"""

import contextlib
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from trainlane.tasks.base import Batch, SupportsFlops, Trainer
from trainlane.training.loader import BatchLoader

_LEFT_OPERAND = {"mm": 0, "bmm": 0, "addmm": 1, "addmm_": 1, "baddbmm": 1, "_addmm_activation": 1}
_UNCOUNTED = re.compile(
    r"rnn|attention|varlen|_grouped_mm|_scaled_mm|gem[mv]|_trilinear"
)  # fused, with products inside


def _convolution(inputs: Tensor, outputs: Tensor, weight: Tensor, is_transposed: bool) -> int:
    return 2 * (inputs if is_transposed else outputs).numel() * math.prod(weight.shape[1:])


def _attention(query: Tensor, key: Tensor, value: Tensor, is_causal: bool) -> int:
    keys = key.shape[-2]
    pairs = math.prod(query.shape[:-1]) * (keys + 1 if is_causal else 2 * keys) // 2
    return 2 * pairs * (query.shape[-1] + value.shape[-1])


def _of_operator(operator: Any, arguments: Sequence[Any], options: dict[str, Any], result: Any) -> int:
    name = operator._schema.name.removeprefix("aten::")
    if name in _LEFT_OPERAND:
        return int(2 * result.numel() * arguments[_LEFT_OPERAND[name]].shape[-1])
    if name == "convolution":
        return _convolution(arguments[0], result, arguments[1], arguments[6])
    if name == "convolution_backward":
        return _convolution(arguments[1], arguments[0], arguments[2], arguments[7]) * int(sum(arguments[10][:2]))
    if name.startswith("_scaled_dot_product"):
        given = dict(zip((argument.name for argument in operator._schema.arguments), arguments, strict=False)) | options
        forwards = _attention(given["query"], given["key"], given["value"], given.get("is_causal", False))
        return 2 * forwards if "backward" in name else forwards
    if _UNCOUNTED.search(name):
        raise NotImplementedError(name)
    return 0


class Watcher(TorchDispatchMode):
    """Changes nothing that it sees. `total` is NaN once it has seen work that it cannot count."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.total = 0.0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or code that a user's task compiles would stay uncompiled."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        # Within a backward pass, gradients are enabled only while activations are recomputed.
        if not (torch.is_grad_enabled() and torch._C._current_graph_task_id() >= 0):
            try:
                self.total += _of_operator(func, args, kwargs or {}, result)
            except Exception:
                self.total = math.nan
        return result


def _size(batch: Batch, samples: int) -> int:
    """A user's task on text gets padded rows. There the tokens count, less each document's first."""
    return int(batch["position_ids"].count_nonzero()) if "position_ids" in batch else samples


@contextlib.contextmanager
def counting(task: Trainer, model: nn.Module, loader: BatchLoader) -> Iterator[None]:
    """Around one pass of the padding batch. The loader counts FLOPs from then on, if they can be known."""
    if isinstance(task, SupportsFlops):
        with contextlib.suppress(Exception):  # no measurement is worth a failed job
            formula: Callable[[Batch], float] = task.flops(model)
            formula(loader.padding_batch().batch)
            loader.count_flops = lambda batch, _: formula(batch)
        yield
        return
    size = _size(loader.padding_batch().batch, 1)
    with Watcher() as watcher:
        yield
    if size and (each := watcher.total / size) > 0:
        loader.count_flops = lambda batch, samples: each * _size(batch, samples)
