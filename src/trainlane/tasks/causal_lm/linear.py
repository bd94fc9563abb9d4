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


def compute_dtype(weight: Tensor) -> torch.dtype:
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
        lora_a: Tensor | None,
        lora_b: Tensor | None,
        scale: float,
    ) -> Tensor:
        dtype = compute_dtype(weight)
        rows, weight = rows.to(dtype), weight.to(dtype)
        output = product(rows, weight, None if bias is None else bias.to(dtype))
        adapter: tuple[Tensor, ...] = ()
        if lora_a is not None and lora_b is not None:
            seen, lora_a, lora_b = rows if dropped is None else dropped.to(dtype), lora_a.to(dtype), lora_b.to(dtype)
            low_rank = seen @ lora_a.T
            output.addmm_(low_rank, lora_b.T, alpha=scale)
            adapter = seen, lora_a, lora_b, low_rank
        ctx.scale = scale
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight, *adapter)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, *adapter = ctx.saved_tensors
        needed = ctx.needs_input_grad
        grad_rows = product(grad_output, weight.T) if needed[0] else None
        grad_weight = product(grad_output.T, rows.T) if needed[1] else None
        grad_bias = grad_output.sum(0) if needed[2] else None
        grad_dropped = grad_a = grad_b = None
        if adapter:
            seen, lora_a, lora_b, low_rank = adapter
            # A CPU is several times faster where the wide operand is read along its rows.
            grad_low_rank = (grad_output @ lora_b.T.contiguous().T).mul_(ctx.scale)
            grad_a, grad_b = grad_low_rank.T @ seen, (low_rank.T @ grad_output).mul_(ctx.scale).T
            if needed[3]:
                grad_dropped = grad_low_rank @ lora_a
            elif grad_rows is not None:
                grad_rows.addmm_(grad_low_rank, lora_a)
        return grad_rows, grad_weight, grad_bias, grad_dropped, grad_a, grad_b, None


def _plain(layer: nn.Linear, hidden: Tensor) -> Tensor:
    rows = hidden.reshape(-1, layer.in_features)
    if not _suits_wide_kernels(rows, compute_dtype(layer.weight)):
        return functional.linear(hidden, layer.weight, layer.bias)
    output: Tensor = _Linear.apply(rows, layer.weight, layer.bias, None, None, None, 0.0)
    return output.view(*hidden.shape[:-1], layer.out_features)


def _adapted(layer: Any, hidden: Tensor) -> Tensor:
    if layer.disable_adapters or layer.merged or len(layer.active_adapters) != 1:
        stock: Tensor = lora.Linear.forward(layer, hidden)
        return stock
    (name,), base, rows = layer.active_adapters, layer.base_layer, hidden.reshape(-1, layer.in_features)
    dropped = layer.lora_dropout[name](rows)
    lora_a, lora_b = layer.lora_A[name].weight, layer.lora_B[name].weight
    output: Tensor = _Linear.apply(
        rows, base.weight, base.bias, None if dropped is rows else dropped, lora_a, lora_b, layer.scaling[name]
    )
    return output.view(*hidden.shape[:-1], layer.out_features)


def forward_for(layer: nn.Module) -> Callable[[Any, Tensor], Tensor] | None:
    """What can take the place of a layer's forward pass. 4-bit layers, and GPT-2's own kind, keep theirs."""
    if type(layer) is lora.Linear and type(layer.base_layer) is nn.Linear:
        return _adapted
    return _plain if type(layer) is nn.Linear else None
