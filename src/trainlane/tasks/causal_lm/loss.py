"""The output layer and cross-entropy in one, so that only a chunk of the logits ever exists."""

from dataclasses import dataclass
from typing import Any

import torch
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from trainlane.tasks.causal_lm.linear import compute_dtype, product

CHUNK_LOGITS = {"cpu": 1 << 23, "cuda": 1 << 28}


@dataclass(frozen=True)
class Scaling:
    """What a model does around its output layer: `cap * tanh(scale * head(hidden / divisor) / cap)`."""

    divisor: float = 1.0
    scale: float = 1.0
    cap: float | None = None

    def before(self, hidden: Tensor) -> Tensor:
        return hidden if self.divisor == 1 else hidden / self.divisor

    def after(self, logits: Tensor) -> Tensor:
        if self.cap:
            return (logits.float() * (self.scale / self.cap)).tanh_() * self.cap
        return logits if self.scale == 1 else logits.float() * self.scale

    def backward_(self, gradient: Tensor, logits: Tensor) -> Tensor:
        """The gradient before `after`, from that of its result `logits`. Both are overwritten."""
        if self.cap:
            gradient.addcmul_(gradient, logits.square_(), value=-(self.cap**-2))
        return gradient if self.scale == 1 else gradient.mul_(self.scale)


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
        scaling: Scaling,
        learn: bool,
        each: bool,
    ) -> Tensor:
        """`token_rows` take the place of the weight's rows at `token_ids`, and need no gradient for the others.
        `each` gives every target's loss. Only `hidden` may then need a gradient, as the others' are sums over them."""
        device = hidden.device.type
        grad_hidden, grad_weight, grad_bias, grad_tokens = (
            torch.zeros_like(tensor, dtype=torch.float32) if tensor is not None and learn and needed else None
            for tensor, needed in zip((hidden, weight, bias, token_rows), ctx.needs_input_grad, strict=False)
        )
        dtype = compute_dtype(weight)
        hidden, weight = hidden.to(dtype), weight.to(dtype)
        if token_rows is not None and token_ids is not None:
            weight = weight.index_copy(0, token_ids, token_rows.to(dtype))
        total = hidden.new_zeros(len(hidden) if each else (), dtype=torch.float32)
        size = max(CHUNK_LOGITS[device] // len(weight), 1)
        for rows in (slice(start, start + size) for start in range(0, len(hidden), size)):
            wanted = targets[rows, None]
            logits = scaling.after(product(hidden[rows], weight, bias))
            scores = logits.log_softmax(1, dtype=torch.float32)
            right = scores.gather(1, wanted)
            if each:
                total[rows] = -right[:, 0]
            else:
                total -= right.sum()
            if not learn:
                continue
            # The smallest probabilities would be denormal numbers, on which a CPU is many times slower.
            grad_logits = scores.clamp_(min=-60).exp_().scatter_(1, wanted, right.expm1())
            grad_logits = scaling.backward_(grad_logits, logits).to(dtype)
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
        factor = factor[:, None] if factor.ndim else factor
        return *(None if gradient is None else gradient * factor for gradient in ctx.saved_tensors), *[None] * 5


def plain_layer(head: Any) -> nn.Module:
    """The output layer, without the wrapper in which peft trains some of its rows."""
    layer: nn.Module = head.original_module if isinstance(head, TrainableTokensWrapper) else head
    return layer


def head_loss(hidden: Tensor, head: Any, targets: Tensor, scaling: Scaling, *, each: bool = False) -> Tensor:
    """The cross-entropy of `head(hidden)`, as a sum or for `each` target."""
    layer, rows, ids = plain_layer(head), None, None
    if layer is not head and not (adapter := head.token_adapter).disable_adapters and not adapter.merged:
        (name,) = adapter.active_adapters
        rows = adapter.trainable_tokens_delta[name]
        ids = torch.tensor(adapter.token_indices[name]).to(hidden.device, non_blocking=True)
    hidden, learn = scaling.before(hidden), torch.is_grad_enabled()
    loss: Tensor = _HeadLoss.apply(hidden, layer.weight, layer.bias, rows, ids, targets, scaling, learn, each)
    return loss


def target_losses(hidden: Tensor, head: nn.Module, targets: Tensor, scaling: Scaling) -> Tensor:
    """The cross-entropy of each target. A head that is trained computes each chunk again in the backward pass."""
    learns = torch.is_grad_enabled()
    if learns and not any(weight.requires_grad for weight in head.parameters()):
        return head_loss(hidden, head, targets, scaling, each=True)

    def losses(rows: Tensor, wanted: Tensor) -> Tensor:
        return functional.cross_entropy(scaling.after(head(rows)).float(), wanted, reduction="none")

    size = max(CHUNK_LOGITS[hidden.device.type] // len(plain_layer(head).get_parameter("weight")), 1)
    chunks = zip(scaling.before(hidden).split(size), targets.split(size), strict=True)
    return torch.cat(
        [checkpoint(losses, *chunk, use_reentrant=False) if learns else losses(*chunk) for chunk in chunks]
    )


def scaling_of(model: Any, body: nn.Module, ids: Tensor) -> Scaling | None:
    """Measures what the model does around its output layer. None if that is more than a `Scaling` can say.

    The layer's output is replaced with numbers of every size, as a cap does nothing to the small ones of a short text.
    """
    head = model.get_output_embeddings()
    if body is model or type(layer := plain_layer(head)) is not nn.Linear:
        return None
    small, large = 2.0**-12, 2.0**30
    inputs: list[Tensor] = []
    shape = (*ids.shape, layer.out_features)
    given = torch.linspace(-8, 8, ids.numel() * layer.out_features, device=ids.device).sinh_().bfloat16().float()
    given[0], given[1] = small, large

    def replace(_: nn.Module, arguments: tuple[Tensor, ...], __: Tensor) -> Tensor:
        inputs.extend(arguments)
        return given.view(shape).clone()

    with head.register_forward_hook(replace):
        logits = model(input_ids=ids, use_cache=False).logits
    hidden = body(input_ids=ids, use_cache=False)[0]
    if len(inputs) != 1 or logits.shape != shape:
        return None
    found = logits.flatten().float()
    scale, highest = float(found[0]) / small, float(found[1])
    for divisor in (1.0, getattr(model.config.get_text_config(), "logits_scaling", None) or 1.0):
        scaling = Scaling(divisor, scale, highest if highest < scale * large / 2 else None)
        is_same_input = torch.equal(scaling.before(hidden).to(inputs[0].dtype), inputs[0])
        if is_same_input and torch.allclose(scaling.after(given), found, rtol=1e-5):
            return scaling
    return None
