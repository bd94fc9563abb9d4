"""`trainlane estimate` beside the peak memory of real runs on two CPU ranks, and its time for a 70B model."""

import contextlib
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import psutil

from benchmarks import photo_set
from trainlane import client, host

_RUN = ["cluster.nodes=1", "cluster.procs_per_node=2", "cluster.accelerator=cpu", "train.max_steps=3"]
_RUN += ["train.save_steps=2", "train.eval_epochs=0", "train.compile=false", "data.max_eval_samples=4"]
_LLAMA_70B = {
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "dtype": "bfloat16",
}


def _peaks(pid: int) -> dict[int, tuple[bool, int]]:
    """For each process of a node, whether it is a rank, and its peak resident memory."""
    found = {}
    for process in host.family(pid):
        with contextlib.suppress(psutil.Error, OSError):
            variables = process.environ()
            peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            if peak and "PET_NODE_RANK" in variables:
                found[process.pid] = "LOCAL_RANK" in variables, int(peak[1]) << 10
    return found


def measure(arguments: list[str], workspace: Path) -> int:
    """The highest peak of any rank in a whole run."""
    command = [sys.executable, "-m", "trainlane", "run", *arguments, "--workspace", str(workspace)]
    peaks: dict[int, tuple[bool, int]] = {}
    with (log := workspace / "run.log").open("w") as output:
        run = subprocess.Popen(command, stdout=output, stderr=output)
        while run.poll() is None:
            peaks |= _peaks(run.pid)
            time.sleep(0.2)
    if run.returncode:
        raise RuntimeError(log.read_text()[-2000:])
    return max(peak for is_rank, peak in peaks.values() if is_rank)


def _cases(scratch: Path) -> dict[str, list[str]]:
    photos = photo_set.class_folders(scratch / "photos", photo_set.tinted(80, 4), "jpg")
    resnet = ["imagenet-resnet50", f"data.source={photos}", "train.batch_size=8", "train.global_batch_size=16"]
    text = ["lora", f"model.name={os.environ.get('TRAINLANE_SMOLLM', 'HuggingFaceTB/SmolLM2-135M')}"]
    text += ["data.max_seq_length=256"]
    models = {"ResNet-50": [*resnet, "train.learning_rate=0.01"], "LoRA": text, "full": [*text, "model.method=full"]}
    return {
        f"{name}, {parallelism}": [*arguments, *_RUN, f"train.parallelism={parallelism}"]
        for name, arguments in models.items()
        for parallelism in ("ddp", "fsdp")
    }


def _seconds_for_70b(scratch: Path) -> float:
    (folder := scratch / "70b").mkdir()
    (folder / "config.json").write_text(json.dumps(_LLAMA_70B))
    settings = [f"model.name={folder}", "model.method=full", "cluster.nodes=4", "cluster.gpu_memory=80Gi"]
    began = time.perf_counter()
    client.estimate("llama-lora-roce", settings, workspace=scratch)
    return time.perf_counter() - began


def estimate(scratch: Path) -> dict[str, Any]:
    """In bytes, so the best ratio is 1. The row's own figures are those of the case that is furthest from it."""
    cases = {}
    for name, (recipe, *overrides) in _cases(scratch).items():
        ours = client.estimate(recipe, overrides, workspace=scratch).gpu_bytes
        peak = measure([recipe, *overrides], scratch)
        cases[name] = {"ours": ours, "peer": peak, "ratio": ours / peak}
        print(
            f"estimate     {name:40} {ours / 1e6:7,.0f} MB, measured {peak / 1e6:,.0f}: {ours / peak:.2f}", flush=True
        )
    seconds = _seconds_for_70b(scratch)
    print(f"estimate     70B answered in {seconds:.1f} s\n")
    worst = max(cases, key=lambda name: abs(cases[name]["ratio"] - 1))
    measured = f"the measured peak of {worst}"
    return {"name": "estimate", **cases[worst], "peer_name": measured, "cases": cases, "seconds_for_70b": seconds}
