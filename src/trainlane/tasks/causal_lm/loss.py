"""The output layer and cross-entropy in one, so that only a chunk of the logits ever exists."""

from typing import Any

import torch
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor, nn
from torch.nn import functional

from trainlane.tasks.causal_lm.linear import compute_dtype, product

_CHUNK_LOGITS = {"cpu": 1 << 23, "cuda": 1 << 28}


class _HeadLoss(torch.autograd.Function):
    """Each chunk's gradients are taken while its logits are at hand, so nothing is computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        token_rows: Tensor | None,
        token_ids: Tensor | None,
        targets: Tensor,
        learn: bool,
    ) -> Tensor:
        """`token_rows` take the place of the weight's rows at `token_ids`, and need no gradient for the others."""
        device = hidden.device.type
        grad_hidden, grad_weight, grad_bias, grad_tokens = (
            torch.zeros_like(tensor, dtype=torch.float32) if tensor is not None and learn and needed else None
            for tensor, needed in zip((hidden, weight, bias, token_rows), ctx.needs_input_grad, strict=False)
        )
        dtype = compute_dtype(weight)
        hidden, weight = hidden.to(dtype), weight.to(dtype)
        if token_rows is not None and token_ids is not None:
            weight = weight.index_copy(0, token_ids, token_rows.to(dtype))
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
            if grad_tokens is not None:
                grad_tokens += grad_logits[:, token_ids].T @ hidden[rows]
        ctx.save_for_backward(grad_hidden, grad_weight, grad_bias, grad_tokens)
        return total

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if gradient is None else gradient * factor for gradient in ctx.saved_tensors), None, None, None


def plain_layer(head: Any) -> nn.Module:
    """The output layer, without the wrapper in which peft trains some of its rows."""
    layer: nn.Module = head.original_module if isinstance(head, TrainableTokensWrapper) else head
    return layer


def head_loss(hidden: Tensor, head: Any, targets: Tensor) -> Tensor:
    """The summed cross-entropy of `head(hidden)`."""
    layer, rows, ids = plain_layer(head), None, None
    if layer is not head and not (adapter := head.token_adapter).disable_adapters and not adapter.merged:
        (name,) = adapter.active_adapters
        rows = adapter.trainable_tokens_delta[name]
        ids = torch.tensor(adapter.token_indices[name]).to(hidden.device, non_blocking=True)
    loss: Tensor = _HeadLoss.apply(hidden, layer.weight, layer.bias, rows, ids, targets, torch.is_grad_enabled())
    return loss


def target_losses(hidden: Tensor, head: nn.Module, targets: Tensor) -> Tensor:
    """The cross-entropy of each target, for evaluation."""
    size = max(_CHUNK_LOGITS[hidden.device.type] // len(plain_layer(head).get_parameter("weight")), 1)
    chunks = zip(hidden.split(size), targets.split(size), strict=True)
    return torch.cat(
        [functional.cross_entropy(head(rows).float(), wanted, reduction="none") for rows, wanted in chunks]
    )
