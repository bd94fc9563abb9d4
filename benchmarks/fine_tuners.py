"""Fine-tuners that take turns. Each lives in a process of its own, and waits after every epoch.

So all are timed alike, from an epoch's first batch to its last update, and neither start-up nor the first epoch
counts. Ours is a real rank on real shards.
"""

import contextlib
import functools
import json
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks import turns
from benchmarks.compare import ROUNDS, compare
from benchmarks.flops import with_flops
from trainlane import console, host
from trainlane.data.shards.format import MANIFEST, Manifest
from trainlane.node.torchrun import environment
from trainlane.settings import Settings, load
from trainlane.workspace import Workspace
from trainlane.workspace.records import JobSpec

RANK, ALPHA = 8, 16  # on every linear layer but the head


@dataclass(frozen=True)
class Exercise:
    model: Path
    data: Path  # a folder with train.jsonl and test.jsonl, whose rows have a prompt and its answers
    scratch: Path
    on_gpu: bool = False

    def rows(self, split: str = "train") -> list[dict[str, str]]:
        """As a peer needs them to see the tokens that we do."""
        rows = map(json.loads, (self.data / f"{split}.jsonl").read_text().splitlines())
        return [row | {"prompt": row["prompt"] + "\n"} for row in rows]


def peer_options(exercise: Exercise, options: dict[str, Any]) -> dict[str, Any]:
    import torch

    logging.disable(logging.WARNING)
    torch.set_num_threads(host.cpu_count())
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each shape, and a peer's batches have many
    quiet = {"report_to": "none", "disable_tqdm": True, "logging_strategy": "no", "save_strategy": "no"}
    place = {"output_dir": str(exercise.scratch / "peer"), "use_cpu": not exercise.on_gpu}
    return quiet | place | {"num_train_epochs": ROUNDS + 2} | options


def adapters() -> Any:
    from peft import LoraConfig

    return LoraConfig(task_type="CAUSAL_LM", r=RANK, lora_alpha=ALPHA, target_modules="all-linear")


def take_turns(trainer: Any, pipe: Connection) -> None:
    batches = len(trainer.get_train_dataloader())
    turns.wait_after(pipe, math.ceil(batches / trainer.args.gradient_accumulation_steps))
    trainer.train()


def trl(exercise: Exercise, pipe: Connection, **options: Any) -> None:
    import datasets
    from trl import SFTConfig, SFTTrainer

    datasets.disable_progress_bars()
    config, rows = SFTConfig(**peer_options(exercise, options)), datasets.Dataset.from_list(exercise.rows())
    take_turns(SFTTrainer(str(exercise.model), config, train_dataset=rows, peft_config=adapters()), pipe)


def trainer(
    exercise: Exercise, pipe: Connection, *, model_init_kwargs: dict[str, str], flatten: bool = False, **options: Any
) -> None:
    import transformers
    from peft import get_peft_model

    arguments = transformers.TrainingArguments(**peer_options(exercise, options))
    tokenizer, rows = transformers.AutoTokenizer.from_pretrained(exercise.model), []
    tokenizer.pad_token = tokenizer.eos_token
    for row in exercise.rows():
        prompt, completion = tokenizer.encode(row["prompt"]), tokenizer.encode(row["completion"] + tokenizer.eos_token)
        rows.append({"input_ids": prompt + completion, "labels": [-100] * len(prompt) + completion})
    model = transformers.AutoModelForCausalLM.from_pretrained(exercise.model, **model_init_kwargs)
    model.config.use_cache = False
    # Adapters in the model's own type spare a cast of every layer's input.
    model = get_peft_model(model, adapters(), autocast_adapter_dtype=False)
    collate = transformers.DataCollatorWithFlattening() if flatten else transformers.DataCollatorForSeq2Seq(tokenizer)
    take_turns(transformers.Trainer(model, arguments, collate, rows), pipe)


def _settings(exercise: Exercise, overrides: list[str]) -> Settings:
    common = [
        f"model.name={exercise.model}",
        f"data.source={exercise.data}",
        f"lora.rank={RANK}",
        f"lora.alpha={ALPHA}",
    ]
    common += [f"train.epochs={ROUNDS + 2}", "train.eval_epochs=0", "train.save_epochs=0", "train.save_minutes=0"]
    return load("lora", [*common, f"cluster.accelerator={'nvidia' if exercise.on_gpu else 'cpu'}", *overrides])


def contest(
    name: str, exercise: Exercise, overrides: list[str], peers: dict[str, turns.Trainer], *, tuned: bool
) -> dict[str, Any]:
    """A row of useful tokens a second, with peak memory. `tuned` peers also get our ranks' allocator and spinning."""
    settings, space = _settings(exercise, overrides), Workspace.at(exercise.scratch / "workspace")
    attempt = turns.new_attempt(space, name, settings)
    spec = JobSpec.load(attempt.spec)
    manifest = Manifest.load(space.root / spec.dataset / MANIFEST)
    counts, steps = manifest.details["splits"]["train"], math.ceil(manifest.splits["train"].samples / spec.global_batch)
    assert not counts["cut"] and not counts["dropped"], "the peers would do more work than we"
    variables = environment(settings.cluster)
    shared = {key: value for key, value in variables.items() if tuned and key.startswith(("MALLOC_", "GOMP_"))}
    peaks: dict[str, int] = {}

    def work(who: str, epoch: Callable[[], int]) -> int:
        peaks[who] = epoch()
        return counts["tokens"]

    with contextlib.ExitStack() as stack:
        works = {}
        for who, train in {"ours": functools.partial(turns.our_rank, attempt.path, steps), **peers}.items():
            epoch = stack.enter_context(turns.started(who, train, variables if who == "ours" else shared))
            works[who] = functools.partial(work, who, epoch)
        row = with_flops(compare(name, works.pop("ours"), works), attempt, counts["tokens"] / steps)
    print(f"{name:12} peak memory: {', '.join(f'{console.size(peak)} ({who})' for who, peak in peaks.items())}\n")
    return row | {"memory_bytes": peaks, "memory_ratio": peaks["ours"] / peaks[row["peer_name"]]}
