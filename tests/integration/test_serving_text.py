"""A language model's InferenceService, and what `verify` makes of servers that are right and wrong."""

import dataclasses
import json
import pkgutil
import shutil

import pytest
import torch
import yaml
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import tiny_models
from tests.support.model_servers import OpenAi
from tests.support.tuning import tuned
from trainlane import client
from trainlane.client import serving
from trainlane.tasks.causal_lm.serving import served
from trainlane.workspace import Workspace


@pytest.fixture(scope="module")
def space(tmp_path_factory):
    space = Workspace.at(tmp_path_factory.mktemp("served"))
    base = tiny_models.make(space.root / "base", chat_template=tiny_models.CHAT_TEMPLATE, initializer_range=0.2)
    settings = ["train.epochs=8", "train.batch_size=8", "lora.rank=12", "gate.metric=loss", "gate.name=counter"]
    tuned(space, base, tiny_models.counting(space.root / "rows"), *settings)
    return space


@pytest.fixture
def parts(space):
    base = AutoModelForCausalLM.from_pretrained(space.root / "base")
    return PeftModel.from_pretrained(base, space.run("run").model), AutoTokenizer.from_pretrained(
        space.run("run").model
    )


@pytest.fixture
def verify(space, monkeypatch):
    monkeypatch.setattr(serving, "ask", lambda name, *given: dataclasses.asdict(pkgutil.resolve_name(name)(*given)))

    def against(*parts, **options):
        with OpenAi(*parts, **options) as server:
            return client.verify("counter", f"{server.url}/v1/chat/completions", workspace=space.root)

    return against


def test_a_right_server_passes_also_with_one_route(verify, parts):
    assert dataclasses.astuple(verify(*parts))[:2] == (True, "same")
    assert verify(*parts, routes=["chat/completions"]).passed
    assert "clients must apply the chat template" in verify(*parts, routes=["completions"]).message


def test_rounding_passes_though_it_changes_answers(verify, parts):
    generator = torch.Generator().manual_seed(0)
    found = verify(
        *parts, logits_processor=[lambda _, scores: scores + 0.4 * torch.rand(scores.shape, generator=generator)]
    )
    assert (found.passed, found.cause) == (True, "rounding") and found.agreement < 1, found


def test_each_cause_is_told_apart(verify, parts):
    model, tokenizer = parts
    causes = {"stop": verify(model, tokenizer, min_new_tokens=32)}
    tokenizer.chat_template = tiny_models.CHAT_TEMPLATE.replace("<assistant>", "<tnatsissa>")
    causes["template"] = verify(model, tokenizer)
    tokenizer.add_tokens(["Count"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    causes["tokenizer"] = verify(model, tokenizer)
    assert {cause: (found.passed, found.cause) for cause, found in causes.items()} == {c: (False, c) for c in causes}


def test_the_base_model_and_another_are_told_apart(verify, parts):
    model, tokenizer = parts
    with model.disable_adapter():
        assert "answers as the base model does" in verify(model, tokenizer).message
    for name, weight in model.named_parameters():
        weight.data *= 0.5 if "lora_B" in name else 1
    found = verify(model, tokenizer)
    assert (found.passed, found.cause) == (False, "model") and "One answer starts" in found.message


def test_the_adapter_gets_the_services_name_and_its_base_is_mounted(space):
    given = ["cluster.accelerator=nvidia", "cluster.procs_per_node=2", "cluster.volume=work"]
    predictor = yaml.safe_load(client.deploy("counter", given, workspace=space.root))["spec"]["predictor"]
    model, wanted = predictor["model"], ["--lora-modules=counter=/mnt/adapter", "--served-model-name=counter-base"]
    assert {*wanted, "--max-lora-rank=16", "--tensor-parallel-size=2", "--tokenizer=/mnt/adapter"} <= {*model["args"]}
    mounts = {mount["mountPath"]: mount["subPath"] for mount in model["volumeMounts"]}
    assert mounts == {"/mnt/models": "base", "/mnt/adapter": "models/counter/v0001"} and "storageUri" not in model
    assert len(predictor["volumes"]) == 1 and model["resources"]["limits"]["nvidia.com/gpu"] == "2"


def test_an_adapter_with_embeddings_is_served_only_merged(space, tmp_path):
    folder = shutil.copytree(space.run("run").model, tmp_path / "model")
    config = json.loads((folder / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(json.dumps(config | {"trainable_token_indices": [3]}))
    assert "lora.merge=true" in served(folder).obstacle
    (folder / "merged").mkdir()
    assert dataclasses.astuple(served(folder))[:5] == ("vLLM", "merged", False, [], "")


def test_a_model_tuned_on_preferences_is_asked_its_prompts_alone(space, verify, tmp_path):
    pairs = [{"prompt": f"Count {n}", "chosen": "one two", "rejected": "ten"} for n in range(20)]
    rows = tiny_models.write_rows(tmp_path / "pairs.jsonl", pairs)
    folder = tuned(space, space.root / "base", rows, "task=dpo", "train.max_steps=2", name="dpo").run.model
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(space.root / "base"), folder)
    with OpenAi(model, AutoTokenizer.from_pretrained(folder)) as server:
        assert client.verify("dpo", server.url, workspace=space.root).passed
    assert server.prompts and not any("one two" in prompt for prompt in server.prompts)
