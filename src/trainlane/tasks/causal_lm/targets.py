"""Chooses the layers that get adapters."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from trainlane.errors import InputError
from trainlane.settings.load import suggest
from trainlane.tasks.causal_lm import experts

# Up to transformers 4.57, these models had linear layers for each expert. peft reads adapters with those names in
# every version. Each entry has the block's name then, and the layers that each of today's stacked weights replaces.
_MIXTRAL = ("block_sparse_moe", {"gate_up_proj": ["w1", "w3"], "down_proj": ["w2"]})
_QWEN = ("mlp", {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]})
LINEAR_EXPERTS = dict.fromkeys(("mixtral", "minimax"), _MIXTRAL) | dict.fromkeys(
    (
        "deepseek_v2", "deepseek_v3", "dots1", "ernie4_5_moe", "flex_olmo", "glm4_moe", "hunyuan_v1_moe",
        "longcat_flash", "olmoe", "qwen2_moe", "qwen3_moe", "qwen3_next",
    ),
    _QWEN,
)  # fmt: skip
# No gradient reaches adapters in these: text bypasses them, they only choose, or their weights are read directly.
_IDLE = re.compile("CrossAttention|FeatureEmbedding|Indexer|AltUp")


@dataclass(frozen=True)
class Targets:
    modules: list[str]
    parameters: list[str] = field(default_factory=list)  # the experts' stacked weights


def is_named(layer: str, names: Sequence[str]) -> bool:
    return any(layer == name or layer.endswith(f".{name}") for name in names)


def _last(name: str, parts: int = 1) -> str:
    return ".".join(name.split(".")[-parts:])


def _is_default(wanted: Sequence[str]) -> bool:
    return list(wanted) in ([], ["all-linear"])


def _linear_layers(model: Any) -> dict[str, nn.Module]:
    """Of the language model. The head is left alone, as servers refuse its adapters, and so is a vision tower."""
    body, head = model.get_decoder(), model.get_output_embeddings()
    decoder = set((model.base_model if body is head else body).modules()) - {head}  # some call the head their decoder
    modules = model.named_modules()
    return {name: module for name, module in modules if module in decoder and isinstance(module, nn.Linear | Conv1D)}


def _mamba_layers(model: Any, names: Sequence[str]) -> set[nn.Module]:
    mixers = (module for module in model.modules() if hasattr(module, "A_log") and hasattr(module, "D"))
    return {layer for mixer in mixers for name, layer in mixer.named_children() if name in names}


def _idle_layers(model: Any) -> set[nn.Module]:
    owners = (module for module in model.modules() if _IDLE.search(type(module).__name__))
    return {layer for owner in owners for layer in owner.modules()}


def _is_special(layer: nn.Module) -> bool:
    """Whether a model keeps something else in a linear layer's weight, such as a matrix for each group of heads."""
    return type(layer).__module__.startswith("transformers.models.") and "__init__" in vars(type(layer))


def suffixes(chosen: list[str], every: list[str], parts: int) -> list[str]:
    """The shortest endings, of at least so many parts, that fit no other name."""
    others = set(every) - set(chosen)
    while {_last(name, parts) for name in chosen} & {_last(name, parts) for name in others}:
        parts += 1
    return sorted({_last(name, parts) for name in chosen})


def _stacked(model: Any) -> dict[str, list[str]]:
    """The experts' stacked weights, each with the names that stand for it in `lora.target_modules`."""
    weights = experts.stacked_weights(model.get_decoder())
    _, layers = LINEAR_EXPERTS.get(model.config.model_type, _QWEN)
    found = {}
    for name in (name for name, weight in model.named_parameters() if weight in weights):
        own = _last(name.removesuffix(".weight"))
        found[name] = list(dict.fromkeys([own, *layers.get(own, []), *_QWEN[1].get(own, [])]))
    return found


def choose(model: Any, wanted: Sequence[str]) -> Targets:
    # A Mamba block hands these weights to its kernel, past any adapter. With x_proj, only the GPU's kernel does.
    unreachable = _mamba_layers(model, ("out_proj", "dt_proj", *(["x_proj"] if _is_default(wanted) else [])))
    skipped = unreachable | (
        experts.routers(model.get_decoder()) | _idle_layers(model) if _is_default(wanted) else set()
    )
    layers = [name for name, layer in _linear_layers(model).items() if layer not in skipped and not _is_special(layer)]
    stacked = _stacked(model)
    known = sorted({*map(_last, layers), *(alias for aliases in stacked.values() for alias in aliases)})
    wanted = known if _is_default(wanted) else wanted
    for name in wanted:
        if name not in known and not any(is_named(layer, [name]) for layer in layers):
            raise InputError(
                f"lora.target_modules: the model has no layer '{name}' that can be adapted.{suggest(name, known)} "
                f"Its own are: {', '.join(known)}."
            )
    parameters = [name for name, aliases in stacked.items() if set(aliases) & set(wanted)]
    if model.config.model_type in LINEAR_EXPERTS:
        # Gate and up share one weight. Their names in the exported adapter also fit any dense or shared layers.
        wanted = [*wanted, *(alias for name in parameters for alias in stacked[name])]
    chosen = [layer for layer in layers if is_named(layer, wanted)]
    return Targets(
        # peft would take a bare `up_proj` for the experts' too, and double their rank.
        suffixes(chosen, [name for name, _ in model.named_modules()], 2 if stacked else 1),
        suffixes(parameters, [name for name, _ in model.named_parameters()], 2),
    )


def of_first_release(model: Any, wanted: Sequence[str]) -> Targets:
    """What version 0.1 chose, which the checkpoints of its runs hold."""
    layers = list(_linear_layers(model))
    if any("Mamba" in type(module).__name__ for module in model.get_decoder().modules()):
        layers = [layer for layer in layers if not is_named(layer, ("out_proj", "dt_proj"))]
    wanted = sorted(set(map(_last, layers))) if _is_default(wanted) else list(wanted)
    chosen = [layer for layer in layers if is_named(layer, wanted)]
    is_exact = chosen == [name for name, _ in model.named_modules() if is_named(name, wanted)]
    return Targets(wanted if is_exact else chosen)
