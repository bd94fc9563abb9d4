"""What is particular to a mixture of experts: stacked weights, routers, and the load-balancing loss."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainlane.tasks.causal_lm.documents import Documents


def stacked_weights(decoder: nn.Module) -> set[nn.Parameter]:
    """The weights that hold a matrix for each expert."""
    holders = (module for module in decoder.modules() if "Experts" in type(module).__name__)
    return {weight for holder in holders for weight in holder.parameters() if weight.ndim == 3}


def routers(decoder: nn.Module) -> set[nn.Module]:
    """The layers that choose among experts, with all their parts."""
    found: set[nn.Module] = set()
    for module in decoder.modules():
        children = dict(module.named_children())
        if any(name == "experts" or "Experts" in type(child).__name__ for name, child in children.items()):
            found.update(part for name in {"gate", "router"} & children.keys() for part in children[name].modules())
    return found


def balancing_coefficient(model: Any) -> float | None:
    """The weight that transformers gives the load-balancing loss. None for a model that has no such loss."""
    config = model.config.get_text_config()
    has_loss = hasattr(inspect.getmodule(model.get_decoder()), "load_balancing_loss_func")
    if not has_loss or not stacked_weights(model.get_decoder()):
        return None
    names = ("router_aux_loss_coef", "aux_loss_coef")
    return next((getattr(owner, name) for owner in (model, config) for name in names if hasattr(owner, name)), None)


def top_k(model: Any) -> int:
    """The number of experts that each token goes to."""
    return int(getattr(model, "num_experts_per_tok", None) or model.config.get_text_config().num_experts_per_tok)


def balancing_loss(router_logits: Sequence[Tensor], top_k: int, documents: Documents) -> Tensor:
    """Switch Transformer's loss, from each layer's (tokens, experts). It is taken for each document and counted once
    for each target, so it does not depend on how documents are packed, or divided among ranks and micro-batches."""
    shares = router_logits[0].new_zeros((2, *router_logits[0].shape), dtype=torch.float32)
    for logits in router_logits:
        chances = logits.softmax(1, dtype=torch.float32)
        chosen = torch.zeros_like(chances).scatter_(1, chances.topk(top_k).indices, 1.0)
        shares = shares + torch.stack([chosen, chances])
    experts = shares.shape[2]
    sums = shares.new_zeros(2, len(documents.lengths), experts).index_add(1, documents.owners(), shares)
    load, importance = sums / (documents.cu_seqlens.diff()[:, None] * len(router_logits))
    losses: Tensor = experts * (load * importance).sum(1)
    return losses.index_select(0, documents.document_ids).sum()
