"""A node's memory in loading, saving and exporting."""

import functools
import json
import pkgutil
import threading
import weakref

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, LlamaConfig

from tests.support import fake_rank, ranks, tiny_models
from trainlane import client, host
from trainlane.settings import load
from trainlane.stages import sizing
from trainlane.tasks import host_memory

GIB = 1 << 30
OF_PROCESS = 4 * GIB  # for Python, CUDA's libraries and NCCL, which is generous
# As Meta publishes Llama 3.1: nodes of 8 GPUs, parameters, and the width, the MLP's width, the layers and the heads.
LLAMAS = {"8B": (1, 8_030_261_248, 4096, 14336, 32, 32), "70B": (4, 70_553_706_496, 8192, 28672, 80, 64)}


def pod_memory(manifest):
    (limit,) = {
        container["resources"]["limits"]["memory"]
        for replica in yaml.safe_load(manifest)["spec"]["pytorchReplicaSpecs"].values()
        for container in replica["template"]["spec"]["containers"]
    }
    return int(limit.removesuffix("Gi")) * GIB


@pytest.mark.parametrize("llama", LLAMAS)
def test_a_large_full_fine_tune_steps_saves_and_exports_within_its_pod(space, tmp_path, monkeypatch, llama):
    nodes, parameters, width, inner, layers, heads = LLAMAS[llama]
    base = tiny_models.make(tmp_path / "base")
    shape = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": 128256}
    config = LlamaConfig(**shape, num_attention_heads=heads, num_key_value_heads=8, dtype="bfloat16")
    config.save_pretrained(base)
    rows = tiny_models.counting(tmp_path / "rows")
    settings = [f"model.name={base}", "model.method=full", f"data.source={rows}", "data.max_seq_length=48"]
    settings += ["train.parallelism=fsdp", "train.precision=bf16", "train.batch_size=1", "train.max_steps=1"]
    settings += [f"cluster.nodes={nodes}", "cluster.procs_per_node=8", "cluster.accelerator=nvidia"]
    settings += ["cluster.launcher=pytorchjob", "cluster.image=trainlane", "cluster.volume=work"]
    monkeypatch.setattr(sizing, "ask", lambda question, *given: pkgutil.resolve_name(question)(*given))
    pod = pod_memory(client.render("lora", settings, workspace=space.root))

    attempt = ranks.new_attempt(space, "run", load("lora", settings))
    (process,) = ranks.fork(attempt.path, 1, functools.partial(fake_rank.train, 8 * nodes, pod))
    process.join()
    assert process.exitcode == 0, attempt.log(0).read_text()
    found = json.loads((attempt.path / "host.json").read_text())
    print(found, pod / GIB)
    state, largest = 12 * parameters // (8 * nodes), 4 * 128256 * width
    assert found["step"] == 1 and found["written"] == {"checkpoint": pytest.approx(state), "model": 2 * parameters}
    saving, exporting = found["peaks"]["saving"], found["peaks"]["exporting"]
    assert 8 * (max(found["peaks"].values()) + OF_PROCESS) < pod
    assert 0 < 8 * saving <= host_memory.for_saving(state, 8, pod, on_host=False, largest=largest // (8 * nodes))
    assert largest < exporting <= host_memory.for_exporting(2 * parameters, 2 * parameters // layers, largest)


def noting_what_outlives_training(attempt, rank):
    from trainlane.training.loop import Loop
    from trainlane.training.stages import Stages

    run, train, references = Loop.run, Stages.train, {}

    def noting(self):
        run(self)
        state = self._state
        kept = {"wrapper": state.parallel._wrapped, "optimizer": state.optimizer, "checkpoints": state.checkpoints}
        kept |= dict(state.parallel.model.named_modules()) | dict(state.parallel.model.named_parameters())
        references.update({name: weakref.ref(value) for name, value in kept.items()})

    def checked(self):
        outcome = train(self)
        assert references and not [name for name, reference in references.items() if reference() is not None]
        assert not [thread for thread in threading.enumerate() if thread.name.startswith("checkpoint")]
        return outcome

    Loop.run, Stages.train = noting, checked


def short_of_memory(attempt, rank):
    noting_what_outlives_training(attempt, rank)
    host_memory.SAVE_PIECE = host_memory.EXPORT_PIECE = 100_000
    if rank == 1:
        host.memory_limit = lambda: 1


@pytest.fixture
def tune(space, tmp_path):
    base = tiny_models.make(tmp_path / "base", dtype="bfloat16", tie_word_embeddings=True)
    rows = tiny_models.counting(tmp_path / "rows")
    common = [f"model.name={base}", f"data.source={rows}", "data.max_seq_length=48", "model.method=full"]
    common += ["train.schedule=constant", "train.warmup=0", "train.learning_rate=1e-2", "train.batch_size=1"]
    return lambda name, *overrides, **options: ranks.job(space, name, *common, *overrides, recipe="lora", **options)


def exported(ran):
    assert ran.outcome.finished
    return AutoModelForCausalLM.from_pretrained(ran.attempt.run.model, dtype="auto").state_dict()


def test_a_run_that_saves_and_exports_in_pieces_continues_to_the_same_model(tune):
    sharded = ["train.parallelism=fsdp", "train.precision=bf16"]
    roomy = tune("roomy", *sharded, "train.max_steps=2", ranks=2)
    for steps in (1, 2):
        short = tune("short", *sharded, f"train.max_steps={steps}", ranks=2, hook=short_of_memory)
    torch.testing.assert_close(exported(short), exported(roomy), rtol=0, atol=0)
    assert {weight.dtype for weight in exported(short).values()} == {torch.bfloat16}
    assert "continuing from step 1" in short.log
    assert "training waits for each save" in short.log and "training waits" not in roomy.log
    assert (short.attempt.run.checkpoint(2) / "__1_2.distcp").exists()
    assert "model.safetensors.index.json" in short.outcome.model_files
    assert [name for name in roomy.outcome.model_files if "safetensors" in name] == ["model.safetensors"]


def test_a_run_in_fp32_is_not_rounded_to_its_base_and_leaves_nothing_in_memory(tune):
    weights = exported(tune("run", "train.max_steps=1", hook=noting_what_outlives_training))
    assert not torch.equal(weights["lm_head.weight"], weights["lm_head.weight"].bfloat16().float())
    assert {weight.dtype for weight in weights.values()} == {torch.float32}
