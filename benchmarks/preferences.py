"""DPO with LoRA on the CPU: its speed on SmolLM2-135M, and what it teaches distilgpt2."""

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
from trainlane import client
from trainlane.evaluation import intervals

PAIRS = 8
_MODEL, _BATCH, _RATE = "distilbert/distilgpt2", 16, 2e-4


def _pairs() -> Path:
    folder = Path(os.environ.get("TRAINLANE_PREFERENCES", "preferences"))
    if not (folder / "train.jsonl").exists():
        sys.exit("Name a folder with a train.jsonl of prompt, chosen and rejected in TRAINLANE_PREFERENCES.")
    return folder


def trl(exercise: Exercise, pipe: Connection, **options: Any) -> None:
    import datasets
    from trl import DPOConfig, DPOTrainer

    datasets.disable_progress_bars()
    config, rows = DPOConfig(**fine_tuners.peer_options(exercise, options)), datasets.Dataset.from_list(exercise.rows())
    trainer = DPOTrainer(str(exercise.model), args=config, train_dataset=rows, peft_config=fine_tuners.adapters())
    fine_tuners.take_turns(trainer, pipe)


def dpo(scratch: Path) -> dict[str, Any]:
    """Every contender has its reference's log-probabilities beforehand, and none recomputes activations."""
    with (_pairs() / "train.jsonl").open() as file:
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


def our_margins(scratch: Path) -> list[float]:
    settings = {
        "task": "dpo",
        "model.name": _MODEL,
        "data.source": _pairs(),
        "data.max_seq_length": 1024,
        "lora.rank": fine_tuners.RANK,
        "lora.alpha": fine_tuners.ALPHA,
        "lora.dropout": 0,
        "train.precision": "fp32",  # bf16 rounds this model's rewards by as much as an epoch changes them
        "train.epochs": 1,
        "train.batch_size": 2,
        "train.global_batch_size": _BATCH,
        "train.learning_rate": _RATE,
        "train.warmup": 0,
        "train.clip_norm": 1,
    }
    client.run("lora", settings, workspace=scratch, name="dpo")
    rows = map(json.loads, (scratch / "runs/dpo/predictions.jsonl").read_text().splitlines())
    return [row["scores"]["reward_margin"] for row in rows]


def trl_margins(scratch: Path) -> list[float]:
    import datasets
    from trl import DPOConfig, DPOTrainer

    exercise, margins = Exercise(Path(_MODEL), _pairs(), scratch), []
    options = {
        "num_train_epochs": 1,
        "per_device_train_batch_size": 1,
        "per_device_eval_batch_size": 1,
        "gradient_accumulation_steps": _BATCH,
        "learning_rate": _RATE,
        "lr_scheduler_type": "cosine",
        "activation_checkpointing": False,
        "bf16": False,
        "model_init_kwargs": {"dtype": "float32"},
    }
    train, test = (datasets.Dataset.from_list(exercise.rows(split)) for split in ("train", "test"))
    config = DPOConfig(**fine_tuners.peer_options(exercise, options))
    trainer = DPOTrainer(
        _MODEL, args=config, train_dataset=train, eval_dataset=test, peft_config=fine_tuners.adapters()
    )
    trainer.train()
    log = trainer.log

    def noting(*arguments: Any, **named: Any) -> None:
        margins.extend(trainer._metrics["eval"]["rewards/margins"])  # one for each batch, until they are averaged
        log(*arguments, **named)

    trainer.log = noting
    trainer.evaluate()
    return margins


def dpo_accuracy(scratch: Path) -> dict[str, Any]:
    """Each trains for an epoch in its own order, and scores the pairs of test.jsonl itself."""
    row: dict[str, Any] = {"name": "dpo-accuracy"}
    for who, margins in (("ours", our_margins(scratch)), ("TRL", trl_margins(scratch))):
        rows = [{"scores": {"reward_accuracy": float(margin > 0)}} for margin in margins]
        share, interval = sum(margin > 0 for margin in margins) / len(rows), intervals.of(rows, "reward_accuracy")
        row[who] = {"reward_accuracy": share, "interval": interval, "pairs": len(rows)}
        print(f"dpo-accuracy {who}: {row[who]}")
    return row
