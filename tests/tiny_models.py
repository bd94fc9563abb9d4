"""Language models with random weights, small enough to train in a test and made without the network."""

from pathlib import Path
from typing import Any

END = "<|end|>"

# Like most published templates, it has no {% generation %} marks, and text follows each end token.
CHAT_TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}>\n{{ message.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>\n{% endif %}"
)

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


def make(folder: Path, architecture: str = "llama", *, chat_template: str | None = None) -> Path:
    """Write a `llama` or `gpt2` model and its tokenizer. The same arguments give the same weights."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    tokenizer = make_tokenizer(folder, chat_template=chat_template)
    own = {
        "llama": {"intermediate_size": 128, "num_key_value_heads": 2},
        "gpt2": {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0, "summary_first_dropout": 0.0},
    }
    config = AutoConfig.for_model(
        architecture,
        vocab_size=len(tokenizer),
        hidden_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=256,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        **own[architecture],
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder
