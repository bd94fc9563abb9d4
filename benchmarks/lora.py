"""LoRA on SmolLM2-135M with problems of GSM8K, on the CPU."""

import functools
import itertools
import json
import os
import sys
from pathlib import Path
from typing import Any

import torch

from benchmarks.fine_tuners import Exercise, contest, trainer, trl
from benchmarks.random_models import write_rows
from trainlane.settings import load
from trainlane.workspace import Workspace

ROWS = 16  # two of TRL's default batches


def gsm8k(scratch: Path, held_out: int = 1) -> Exercise:
    source = Path(os.environ.get("TRAINLANE_GSM8K", "gsm8k")) / "train.jsonl"
    if not source.exists():
        sys.exit("Name a folder with GSM8K's train.jsonl in TRAINLANE_GSM8K.")
    with source.open() as file:
        problems = map(json.loads, itertools.islice(file, ROWS + held_out))
        rows = [{"prompt": problem["question"], "completion": problem["answer"]} for problem in problems]
    write_rows(scratch / "data/train.jsonl", rows[:ROWS])
    write_rows(scratch / "data/test.jsonl", rows[ROWS:])
    return Exercise(smollm(scratch), scratch / "data", scratch)


def smollm(scratch: Path) -> Path:
    recipe = load("lora")
    model = (
        os.environ.get("TRAINLANE_SMOLLM") or recipe.spec.preparation.download_model(recipe, Workspace.at(scratch)).path
    )
    return Path(model).resolve()


def has_bf16() -> bool:
    return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def lora_default(scratch: Path) -> dict[str, Any]:
    """The `lora` recipe as it is shipped, in fp32, against TRL's defaults, which are bf16."""
    exercise = gsm8k(scratch)
    return contest("lora-default", exercise, [], {"TRL, defaults": functools.partial(trl, exercise)}, tuned=False)


def lora_tuned(scratch: Path) -> dict[str, Any]:
    """All use bf16 where the CPU has instructions for it."""
    exercise, is_narrow = gsm8k(scratch), has_bf16()
    model = {"dtype": "bfloat16", "attn_implementation": "eager"} if is_narrow else {"dtype": "float32"}
    single = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8, "model_init_kwargs": model}
    paired = single | {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "flatten": True}
    peers = {
        "Trainer, batch 1": functools.partial(trainer, exercise, **single),
        "Trainer, batch 2 without padding": functools.partial(trainer, exercise, **paired),
        "TRL, batch 1, no checkpointing": functools.partial(
            trl, exercise, **single, bf16=False, activation_checkpointing=False
        ),
    }
    overrides = [
        f"train.precision={'bf16' if is_narrow else 'fp32'}",
        "train.batch_size=2",
        "train.accumulation_steps=2",
    ]
    # A rank's threads sleep between operations, which suits a shared machine. Here all spin as OpenMP does by default.
    overrides.append("cluster.env.GOMP_SPINCOUNT=300000")
    return contest("lora-tuned", exercise, overrides, peers, tuned=True)
