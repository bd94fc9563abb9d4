"""The output layer and cross-entropy in one, so that only a chunk of the logits ever exists."""

from typing import Any

import torch
from torch import Tensor, nn

from trainlane.tasks.causal_lm.linear import compute_dtype, product

_CHUNK_LOGITS = {"cpu": 1 << 23, "cuda": 1 << 28}


class _HeadLoss(torch.autograd.Function):
    """Each chunk's gradients are taken while its logits are at hand, so nothing is computed twice."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, learn: bool) -> Tensor:
        device = hidden.device.type
        grad_hidden, grad_weight, grad_bias = (
            torch.zeros_like(tensor, dtype=torch.float32) if tensor is not None and learn and needed else None
            for tensor, needed in zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        )
        dtype = compute_dtype(weight)
        hidden, weight = hidden.to(dtype), weight.to(dtype)
        total = hidden.new_zeros((), dtype=torch.float32)
        size = max(_CHUNK_LOGITS[device] // len(weight), 1)
        for rows in (slice(start, start + size) for start in range(0, len(hidden), size)):
            wanted = targets[rows, None]
            scores = product(hidden[rows], weight, bias).log_softmax(1, dtype=torch.float32)
            right = scores.gather(1, wanted)
            total -= right.sum()
            if not learn:
                continue
            # The smallest probabilities would be denormal numbers, on which a CPU is many times slower.
            grad_logits = scores.clamp_(min=-60).exp_().scatter_(1, wanted, right.expm1()).to(dtype)
            if grad_hidden is not None:
                grad_hidden[rows] = product(grad_logits, weight.T)
            if grad_weight is not None:
                grad_weight += product(grad_logits.T, hidden[rows].T)
            if grad_bias is not None:
                grad_bias += grad_logits.sum(0)
        ctx.save_for_backward(grad_hidden, grad_weight, grad_bias)
        return total

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if gradient is None else gradient * factor for gradient in ctx.saved_tensors), None, None


def head_loss(hidden: Tensor, head: nn.Linear, targets: Tensor) -> Tensor:
    """The summed cross-entropy of `head(hidden)`."""
    loss: Tensor = _HeadLoss.apply(hidden, head.weight, head.bias, targets, torch.is_grad_enabled())
    return loss
