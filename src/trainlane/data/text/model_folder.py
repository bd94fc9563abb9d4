"""What can be told of a language model's files without loading it."""

import json
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from trainlane.errors import InputError

CONFIG = "config.json"
TOKENIZER_FILES = (
    "*token*.json", "*vocab*", "merges*", "tekken.json", "chat_template*", "additional_chat_templates/*",
    "*.model", "*.model.v*", "*.tiktoken", "*.spm", "*.codes", "*token*.py",
)  # fmt: skip
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_WEIGHTS = (  # the first kind that a model has is the one that transformers loads
    ("model.safetensors",),
    ("model*-of-*.safetensors", "model.safetensors.index.json"),
    ("pytorch_model.bin",),
    ("pytorch_model*-of-*.bin", "pytorch_model.bin.index.json"),
)
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_target_positions")


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / CONFIG
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        if (folder / "adapter_config.json").exists():
            raise InputError(f"{folder} holds an adapter. Name its base model, or one merged by lora.merge.") from None
        raise InputError(f"{folder} has no {CONFIG}, so it is not a transformers model. Check model.name.") from None
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is not a model's configuration ({error}). Copy or download it again.") from None


def context_length(config: dict[str, Any]) -> int | None:
    """The most tokens that the model takes. None where it sets no limit."""
    config = config.get("text_config") or config
    length = next((config[key] for key in _CONTEXT_KEYS if isinstance(config.get(key), int) and config[key] > 0), None)
    scaling = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if length and scaling.get("rope_type", scaling.get("type")) == "yarn":  # it is switched on beside the old length
        return max(length, int(scaling.get("factor", 1) * scaling.get("original_max_position_embeddings", length)))
    return length


def _matching(names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    return [name for name in names if any(fnmatchcase(name, p) and name.count("/") == p.count("/") for p in patterns)]


def needed_files(model: str, names: Sequence[str], *, with_code: bool) -> list[str]:
    """Of a model's files, those that training reads. Hub models often hold their weights in several forms."""
    weights = next((found for kind in _WEIGHTS if (found := _matching(names, kind))), None)
    if not weights:
        raise InputError(
            f"{model} has no weights that transformers loads, such as model.safetensors. Check model.name."
        )
    others = _matching(names, (CONFIG, "generation_config.json", "*.py", *TOKENIZER_FILES, *PROCESSOR_FILES))
    return [name for name in others if with_code or not name.endswith(".py")] + weights
