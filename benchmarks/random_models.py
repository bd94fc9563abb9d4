"""Language models with random weights, made without the network. They are tiny unless given another shape."""

import json
from pathlib import Path
from typing import Any

END = "<|end|>"

_CORPUS = (
    "The quick brown fox jumps over the lazy dog. What is the answer to this question?\n"
    "The user asks and the assistant answers. One two three four five six seven eight nine ten.\n\n"
)


def make_tokenizer(folder: Path, *, chat_template: str | None = None, start_token: bool = False) -> Any:
    """A byte-level tokenizer whose pad token is its end token. Like Llama's, it can add a start token."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=320,
        special_tokens=[END, "<|start|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([_CORPUS], trainer)
    if start_token:
        backend.post_processor = processors.TemplateProcessing(single="<|start|> $A", special_tokens=[("<|start|>", 1)])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<|start|>", eos_token=END, pad_token=END, chat_template=chat_template
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def make(folder: Path, architecture: str = "llama", *, chat_template: str | None = None, **options: Any) -> Path:
    """Write a model and its tokenizer. The same arguments give the same weights. Options go to its configuration."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    tokenizer = make_tokenizer(folder, chat_template=chat_template)
    common = {
        "vocab_size": len(tokenizer),
        "hidden_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 256,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }
    own = {"intermediate_size": 128, "num_key_value_heads": 2}
    if architecture == "gpt2":
        own = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0, "summary_first_dropout": 0.0}
    config = AutoConfig.for_model(architecture, **common | own | options)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def write_rows(path: Path, rows: list[Any]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path
