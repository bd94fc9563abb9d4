"""`trainlane estimate`, and what `plan` and `render` do with it."""

import json
import pkgutil
import re

import huggingface_hub.constants
import pytest
import torch
import yaml

from tests.support import architectures, tiny_models
from tests.support.hub import Hub
from trainlane import client, console
from trainlane.cli.main import app
from trainlane.errors import InputError
from trainlane.launch import registry
from trainlane.launch.base import for_cluster
from trainlane.settings import load
from trainlane.stages import plan, sizing
from trainlane.tasks.causal_lm import footprint, models
from trainlane.tasks.causal_lm.network import Network
from trainlane.workspace.records import Plan

GIB = 1 << 30
LLAMA_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "dtype": "bfloat16",
}
GPUS = ["cluster.accelerator=nvidia", "cluster.procs_per_node=8", "data.max_seq_length=4096", "train.batch_size=2"]
FSDP = ["train.parallelism=fsdp", "train.gradient_checkpointing=true"]


@pytest.fixture(autouse=True)
def asked(monkeypatch):
    """Answers in this process, which has torch already, and lists the questions."""
    questions = []

    def ask(question, *arguments):
        questions.append(question)
        return json.loads(json.dumps(pkgutil.resolve_name(question)(*arguments)))

    monkeypatch.setattr(sizing, "ask", ask)
    return questions


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    (folder / "config.json").write_text(json.dumps(LLAMA_8B))
    return [f"model.name={folder}", *GPUS]


@pytest.fixture
def planned(space, monkeypatch):
    """Plans as a cluster's pod would, without asking the cluster. Gives the settings and what was said."""
    monkeypatch.setattr(registry, "resolve", lambda settings, run: for_cluster(settings, quiet=True))

    def planned(recipe, *overrides):
        events = []
        with console.sent_to(events.append):
            plan.plan_run(space, recipe, "\n".join(["cluster.launcher=pytorchjob", *overrides]), "run", {})
        return Plan.load(space.run("run").plan).settings, "\n".join(f"{e.kind}: {e.text}" for e in events)

    return planned


def test_a_configuration_is_enough_and_nothing_is_written(llama, tmp_path, capsys):
    adapters = "lora.target_modules=q_proj,k_proj,v_proj,o_proj"
    settings = [*llama, *FSDP, adapters, "cluster.nodes=2", "cluster.gpu_memory=80Gi", "data.source="]
    app(["estimate", "lora", *settings, "--workspace", str(tmp_path / "space"), "--json"], standalone_mode=False)
    found = json.loads(capsys.readouterr().out)
    assert not (tmp_path / "space").exists()
    assert found["parameters"] - found["trainable_parameters"] == 8_030_261_248  # as Meta publishes it
    assert found["trainable_parameters"] == 32 * 8 * (2 * (4096 + 4096) + 2 * (4096 + 1024))
    assert found["fits"] and found["shard_bytes"] is None and sum(found["gpu_parts"].values()) == found["gpu_bytes"]
    # From a whole step with fake tensors, which have no CUDA context.
    assert found["gpu_bytes"] == pytest.approx(9.6 * GIB, rel=0.15)
    assert found["sent_bytes"] == pytest.approx(30e9, rel=0.02)
    faster = found["faster"]
    assert set(faster["overrides"]) == {"train.parallelism=ddp", "train.gradient_checkpointing=false"}
    assert faster["gpu_bytes"] == pytest.approx(55 * GIB, rel=0.15)
    assert faster["sent_bytes"] == 4 * found["trainable_parameters"]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (["cluster.gpu_memory=50Gi", "train.accumulation_steps=2"], "train.batch_size=1"),
        (["cluster.gpu_memory=30Gi"], "train.gradient_checkpointing=true"),
        (["cluster.gpu_memory=16Gi", "cluster.procs_per_node=1", "cluster.launcher=local"], "model.method=qlora"),
        (["cluster.gpu_memory=80Gi", "model.method=full"], "train.parallelism=fsdp"),
        (["cluster.gpu_memory=24Gi", "model.method=full", *FSDP], "cluster.nodes=2"),
        (["cluster.memory=20Gi"], "cluster.memory=128Gi"),
    ],
)
def test_the_change_that_is_named_fits_as_typed(llama, given, expected):
    found = client.estimate("lora", [*llama, *given])
    assert not found.fits and expected in found.fix.overrides
    changed = client.estimate("lora", [*llama, *given, *found.fix.overrides])
    assert changed.fits and (changed.gpu_bytes, changed.global_batch) == (found.fix.gpu_bytes, found.global_batch)


