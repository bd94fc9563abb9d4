"""Loads a model's tokenizer with the user's chat template, and tells when either has changed."""

import contextlib
import json
import os
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from trainlane import host
from trainlane.data.text.model_folder import TOKENIZER_FILES, read_config
from trainlane.errors import InputError
from trainlane.workspace.files import key_of, sha256_of

Tokenizer = Any  # transformers takes seconds to import, so not even its types are

_needs_no_models = False


def load_without_torch() -> None:
    """Promise that this process loads no model. transformers can then work as where torch is not installed, which it
    supports for tokenizers, and that spares three quarters of its imports. It is so for the rest of the process."""
    global _needs_no_models
    _needs_no_models = True


def tokenizer_digest(model: Path) -> str:
    """Equal for two models that share a tokenizer. The configuration has a say in which class reads its files."""
    files = {path for pattern in TOKENIZER_FILES for path in model.glob(pattern) if path.is_file()}
    config = read_config(model)
    digests = {str(path.relative_to(model)): sha256_of(path) for path in files}
    return key_of(digests, config.get("model_type"), config.get("tokenizer_class"))


def load_tokenizer(
    model: Path, template: str = "", *, trusted: bool = False, new_tokens: Sequence[str] = ()
) -> Tokenizer:
    """The stock tokenizer of a local folder. Saving it saves the user's template and new tokens too."""
    os.environ.setdefault("RAYON_NUM_THREADS", str(host.cpu_count()))
    try:
        tokenizer = None if trusted else _without_torch(model)  # a model's own code may need anything
        if tokenizer is None:
            tokenizer = _stock(model, trusted=trusted)
    except Exception as error:  # the tokenizers library raises nothing narrower
        raise InputError(f"The tokenizer in {model} cannot be loaded: {error}") from None
    # Without its files, a tokenizer may load all the same, with only its special tokens.
    if set(tokenizer.encode("a", add_special_tokens=False)) <= set(tokenizer.all_special_ids):
        raise InputError(f"{model} has no tokenizer files. Save the model's tokenizer into that folder.")
    if template:
        tokenizer.chat_template = template
    tokenizer.add_tokens(list(new_tokens))
    return tokenizer


def _stock(model: Path, *, trusted: bool) -> Tokenizer:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(model, local_files_only=True, trust_remote_code=trusted)


def _without_torch(model: Path) -> Tokenizer | None:
    if not _needs_no_models or sys.modules.keys() & {"torch", "transformers"}:
        return None
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # it would say that PyTorch was not found
    sys.modules["torch"] = None  # type: ignore[assignment]  # Python's own mark for a module that is not there
    try:
        return _stock(model, trusted=False)
    except Exception:  # some model's classes may need torch all the same, so start afresh with it
        for name in [name for name in sys.modules if name.partition(".")[0] == "transformers"]:
            del sys.modules[name]
        return None
    finally:
        del sys.modules["torch"]


def pattern_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=lambda token: (-len(token), token)))) or "(?!)")


def added_tokens(tokenizer: Tokenizer) -> re.Pattern[str]:
    """Finds them in a text. Some tokenizers have runs of spaces among them, which mark nothing."""
    added = {token.content for token in tokenizer.added_tokens_decoder.values()}
    return pattern_of(filter(str.strip, added | set(tokenizer.all_special_tokens)))


def stop_ids(model: Path) -> list[int]:
    """Those at which a server ends this model's answers."""
    ids = read_config(model).get("eos_token_id")
    with contextlib.suppress(FileNotFoundError, ValueError):
        ids = json.loads((model / "generation_config.json").read_bytes()).get("eos_token_id", ids)
    return [token for token in (ids if isinstance(ids, list) else [ids]) if token is not None]


def stop_tokens(model: Path, tokenizer: Tokenizer) -> list[str]:
    added = tokenizer.added_tokens_decoder
    return [added[token].content for token in stop_ids(model) if token in added]
