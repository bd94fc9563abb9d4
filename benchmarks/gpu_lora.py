"""LoRA on one GPU, with random weights in the shape of Llama 3.2 1B."""

import functools
import importlib.util
import random
from pathlib import Path
from typing import Any

from benchmarks import random_models
from benchmarks.fine_tuners import Exercise, contest, trainer
from benchmarks.kit import ON_GPU, row_name

SHAPE = {
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}


def _rows(count: int, typical: int) -> list[dict[str, str]]:
    """Of uneven length, as instruction data is. Each digit is a token."""
    chance = random.Random(0)

    def digits(length: int) -> str:
        return "".join(chance.choices("0123456789", k=round(length * min(chance.lognormvariate(0, 0.6), 4)) + 1))

    return [{"prompt": digits(typical), "completion": digits(2 * typical)} for _ in range(count)]


def gpu_lora(scratch: Path) -> dict[str, Any]:
    model = random_models.make(scratch / "model", dtype="bfloat16", **SHAPE if ON_GPU else {})
    rows = _rows(512, 128) if ON_GPU else _rows(16, 8)
    random_models.write_rows(scratch / "data/train.jsonl", rows)
    random_models.write_rows(scratch / "data/test.jsonl", rows[:1])
    exercise = Exercise(model, scratch / "data", scratch, on_gpu=ON_GPU)

    def peer(attention: str, **options: Any) -> Any:
        loading = {"dtype": "bfloat16", "attn_implementation": attention}
        return functools.partial(trainer, exercise, model_init_kwargs=loading, per_device_train_batch_size=8, **options)

    has_flash = ON_GPU and importlib.util.find_spec("flash_attn")
    peers = {
        "Trainer, batch 8 grouped by length": peer("sdpa", train_sampling_strategy="group_by_length"),
        "Trainer, batch 8 without padding": peer("flash_attention_2" if has_flash else "sdpa", flatten=True),
    }
    overrides = ["train.precision=bf16", f"data.max_seq_length={4096 if ON_GPU else 128}", "train.batch_size=2"]
    return contest(row_name("gpu-lora"), exercise, overrides, peers, tuned=True)
