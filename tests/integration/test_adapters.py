"""Continuing from an adapter."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests.support import architectures, stock, tiny_models
from tests.support.tuning import trained_logits, tuned

STILL = ["train.max_steps=1", "train.learning_rate=1e-12"]


@pytest.fixture
def rows(tmp_path):
    return tiny_models.counting(tmp_path / "rows", 12)


@pytest.fixture
def base(tmp_path):
    return tiny_models.make(tmp_path / "base")


def test_a_run_starts_where_a_published_model_ended_and_its_card_says_so(space, base, rows, tmp_path):
    publish = ["gate.metric=loss", "gate.name=counter", "gate.no_worse=false"]
    first = tuned(space, base, rows, "lora.rank=4", "lora.alpha=32", "train.max_steps=3", *publish, name="first")
    second = tuned(space, base, rows, "model.adapter=counter", *STILL, name="second")
    assert torch.allclose(trained_logits(second), trained_logits(first), atol=1e-5)
    third = tuned(
        space, base, rows, "model.adapter=second", "train.max_steps=3", "lora.merge=true", *publish, name="third"
    )
    assert third.result.evaluation["loss"] < first.result.evaluation["loss"]
    for model in (stock.adapted(third.run.model), stock.published(third.run.model / "merged")):
        assert torch.allclose(stock.logits(model), trained_logits(third), atol=1e-4)
    card = (space.models / "counter/v0002/README.md").read_text()
    assert "Continued from | `runs/second/model`" in card and "continued from `models/counter/v0001`" in card
    assert "rank: 4" in card

    def refusal(*overrides, name="refused", base=base):
        return tuned(space, base, rows, *STILL, *overrides, name=name, code=2).said("error")

    assert "the adapter (model.adapter is now models/counter/v0002)" in refusal("model.adapter=counter", name="second")
    assert "lora.rank is 16, but the adapter" in refusal("model.adapter=first", "lora.rank=16")
    assert "needs model.new_tokens=[]" in refusal("model.adapter=first", "model.new_tokens=<X>")
    assert "is a whole model" in refusal(f"model.adapter={base}")
    assert "no run 'frist'" in refusal("model.adapter=frist")
    other = tiny_models.make(tmp_path / "other", initializer_range=0.1)
    assert "trained on another base model" in refusal("model.adapter=first", base=other)


def test_an_adapter_from_stock_peft_is_continued_or_refused(space, base, rows, tmp_path):
    def saved(name, base=base, **options):
        config = LoraConfig(target_modules=["q_proj", "up_proj"], r=3, init_lora_weights=False, **options)
        model = get_peft_model(stock.published(base), config)
        model.save_pretrained(tmp_path / name)
        return model.eval()

    model = saved("plain", use_rslora=True, rank_pattern={"up_proj": 5})
    ran = tuned(
        space, base, rows, f"model.adapter={tmp_path}/plain", *STILL, "train.parallelism=fsdp", "cluster.nodes=2"
    )
    assert torch.allclose(stock.logits(stock.adapted(ran.run.model)), stock.logits(model), atol=1e-5)
    assert json.loads((ran.run.model / "adapter_config.json").read_text())["use_rslora"]
    saved("dora", use_dora=True)
    saved("deeper", tiny_models.make(tmp_path / "three-layers", num_hidden_layers=3))
    for name, message in (("dora", "only plain LoRA"), ("deeper", "does not fit this base model")):
        refused = tuned(space, base, rows, f"model.adapter={tmp_path}/{name}", *STILL, name=name, code=None)
        assert refused.code and message in refused.said("error")


def test_an_adapter_of_a_mixture_of_experts_is_continued_again_and_again(space, rows, tmp_path):
    base = architectures.make(tmp_path / "base", "qwen2_moe")
    first = tuned(space, base, rows, "train.max_steps=2", name="first")
    second = tuned(space, base, rows, "model.adapter=first", "train.max_steps=2", "lora.dropout=0.1", name="second")
    third = tuned(space, base, rows, "model.adapter=second", *STILL, "lora.merge=true", name="third")
    assert second.result.evaluation["loss"] < first.result.evaluation["loss"]
    for model in (
        *(stock.adapted(ran.run.model) for ran in (second, third)),
        stock.published(third.run.model / "merged"),
    ):
        assert torch.allclose(stock.logits(model), trained_logits(second), atol=1e-4)
