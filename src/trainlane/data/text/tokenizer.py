"""Loads a model's tokenizer with the user's chat template, and tells when either has changed."""

import json
import os
from pathlib import Path
from typing import Any

from trainlane import host
from trainlane.errors import InputError
from trainlane.settings import Settings
from trainlane.workspace.files import key_of, sha256_of

Tokenizer = Any  # transformers takes seconds to import, so not even its types are

_FILES = (
    "*token*.json", "*vocab*", "merges*", "tekken.json", "chat_template*", "additional_chat_templates/*",
    "*.model", "*.model.v*", "*.tiktoken", "*.spm", "*.codes", "*token*.py",
)  # fmt: skip


def _config(model: Path) -> dict[str, Any]:
    path = model / "config.json"
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError, TypeError) as error:
        raise InputError(f"{path} is missing or is not a model's configuration ({error}). Check model.name.") from None


def tokenizer_digest(model: Path) -> str:
    """Equal for two models that share a tokenizer. The configuration has a say in which class reads its files."""
    files = {path for pattern in _FILES for path in model.glob(pattern) if path.is_file()}
    config = _config(model)
    digests = {str(path.relative_to(model)): sha256_of(path) for path in files}
    return key_of(digests, config.get("model_type"), config.get("tokenizer_class"))


def given_template(settings: Settings) -> str | None:
    """The text of data.chat_template."""
    value = settings.data.chat_template
    if not value or "{{" in value or "{%" in value:
        return value or None
    try:
        text = Path(value).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"data.chat_template is neither Jinja text nor a readable UTF-8 file ({error}).") from None
    if "{{" not in text:
        raise InputError(f"{value}, which data.chat_template names, holds no Jinja template.")
    return text


def load_tokenizer(model: Path, settings: Settings) -> Tokenizer:
    """The stock tokenizer of a local folder. Saving it saves the user's template too."""
    template = given_template(settings)
    os.environ.setdefault("RAYON_NUM_THREADS", str(host.cpu_count()))
    from transformers import AutoTokenizer

    trusted = getattr(settings.model, "trust_remote_code", False)
    try:
        tokenizer: Tokenizer = AutoTokenizer.from_pretrained(model, local_files_only=True, trust_remote_code=trusted)
    except Exception as error:  # the tokenizers library raises nothing narrower
        raise InputError(f"The tokenizer in {model} cannot be loaded: {error}") from None
    # Without its files, a tokenizer may load all the same, with only its special tokens.
    if set(tokenizer.encode("a", add_special_tokens=False)) <= set(tokenizer.all_special_ids):
        raise InputError(f"{model} has no tokenizer files. Save the model's tokenizer into that folder.")
    if template:
        tokenizer.chat_template = template
    return tokenizer
