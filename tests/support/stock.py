"""Loads exports as a user would, with nothing of ours. As a program, it does so under transformers 4."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from peft import PeftModel

OLDER = os.environ.get("TRAINLANE_TRANSFORMERS_4")  # a folder with that version, and a peft of its time
_PROBE = list(range(10, 50))
_CHAT = [{"role": "user", "content": "Count  12, <ESCALATE>!"}]


def published(folder, **options):
    """The model in a folder, on the class that its configuration names."""
    (name,) = json.loads((Path(folder) / "config.json").read_text())["architectures"]
    model, report = getattr(transformers, name).from_pretrained(folder, output_loading_info=True, **options)
    assert not report["missing_keys"], report
    return model


def adapted(folder):
    base = json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"]
    return PeftModel.from_pretrained(published(base, dtype=torch.float32), folder)


@torch.no_grad()
def logits(model, length=None):
    return model(input_ids=torch.tensor([_PROBE[:length]]), use_cache=False).logits


def tokens(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    text = tokenizer.apply_chat_template(_CHAT, tokenize=False) if tokenizer.chat_template else str(_CHAT)
    return [*tokenizer.encode(text), tokenizer.eos_token_id]


def _examine(folder):
    is_adapter = (folder / "adapter_config.json").exists()
    return logits(adapted(folder) if is_adapter else published(folder, dtype=torch.float32))


def under_version_4(*folders):
    """Each folder's logits and tokens there, or the error in the place of either."""
    with tempfile.NamedTemporaryFile() as file:
        subprocess.run(
            [sys.executable, "-P", __file__, file.name, *folders], env=os.environ | {"PYTHONPATH": OLDER}, check=True
        )
        return torch.load(file.name)


def _or_error(function, folder):
    try:
        return function(Path(folder))
    except Exception as error:
        return repr(error)


if __name__ == "__main__":
    assert transformers.__version__.startswith("4.")
    torch.save([(_or_error(_examine, folder), _or_error(tokens, folder)) for folder in sys.argv[2:]], sys.argv[1])
