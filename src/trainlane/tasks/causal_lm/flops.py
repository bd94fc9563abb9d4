"""A language model's FLOPs, from its shapes. They are those that the model needs, whatever is recomputed or padded."""

from collections import Counter
from typing import Any

import numpy as np
from torch import nn

from trainlane.data.order import Ids
from trainlane.tasks.base import Batch

_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_ACTIVE_COUNTS = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_top_k", "moe_k")


def _first(config: Any, *names: str) -> int:
    """0 if it has none of them."""
    values = (getattr(config, name, None) for name in names)
    return next((value for value in values if isinstance(value, int) and value > 0), 0)


def _of_weights(module: nn.Module) -> int:
    """For one token: 2 a weight forwards, 2 for the input's gradient, and 2 for its own if it is trained."""
    if isinstance(module, nn.Linear):  # a 4-bit layer's weight has another shape
        return module.in_features * module.out_features * (6 if module.weight.requires_grad else 4)
    weights = (weight for name, weight in module.named_parameters(recurse=False) if "bias" not in name)
    return sum(weight.numel() * (6 if weight.requires_grad else 4) for weight in weights if weight.ndim > 1)


def _of_decoder(model: Any, config: Any) -> float:
    """For one token. Looking it up in a table costs nothing, and it goes to only some of the experts."""
    decoder: nn.Module = model.get_decoder()
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    apart = {part for end in ends if end is not None for part in end.modules()}
    active, total = _first(config, *_ACTIVE_COUNTS), _first(config, *_EXPERT_COUNTS)
    routed = {
        part
        for name, module in decoder.named_modules()
        if active
        and total
        and "shared" not in name
        and (name.endswith(".experts") or "Experts" in type(module).__name__)
        for part in module.modules()
    }
    layers = (module for module in decoder.modules() if module not in apart and not isinstance(module, nn.Embedding))
    return sum(_of_weights(layer) * (active / total if layer in routed else 1) for layer in layers)


def _attention_kinds(config: Any) -> Counter[str]:
    kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None)
    everywhere = "sliding_attention" if _first(config, "sliding_window") else "full_attention"
    kinds = kinds or [everywhere] * _first(config, "num_hidden_layers")
    return Counter(kind for kind in kinds if "attention" in kind and "linear" not in kind)


def _triangles(lengths: Ids) -> Ids:
    return lengths * (lengths + 1) // 2


class Formula:
    def __init__(self, model: Any) -> None:
        """`model` is the transformers model, with any adapters in it. Its weights may be sharded or quantised."""
        config = model.config.get_text_config()
        self._per_token = _of_decoder(model, config)
        head = model.get_output_embeddings()
        self._per_target = _of_weights(getattr(head, "original_module", head))
        heads = _first(config, "num_attention_heads")
        width = _first(config, "qk_head_dim", "head_dim") or _first(config, "hidden_size") // max(heads, 1)
        # The scores and the weighted sum of values, each with a gradient for both of its operands.
        self._per_pair = 6 * heads * (width + (_first(config, "v_head_dim") or width))
        self._kinds = _attention_kinds(config)
        self._window, self._chunk = _first(config, "sliding_window"), _first(config, "attention_chunk_size")

    def _pairs(self, kind: str, lengths: Ids) -> int:
        """Of a token and one that it attends to, in one layer."""
        if kind == "sliding_attention" and self._window:
            return int((_triangles(lengths) - _triangles(np.maximum(lengths - self._window, 0))).sum())
        if kind == "chunked_attention" and self._chunk:
            whole, rest = np.divmod(lengths, self._chunk)
            return int((whole * (self._chunk * (self._chunk + 1) // 2) + _triangles(rest)).sum())
        return int(_triangles(lengths).sum())

    def __call__(self, batch: Batch) -> float:
        lengths = batch["cpu_lengths"].numpy()
        pairs = sum(layers * self._pairs(kind, lengths) for kind, layers in self._kinds.items())
        return self._per_token * len(batch["ids"]) + self._per_target * len(batch["targets"]) + self._per_pair * pairs
