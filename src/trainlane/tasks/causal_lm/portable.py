"""Spells an export so that transformers 4.57, which serving images pin, reads it as version 5 does."""

import json
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file

from trainlane.data.text.model_folder import CONFIG, read_config
from trainlane.data.text.tokenizer import Tokenizer
from trainlane.tasks.causal_lm.targets import LINEAR_EXPERTS

_CHANGED_BY_TRAINING = ("vocab_size", "vocab_size_per_layer_input")


def _write(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def save_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    tokenizer.save_pretrained(folder)
    path = folder / "tokenizer_config.json"
    config = json.loads(path.read_bytes())
    if (folder / "tokenizer.json").exists() and "auto_map" not in config:
        # This class takes tokenizer.json as it is. A model's own would rebuild parts of it, in each version its own way.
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


def unstack_experts(model: Any, folder: Path) -> None:
    """Rewrite a saved adapter with a pair of matrices for each expert's layer."""
    block, layers = LINEAR_EXPERTS[model.config.model_type]
    file, config = folder / "adapter_model.safetensors", json.loads((folder / "adapter_config.json").read_bytes())
    weights, names = load_file(file), set()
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
    file.unlink()  # the weights may be mapped from it
    save_file(weights, file, {"format": "pt"})
    names |= {name for name in config["target_modules"] or () if name.rpartition(".")[2] not in names}
    _write(folder / "adapter_config.json", config | {"target_modules": sorted(names), "target_parameters": None})
