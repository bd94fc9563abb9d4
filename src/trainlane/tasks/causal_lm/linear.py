"""A linear layer and its LoRA adapter as one operation.

peft passes over a layer's input and output several times, to cast, scale and add. Here the adapter's
product is accumulated into the layer's own, forwards and backwards, and only the input is kept between them.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn import functional

_FEW_ROWS = 16  # as in generation, where preparing a kernel for each shape would cost more than it gains


@functools.cache
def _has_wide_kernels() -> bool:
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _suits_wide_kernels(rows: Tensor, dtype: torch.dtype) -> bool:
    return rows.is_cpu and dtype == torch.float32 and len(rows) > _FEW_ROWS and _has_wide_kernels()


def product(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`rows @ weight.T + bias`. In fp32 torch would call MKL, which uses only half of AMD's vector width."""
    if _suits_wide_kernels(rows, rows.dtype):
        output: Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
        return output
    return functional.linear(rows, weight, bias)


def arithmetic_type(weight: Tensor) -> torch.dtype:
    device = weight.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype


class _Linear(torch.autograd.Function):
    """`dropped` is the adapter's input where dropout makes it differ from the layer's."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        dropped: Tensor | None,
        down: Tensor | None,
        up: Tensor | None,
        scale: float,
    ) -> Tensor:
        dtype = arithmetic_type(weight)
        rows, weight = rows.to(dtype), weight.to(dtype)
        output = product(rows, weight, None if bias is None else bias.to(dtype))
        adapter: tuple[Tensor, ...] = ()
        if down is not None and up is not None:
            seen, down, up = rows if dropped is None else dropped.to(dtype), down.to(dtype), up.to(dtype)
            narrow = seen @ down.T
            output.addmm_(narrow, up.T, alpha=scale)
            adapter = seen, down, up, narrow
        ctx.scale = scale
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight, *adapter)
        return output

    @staticmethod
    def backward(ctx: Any, error: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, *adapter = ctx.saved_tensors
        needed = ctx.needs_input_grad
        to_rows = product(error, weight.T) if needed[0] else None
        to_weight = product(error.T, rows.T) if needed[1] else None
        to_bias = error.sum(0) if needed[2] else None
        to_dropped = to_down = to_up = None
        if adapter:
            seen, down, up, narrow = adapter
            # A CPU is several times faster where the wide operand is read along its rows.
            to_narrow = (error @ up.T.contiguous().T).mul_(ctx.scale)
            to_down, to_up = to_narrow.T @ seen, (narrow.T @ error).mul_(ctx.scale).T
            if needed[3]:
                to_dropped = to_narrow @ down
            elif to_rows is not None:
                to_rows.addmm_(to_narrow, down)
        return to_rows, to_weight, to_bias, to_dropped, to_down, to_up, None


def _plain(layer: nn.Linear, hidden: Tensor) -> Tensor:
    rows = hidden.reshape(-1, layer.in_features)
    if not _suits_wide_kernels(rows, arithmetic_type(layer.weight)):
        return functional.linear(hidden, layer.weight, layer.bias)
    output: Tensor = _Linear.apply(rows, layer.weight, layer.bias, None, None, None, 0.0)
    return output.view(*hidden.shape[:-1], layer.out_features)


def _adapted(layer: Any, hidden: Tensor) -> Tensor:
    (name,), base, rows = layer.active_adapters, layer.base_layer, hidden.reshape(-1, layer.in_features)
    dropped = layer.lora_dropout[name](rows)
    down, up = layer.lora_A[name].weight, layer.lora_B[name].weight
    output: Tensor = _Linear.apply(
        rows, base.weight, base.bias, None if dropped is rows else dropped, down, up, layer.scaling[name]
    )
    return output.view(*hidden.shape[:-1], layer.out_features)


def forward_for(layer: nn.Module) -> Callable[[Any, Tensor], Tensor] | None:
    """What can take the place of a layer's forward pass. 4-bit layers, and GPT-2's own kind, keep theirs."""
    if type(layer) is lora.Linear and type(layer.base_layer) is nn.Linear:
        return _adapted
    return _plain if type(layer) is nn.Linear else None
