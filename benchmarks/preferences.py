"""DPO with LoRA on SmolLM2-135M, on the CPU."""

import functools
import itertools
import json
import os
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks import fine_tuners, lora
from benchmarks.fine_tuners import Exercise
from benchmarks.random_models import write_rows

PAIRS = 8


def trl(exercise: Exercise, pipe: Connection, **options: Any) -> None:
    import datasets
    from trl import DPOConfig, DPOTrainer

    datasets.disable_progress_bars()
    config, rows = DPOConfig(**fine_tuners.peer_options(exercise, options)), datasets.Dataset.from_list(exercise.rows())
    trainer = DPOTrainer(str(exercise.model), args=config, train_dataset=rows, peft_config=fine_tuners.adapters())
    fine_tuners.take_turns(trainer, pipe)


def dpo(scratch: Path) -> dict[str, Any]:
    """Every contender has its reference's log-probabilities beforehand, and none recomputes activations."""
    source = Path(os.environ.get("TRAINLANE_PREFERENCES", "preferences")) / "train.jsonl"
    if not source.exists():
        sys.exit("Name a folder with a train.jsonl of prompt, chosen and rejected in TRAINLANE_PREFERENCES.")
    with source.open() as file:
        rows = list(map(json.loads, itertools.islice(file, 0, 10 * PAIRS + 1, 10)))
    write_rows(scratch / "data/train.jsonl", rows[:PAIRS])
    write_rows(scratch / "data/test.jsonl", rows[PAIRS:])
    exercise, is_narrow = Exercise(lora.smollm(scratch), scratch / "data", scratch), lora.has_bf16()
    common = {"bf16": False, "activation_checkpointing": False, "precompute_ref_log_probs": True}
    peers = {
        f"TRL, batch {size}, {attention}": functools.partial(
            trl,
            exercise,
            per_device_train_batch_size=size,
            gradient_accumulation_steps=PAIRS // size,
            model_init_kwargs={"dtype": "bfloat16" if is_narrow else "float32", "attn_implementation": attention},
            **common,
        )
        for size, attention in ((1, "eager"), (1, "sdpa"), (2, "eager"))
    }
    overrides = ["task=dpo", f"train.precision={'bf16' if is_narrow else 'fp32'}", f"train.global_batch_size={PAIRS}"]
    overrides += ["train.batch_size=2", "train.learning_rate=2e-5", "cluster.env.GOMP_SPINCOUNT=300000"]
    return fine_tuners.contest("dpo", exercise, overrides, peers, tuned=True)
