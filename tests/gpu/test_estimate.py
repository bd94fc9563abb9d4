"""`trainlane estimate` beside what torch's allocator saw."""

import re

import pytest

from benchmarks.kit import ACCELERATOR, ON_GPU
from tests.gpu import hooks, jobs
from tests.support import tiny_models
from trainlane import client

# On a GPU, large enough for the tensors to outweigh cuBLAS's workspace.
_SHAPE = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 4, "head_dim": 256} if ON_GPU else {}
_CASES = {"lora": [], "full": ["model.method=full", "train.parallelism=fsdp", "train.gradient_checkpointing=true"]}


@pytest.mark.parametrize("case", _CASES if ON_GPU else ["lora"])
def test_the_estimate_is_near_the_allocators_peak(space, tmp_path, case, record_property):
    model, rows = tiny_models.make(tmp_path / "model", **_SHAPE), tiny_models.counting(tmp_path / "rows", 4000)
    settings = [f"model.name={model}", f"data.source={rows}", "data.max_seq_length=256", "train.max_steps=2"]
    settings += [f"train.batch_size={32 if ON_GPU else 1}", "train.eval_epochs=0", *_CASES[case]]
    job = jobs.train(space, case, "lora", *settings, hook=hooks.showing_peaks)
    allocated, reserved = map(int, re.findall(r"peak: (\d+) allocated, (\d+) reserved", job.log)[-1])
    found = client.estimate("lora", [*settings, f"cluster.accelerator={ACCELERATOR}"], workspace=space.root)
    tensors = found.gpu_bytes - found.gpu_parts["runtime"] - found.gpu_parts["fragmentation"]
    record_property("bytes", {"allocated": allocated, "reserved": reserved, "estimate": found.gpu_parts})
    assert reserved <= found.gpu_bytes
    assert tensors == pytest.approx(allocated, rel=0.2) if ON_GPU else allocated == 0 < tensors
