"""An evaluation's generation beside a loop over `generate`: SmolLM2-135M on problems of GSM8K, in fp32 on the CPU."""

import functools
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.compare import ROUNDS, compare
from benchmarks.lora import gsm8k
from trainlane import host
from trainlane.data.shards.reader import SplitReader
from trainlane.settings import load
from trainlane.stages import download, shard
from trainlane.stages.locate import locate
from trainlane.tasks.base import Context
from trainlane.tasks.causal_lm.task import CausalLanguageModelling
from trainlane.workspace import Workspace


@torch.no_grad()
def generate(scratch: Path, problems: int = 24, new_tokens: int = 48, rounds: int = ROUNDS) -> dict[str, Any]:
    """The rates are of generated tokens. Our time includes reading the shards, the self-check and the scoring."""
    torch.set_num_threads(host.cpu_count())
    exercise, workspace = gsm8k(scratch, held_out=problems), Workspace.at(scratch)
    given = [f"model.name={exercise.model}", f"data.source={exercise.data}", f"eval.max_new_tokens={new_tokens}"]
    settings = locate(load("lora", [*given, "eval.metrics=last_number"]), workspace, [scratch])
    dataset = shard.make_dataset(settings, workspace, download.fetch_all(settings, workspace))
    task = CausalLanguageModelling(Context(settings, dataset.manifest, exercise.model))
    network = task.baseline().float().eval()
    stock = AutoModelForCausalLM.from_pretrained(exercise.model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(exercise.model)
    batched, looped = dict[str, str](), dict[str, str]()
    answer = functools.partial(task.answer, network, SplitReader(dataset.path, "eval"), lambda done, total: None)

    def tokens(answers: dict[str, str]) -> int:
        return sum(map(len, tokenizer(list(answers.values())).input_ids))

    def ours() -> int:
        batched.update((row["prompt"], row["output"]) for row in answer())
        return tokens(batched)

    def loop() -> int:
        for prompt in batched:
            inputs = tokenizer(prompt, return_tensors="pt")
            made = stock.generate(**inputs, max_new_tokens=new_tokens, pad_token_id=tokenizer.eos_token_id)
            looped[prompt] = tokenizer.decode(made[0, inputs.input_ids.shape[1] :]).removesuffix(tokenizer.eos_token)
        return tokens(looped)

    row = compare("generate", ours, {"generate, one by one": loop}, rounds=rounds)
    if differing := sum(batched[prompt] != looped[prompt] for prompt in batched):
        sys.exit(f"{differing} of the {problems} answers differ from those of the loop.")
    print(f"{'generate':12} all {len(batched)} answers are the same\n")
    return row
