"""Spells an export so that other loaders read it as we do: transformers 4.57, which serving images pin, for one."""

import json
import re
from pathlib import Path
from typing import Any

from peft.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME
from safetensors.torch import load_file, save_file
from torch import Tensor

from trainlane.data.text.model_folder import CONFIG, read_config
from trainlane.data.text.tokenizer import Tokenizer
from trainlane.tasks.causal_lm.targets import LINEAR_EXPERTS, is_named

_PREFIX = "base_model.model."
ALWAYS_STACKED = ("gpt_oss", "llama4", "llama4_text")  # their experts have the same names in both versions
_CHANGED_BY_TRAINING = ("vocab_size", "vocab_size_per_layer_input")


def _write(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def save_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    tokenizer.save_pretrained(folder)
    path = folder / "tokenizer_config.json"
    config = json.loads(path.read_bytes())
    if (folder / "tokenizer.json").exists() and "auto_map" not in config:
        # This class takes tokenizer.json as it is. A model's own rebuilds parts of it, differently in each version.
        config |= {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": tokenizer.model_input_names}
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    if named := config.pop("model_specific_special_tokens", None):  # such as image_token, which a processor asks for
        config["extra_special_tokens"] = named
    _write(path, config)


def _rope_of_version_4(rope: dict[str, Any]) -> dict[str, Any]:
    if "full_attention" in rope:  # there is a set for each type of layer
        local = (rope.get("sliding_attention") or {}).get("rope_theta")
        return _rope_of_version_4(rope["full_attention"] or {}) | ({"rope_local_base_freq": local} if local else {})
    plain = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    scaling = {key: value for key, value in rope.items() if key not in plain}
    return plain | ({"rope_scaling": scaling} if scaling.keys() - {"rope_type", "type"} else {})


def _respelled(published: dict[str, Any], saved: dict[str, Any], config: Any) -> dict[str, Any]:
    values = published | {key: saved[key] for key in _CHANGED_BY_TRAINING if key in saved}
    if "quantization_config" not in published:
        values |= {key: saved["dtype"] for key in ("dtype", "torch_dtype") if saved.get("dtype")}
    # A base model that version 5 has saved lacks the older names.
    older = _rope_of_version_4(published.get("rope_parameters") or {})
    if config.model_type.startswith("gpt_neox") and older:
        older |= {"rotary_emb_base": older["rope_theta"], "rotary_pct": older.get("partial_rotary_factor", 1.0)}
    if config.attribute_map.get("num_experts") in published:
        older["num_experts"] = config.num_experts
    for name in config.sub_configs:
        if isinstance(published.get(name), dict) and isinstance(saved.get(name), dict):
            values[name] = _respelled(published[name], saved[name], getattr(config, name))
    return older | values


def rewrite_config(config: Any, base: Path, folder: Path) -> None:
    """Version 5 saves names that version 4 ignores. The base's own file, with what has changed, suits both."""
    published, saved = read_config(base), read_config(folder)
    if published.get("model_type") == saved.get("model_type"):
        _write(folder / CONFIG, _respelled(published, saved, config) | {"architectures": saved["architectures"]})


def _read_adapter(folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    return json.loads((folder / CONFIG_NAME).read_bytes()), load_file(folder / SAFETENSORS_WEIGHTS_NAME)


def _write_adapter(folder: Path, config: dict[str, Any], weights: dict[str, Tensor]) -> None:
    (folder / SAFETENSORS_WEIGHTS_NAME).unlink()  # the weights may be mapped from it
    save_file(weights, folder / SAFETENSORS_WEIGHTS_NAME, {"format": "pt"})
    _write(folder / CONFIG_NAME, config)


def unstack_experts(model: Any, folder: Path) -> None:
    """Rewrite a saved adapter with a pair of matrices for each expert's layer."""
    block, layers = LINEAR_EXPERTS[model.config.model_type]
    (config, weights), names = _read_adapter(folder), set()
    for path, wrapper in model.named_modules():
        if not (parts := layers.get(getattr(wrapper, "parameter_name", ""))):
            continue
        count, rank = wrapper.num_experts, config["r"]
        lora_a = weights.pop(f"{path}.lora_A.weight").view(count, rank, -1)
        lora_b = weights.pop(f"{path}.lora_B.weight").view(-1, rank, count).permute(2, 0, 1)
        prefix = path.removesuffix(".base_layer").replace(".mlp.", f".{block}.")
        for name, part_b in zip(parts, lora_b.chunk(len(parts), 1), strict=True):
            names.add(name)
            for expert in range(count):
                weights[f"{prefix}.{expert}.{name}.lora_A.weight"] = lora_a[expert].clone()
                weights[f"{prefix}.{expert}.{name}.lora_B.weight"] = part_b[expert].contiguous().clone()
    names |= {name for name in config["target_modules"] or () if name.rpartition(".")[2] not in names}
    _write_adapter(folder, config | {"target_modules": sorted(names), "target_parameters": None}, weights)


def _places(model: Any) -> list[str]:
    """How the names in its language model begin, and those in its head."""
    names = {module: name for name, module in model.named_modules()}
    return [names[model.get_input_embeddings()].rpartition(".")[0] + ".", names[model.get_output_embeddings()] + "."]


def also_fit(model: Any, text_half: Any, folder: Path) -> None:
    """Give a saved adapter's weights a second time, under the names that they have in a class for text alone."""
    moves = dict(zip(_places(model), _places(text_half), strict=True))

    def moved(name: str) -> str:
        return next((new + name.removeprefix(old) for old, new in moves.items() if name.startswith(old)), name)

    config, weights = _read_adapter(folder)
    weights |= {_PREFIX + moved(name.removeprefix(_PREFIX)): weight.clone() for name, weight in weights.items()}
    layers = [name for name, _ in model.named_modules() if is_named(name, config["target_modules"])]
    if not all(is_named(moved(name), config["target_modules"]) for name in layers):
        # A list is of endings, and those of the text class would also fit a vision tower's layers.
        config["target_modules"] = "|".join(map(re.escape, dict.fromkeys([*layers, *map(moved, layers)])))
    _write_adapter(folder, config, weights)