def test_a_resnets_micro_batch_shrinks_at_the_same_global_batch():
    settings = ["cluster.accelerator=nvidia", "cluster.gpu_memory=4Gi", "train.batch_size=128"]
    found = client.estimate("imagenet-resnet50", settings)
    assert found.parameters == 25_557_032  # as torchvision publishes it
    changed = client.estimate("imagenet-resnet50", [*settings, *found.fix.overrides])
    assert changed.fits and (changed.micro_batch, changed.global_batch) == (32, found.global_batch)
    assert client.estimate("imagenet-resnet50", [*settings, "cluster.gpu_memory=1Gi"]).fix is None


@pytest.mark.parametrize(("kind", "method"), [("llama", "lora"), ("gpt2", "full"), ("qwen3_moe", "lora")])
def test_activations_are_what_a_real_pass_keeps(kind, method, tmp_path):
    folder = architectures.make(tmp_path, kind)
    settings = load("lora", [f"model.name={folder}", f"model.method={method}", "data.max_seq_length=128"])
    model = models.load(folder, trusted=False).train()
    model = model.requires_grad_(True) if method == "full" else models.with_adapters(model, settings.lora)
    core = Network(model, 128).core
    core.enable_input_require_grads()
    weights, kept = {weight.untyped_storage().data_ptr() for weight in core.parameters()}, {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda _: None):
        core.base_model(torch.randint(300, (5, 128)), use_cache=False)
    real = sum(storage.nbytes() for address, storage in kept.items() if address not in weights)
    found = footprint.footprint(settings, folder, 5, torch.float32)
    assert found.activations == pytest.approx(real, rel=0.05) and not found.notes


def test_plan_refuses_before_any_weights_are_fetched(planned, space, monkeypatch):
    with Hub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        hub.push("org/large", {"config.json": json.dumps(LLAMA_8B).encode(), "model.safetensors": b"weights"})
        settings = ["model.name=org/large", *GPUS, "cluster.gpu_memory=30Gi"]
        assert not client.estimate("lora", settings, workspace=space.root).fits
        with pytest.raises(InputError, match=r"cheapest change that fits: train\.gradient_checkpointing=true "):
            planned("lora", *settings)
        assert set(hub.sent) == {"config.json"} and not space.run("run").plan.exists()
        assert "A faster layout fits too: train.parallelism=ddp " in planned("lora", *settings, *FSDP)[1]


def test_plan_and_render_size_a_node_alike(planned, llama):
    settings = [*llama, *FSDP, "model.method=full", "train.cpu_offload=true"]
    memory = planned("lora", *settings)[0]["cluster"]["memory"]
    assert memory > 16 * 8_030_261_248 and memory >= client.estimate("lora", settings).host_bytes
    pod = yaml.safe_load(client.render("lora", settings))["spec"]["pytorchReplicaSpecs"]["Master"]["template"]
    assert pod["spec"]["containers"][0]["resources"]["limits"]["memory"] == f"{memory // GIB}Gi"
    assert f"--mem={memory >> 20}M\n" in client.render("lora", [*settings, "cluster.launcher=slurm"])
    theirs = client.render("lora", [*settings, "cluster.launcher=slurm", "slurm.options=[--mem-per-gpu=60G]"])
    assert "--mem=" not in theirs

    stored, said = planned("lora", *settings, "cluster.memory=64Gi")
    assert stored["cluster"]["memory"] == 64 * GIB
    assert re.search(r"warning: A node would need about 1\d\d\.\d GiB, and cluster.memory is 64.0 GiB", said)


def test_ordinary_runs_are_planned_without_an_estimate(planned, llama, asked, tmp_path):
    tiny = f"model.name={tiny_models.make(tmp_path / 'tiny')}"
    for settings in (["quickstart"], ["lora", tiny, "data.max_seq_length=64"], ["lora", *llama]):
        assert planned(*settings)[0]["cluster"]["memory"] is None
    planned("lora", *llama, "model.method=full", "cluster.launcher=local")
    assert not asked


def test_own_code_cannot_be_estimated_and_still_runs(planned, tmp_path):
    (script := tmp_path / "train.py").touch()
    with pytest.raises(InputError, match="only your own task or script knows its model"):
        client.estimate("quickstart", [f"train.script={script}"])
    said = planned("quickstart", f"train.script={script}", "cluster.gpu_memory=1Gi")[1]
    assert "warning: memory is neither checked nor sized" in said
