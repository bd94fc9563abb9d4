"""A tiny random model of each architecture is trained and exported by the task, and judged by the stock libraries.

A sample runs by default. `make test-sweeps` runs all, and prints the totals.
"""

import os
from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from peft import AutoPeftModelForCausalLM

from tests.support import architectures, ranks, stock, tiny_models
from tests.support.tuning import assert_packed_equals_unpacked, tuned
from trainlane import console
from trainlane.data.shards.format import MANIFEST, Manifest
from trainlane.data.shards.reader import SplitReader
from trainlane.settings import load
from trainlane.tasks.base import Context
from trainlane.tasks.causal_lm import models
from trainlane.tasks.causal_lm.task import CausalLanguageModelling
from trainlane.workspace.records import JobSpec

FAMILIES = {
    "dense": "apertus arcee bitnet bloom codegen cohere cohere2 ctrl diffllama ernie4_5 exaone4 falcon gemma gemma2 "
    "gemma3_text gemma3n_text gemma4_text glm glm4 gpt2 gpt_bigcode gpt_neo gpt_neox gptj granite helium llama "
    "minicpm3 ministral3 mistral modernbert-decoder mpt nemotron olmo olmo2 olmo3 openai-gpt opt persimmon phi phi3 "
    "qwen2 qwen3 seed_oss smollm3 stablelm starcoder2 xglm",
    "experts": "afmoe dbrx deepseek_v2 deepseek_v3 deepseek_v32 deepseek_v4 dots1 ernie4_5_moe flex_olmo glm4_moe "
    "gpt_oss granitemoe granitemoeshared hunyuan_v1_moe jetmoe llama4_text longcat_flash minimax_m2 mixtral olmoe "
    "phimoe qwen2_moe qwen3_moe",
    "hybrid or recurrent": "bamba falcon_h1 falcon_mamba granitemoehybrid jamba kimi_linear lfm2 lfm2_moe mamba mamba2 "
    "minimax nemotron_h olmo_hybrid qwen3_next recurrent_gemma rwkv",
    "multimodal": "fuyu gemma3 gemma4 glm4v idefics3 llama4 llava mistral3 mllama phi4_multimodal qwen2_5_vl "
    "qwen2_vl qwen3_5 qwen3_5_moe qwen3_vl qwen3_vl_moe",
}
FAMILY = {kind: family for family, kinds in FAMILIES.items() for kind in kinds.split()}
REFUSED = {
    "bart": "not a causal language model",
    "bert": "not a causal language model",
    "blip-2": "cannot be trained on text alone",
    "cpmant": "tokens attend to those after them",
    "idefics": "cannot be trained on text alone",
    "kosmos-2": "cannot be trained on text alone",
    "paligemma": "tokens attend to those after them",
    "xlnet": "tokens attend to those after them",
}
SAMPLE = ["falcon_h1", "gpt_oss", "granitemoe", "mistral3", "mixtral", "qwen3_5", "qwen3_moe", "blip-2", "xlnet"]
IS_ALL = os.environ.get("TRAINLANE_SWEEP") == "all"


@pytest.fixture(scope="module")
def totals(request):
    counts = Counter()
    yield counts
    with request.config.pluginmanager.getplugin("capturemanager").global_and_fixture_disabled():
        for name, count in sorted(counts.items()) if IS_ALL else ():
            print(f"\n{name}: {count}", end="")


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return tiny_models.counting(tmp_path_factory.mktemp("rows"), 4)


@pytest.fixture(scope="module")
def exports(totals):
    """At the end, transformers 4 loads them all in one process, where it is at hand."""
    made = {}
    yield made
    if not stock.OLDER:
        return
    folders = [path for base, folder, *_ in made.values() for path in (base, folder, folder / "merged")]
    found, faults = iter(stock.under_version_4(*folders)), []
    for kind, (base, folder, ours, said) in made.items():
        (before, _), adapter, merged = next(found), next(found), next(found)
        if not is_close(before, stock.logits(stock.published(base))):
            totals["version 4 lacks or misreads the base"] += 1
            continue
        for name, (logits, tokens) in (("the adapter", adapter), ("merged/", merged)):
            if is_close(logits, ours) and tokens == stock.tokens(folder):
                totals[f"version 4 agrees on {name}"] += 1
            elif name == "the adapter" and any("need transformers 5" in event.text for event in said):
                totals["the adapter is said to need version 5"] += 1
            else:
                faults.append(f"{kind}, {name}: {logits!s:.200}")
    assert not faults, "\n".join(faults)


def task_and_batch(space, base, rows):
    settings = load("lora", [f"model.name={base}", f"data.source={rows}", "data.max_seq_length=48", "lora.merge=true"])
    dataset = space.root / JobSpec.load(ranks.new_attempt(space, "run", settings).spec).dataset
    context = Context(settings, Manifest.load(dataset / MANIFEST), base, torch.device("cpu"), torch.float32)
    task = CausalLanguageModelling(context)
    return task, task.collate(SplitReader(dataset, "train").read(np.arange(1)), None)


def is_close(found, wanted):
    return torch.is_tensor(found) and bool((found - wanted).norm() < 1e-4 * wanted.norm())


@pytest.mark.parametrize("kind", [kind for kind in FAMILY if IS_ALL or kind in SAMPLE])
def test_it_trains_and_its_exports_give_the_same_logits(space, tmp_path, rows, totals, exports, kind):
    base = architectures.make(tmp_path / "base", kind)
    assert models.check(base, []) == []
    task, batch = task_and_batch(space, base, rows)
    torch.manual_seed(0)
    network, losses = task.build().train(), []
    weights = {name: weight for name, weight in network.named_parameters() if weight.requires_grad}
    optimizer = torch.optim.Adam(weights.values(), 2e-3)
    for _ in range(8):
        loss, count = task.loss(network, batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item() / count)
    assert losses[-1] < losses[0] - 0.02
    assert not [name for name, weight in weights.items() if not weight.any()], "these adapters learn nothing"

    packs, folder = network.eval().packs, space.run("run").model
    assert len(network.generate([[5, 6, 7], [8, 9]], [], 2)[1]) == 2
    network._set_packs(False)
    ours = stock.logits(network.model)
    assert is_close(stock.logits(network.model, 9), ours[:, :9])  # no token sees those after it
    folder.mkdir()
    said = []
    with console.sent_to(said.append):
        task.export(network, {name: weight.detach() for name, weight in weights.items()}, folder)
    adapted = stock.adapted(folder)
    for model in (adapted, stock.published(folder / "merged"), task.load(folder).model):
        assert is_close(stock.logits(model), ours)
    if FAMILY[kind] == "multimodal" and type(adapted.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        assert is_close(stock.logits(AutoPeftModelForCausalLM.from_pretrained(folder)), ours)
    for name, weight in adapted.named_parameters():
        weight.requires_grad_(".lora_" in name)
    assert assert_packed_equals_unpacked(adapted).packs == packs

    exports[kind] = base, folder, ours, said
    totals.update([f"{FAMILY[kind]}, trained", *[f"{FAMILY[kind]}, in packs"] * packs])


@pytest.mark.parametrize("kind", [kind for kind in REFUSED if IS_ALL or kind in SAMPLE])
def test_it_is_refused_in_planning(space, tmp_path, rows, totals, kind):
    architectures.config_of(kind).save_pretrained(tmp_path / "base")
    ran = tuned(space, tmp_path / "base", rows, "data.max_seq_length=32", code=2)
    assert not ran.last_step and REFUSED[kind] in ran.said("error")
    totals["refused"] += 1
