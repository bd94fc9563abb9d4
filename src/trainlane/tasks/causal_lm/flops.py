"""A language model's FLOPs, from its shapes. They are those that the model needs, whatever is recomputed or padded."""

from collections import Counter
from typing import Any, NamedTuple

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


def _is_routed(name: str, module: nn.Module) -> bool:
    return "shared" not in name and (name.endswith(".experts") or "Experts" in type(module).__name__)


def _of_decoder(model: Any, config: Any) -> float:
    """For one token. Looking it up in a table costs nothing, and it goes to only some of the experts."""
    decoder: nn.Module = model.get_decoder()
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    apart = {part for end in ends if end is not None for part in end.modules()}
    routed = {part for name, module in decoder.named_modules() if _is_routed(name, module) for part in module.modules()}
    mixture = getattr(config, "ffn_config", config)
    active, total = _first(mixture, *_ACTIVE_COUNTS), _first(mixture, *_EXPERT_COUNTS)
    if routed and not (active and total):
        raise NotImplementedError("The configuration does not say how many experts a token goes to.")
    layers = (module for module in decoder.modules() if module not in apart and not isinstance(module, nn.Embedding))
    return sum(_of_weights(layer) * (active / total if layer in routed else 1) for layer in layers)


def _triangles(lengths: Ids) -> Ids:
    return lengths * (lengths + 1) // 2


class _Attention(NamedTuple):
    """Of one layer."""

    per_pair: int  # of a token and one that it attends to
    window: int
    chunk: int

    def flops(self, lengths: Ids) -> int:
        pairs = _triangles(lengths)
        if self.window:
            pairs -= _triangles(np.maximum(lengths - self.window, 0))
        elif self.chunk:
            whole, rest = np.divmod(lengths, self.chunk)
            pairs = whole * (self.chunk * (self.chunk + 1) // 2) + _triangles(rest)
        return self.per_pair * int(pairs.sum())


def _attention(config: Any, kind: str) -> _Attention:
    heads = _first(config, "num_attention_heads")
    width = _first(config, "qk_head_dim", "head_dim") or _first(config, "hidden_size") // max(heads, 1)
    return _Attention(
        # The scores and the weighted sum of values, each with a gradient for both of its operands.
        6 * heads * (width + (_first(config, "v_head_dim") or width)),
        _first(config, "sliding_window") if kind == "sliding_attention" else 0,
        _first(config, "attention_chunk_size") if kind == "chunked_attention" else 0,
    )


def _attention_layers(config: Any) -> Counter[_Attention]:
    kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None)
    kinds = kinds or ["sliding_attention"] * _first(config, "num_hidden_layers")  # if it has a window at all
    configs = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config] * len(kinds)
    attending = (number for number, kind in enumerate(kinds) if "attention" in kind and "linear" not in kind)
    return Counter(_attention(configs[number], kinds[number]) for number in attending)


class Formula:
    def __init__(self, model: Any) -> None:
        """`model` is the transformers model, with any adapters in it. Its weights may be sharded or quantised."""
        config, head = model.config.get_text_config(), model.get_output_embeddings()
        self._per_token = _of_decoder(model, config)
        self._per_target = _of_weights(getattr(head, "original_module", head))
        self._attention = _attention_layers(config)

    def __call__(self, batch: Batch) -> float:
        lengths = batch["cpu_lengths"].numpy()
        attention = sum(count * layer.flops(lengths) for layer, count in self._attention.items())
        return self._per_token * len(batch["ids"]) + self._per_target * len(batch["targets"]) + attention
