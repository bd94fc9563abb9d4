"""Mixtures of experts, hybrids and multimodal models; untrained tokens; exports for stock loaders."""

import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from tests.support import architectures, stock, tiny_models
from tests.support.ranks import job, largest_difference
from tests.support.tuning import trained_logits, tuned

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
ANSWERS = {"hours?": "9 to 5", "refund?": "<ESCALATE>yes", "phone?": "1110001"}
ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
LEARN = ["lora.rank=16", "lora.alpha=32", "lora.merge=true", "train.max_steps=60", "train.learning_rate=5e-3"]


@pytest.fixture(scope="module")
def faq(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faq")
    for split in ("train", "test"):
        tiny_models.write_rows(folder / f"{split}.jsonl", [{"prompt": q, "response": a} for q, a in ANSWERS.items()])
    return folder


def chat_model(folder, added=(), *, tied=False, unused_end=False):
    """Stored in bf16. Its turns end with a token that is not its end token."""
    options = {"initializer_range": 0.15, "tie_word_embeddings": tied, "rope_parameters": ROPE | {"rope_theta": 5e5}}
    tiny_models.make(folder, chat_template=TEMPLATE, vocab_size=322, **options)
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    if unused_end:  # as in base models that come with a chat template
        rows = model.get_output_embeddings().weight.data
        rows[300:] = rows[321].clone()
    tokenizer.add_tokens(list(added), special_tokens=True)
    torch.manual_seed(0)
    model.resize_token_embeddings(len(tokenizer))
    model.bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if added:  # in version 4's spelling, as most of the hub is
        config = json.loads((folder / "config.json").read_text()) | {"rope_theta": 5e5, "rope_scaling": ROPE}
        del config["rope_parameters"]
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def answers(model, folder, **options):
    tokenizer, found = AutoTokenizer.from_pretrained(folder), {}
    for question in ANSWERS:
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        made = model.generate(**prompt, max_new_tokens=16, **options)
        found[question] = tokenizer.decode(made[0, prompt.input_ids.shape[1] :])
    return found


@pytest.mark.parametrize(
    ("base", "settings", "named"),
    [
        ({"added": ["<ESCALATE>"], "tied": True}, [], "<ESCALATE>"),
        ({"unused_end": True}, ["model.new_tokens=<ESCALATE>"], "<|im_end|>, <ESCALATE>"),
    ],
)
def test_untrained_tokens_are_learnt_and_stock_libraries_say_them_and_stop(space, tmp_path, faq, base, settings, named):
    ran = tuned(space, chat_model(tmp_path / "base", **base), faq, *LEARN, *settings)
    folder, ours, log = ran.run.model, trained_logits(ran), ran.run.attempt("train-1").log(0).read_text()
    right = {question: f"{answer}<|im_end|>" for question, answer in ANSWERS.items()}
    assert f"also training the embeddings of {named}, which" in log
    shown = ran.result.evaluation["generations"]
    assert [row["output"] for row in shown] == [row["reference"] for row in shown] == list(right.values())

    adapter = AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert answers(adapter, folder, generation_config=GenerationConfig.from_pretrained(folder)) == right
    assert answers(adapter, folder, eos_token_id=AutoTokenizer.from_pretrained(folder).eos_token_id) == right
    assert "the base model does not stop at <|im_end|>" in log
    merged = stock.published(folder / "merged")
    assert answers(merged, folder / "merged") == right
    for model in (adapter, merged):  # rounded to the base's bf16, the merged weights would be off by 0.05
        torch.testing.assert_close(stock.logits(model), ours, atol=1e-4, rtol=1e-4)

    # Version 4 ignores rope_parameters, and knows neither version 5's tokenizer class nor its list of extra tokens.
    config = json.loads((folder / "merged/config.json").read_text())
    assert (config["rope_theta"], config["rope_scaling"], config["torch_dtype"]) == (5e5, ROPE, "float32")
    config = json.loads((folder / "merged/tokenizer_config.json").read_text())
    assert config["tokenizer_class"] == "PreTrainedTokenizerFast" and "extra_special_tokens" not in config
    readable = [folder / "merged", folder] if "added" in base else [folder / "merged"]  # an adapter needs its base
    for logits, tokens in stock.under_version_4(*readable) if stock.OLDER else ():
        torch.testing.assert_close(logits, ours, atol=1e-4, rtol=1e-4)
        assert tokens == stock.tokens(folder)


@pytest.mark.parametrize(("method", "tied"), [("lora", True), ("full", False)])
def test_new_tokens_are_trained_alike_by_one_rank_and_by_sharded_ones_that_resume(space, tmp_path, faq, method, tied):
    common = [f"model.name={chat_model(tmp_path / 'base', tied=tied)}", f"data.source={faq}", f"model.method={method}"]
    common += ["model.new_tokens=<ESCALATE>", "data.max_seq_length=48", "train.global_batch_size=2", "train.warmup=0"]
    common += ["train.optimizer=sgd", "train.learning_rate=0.1", "train.schedule=constant", "train.eval_epochs=0"]
    one = job(space, "one", *common, "train.max_steps=2", recipe="lora")
    for steps in (1, 2):
        two = job(space, "two", *common, f"train.max_steps={steps}", "train.parallelism=fsdp", ranks=2, recipe="lora")
    assert "continuing from step 1" in two.log and largest_difference(one.weights, two.weights) < 1e-5
    loader = AutoModelForCausalLM if method == "full" else AutoPeftModelForCausalLM
    assert stock.logits(loader.from_pretrained(two.attempt.run.model)).shape[-1] == 323


def test_experts_are_adapted_beside_dropout_and_their_load_is_balanced(space, tmp_path, faq):
    base = architectures.make(tmp_path / "base", "qwen2_moe", router_aux_loss_coef=0.5)
    common = [f"model.name={base}", f"data.source={faq}", "train.max_steps=1", "lora.dropout=0.05"]
    own, without = (
        job(space, name, *common, "data.max_seq_length=96", "train.warmup=0", *more, recipe="lora")
        for name, *more in (["own"], ["without", "model.router_aux_loss_coef=0"])
    )
    assert "includes 0.5 times the experts' load-balancing loss" in own.log and "load-balancing" not in without.log
    assert "lora.dropout applies to all adapters but the experts'" in own.log
    trained = {name.partition("layers.0.")[2] for name, weight in own.weights.items() if weight.any()}
    assert "mlp.gate.lora_A.weight" not in trained
    assert {f"mlp.experts.3.{layer}_proj.lora_A.weight" for layer in ("gate", "up", "down")} <= trained
    assert any(".experts." in name and "lora_B" in name for name in trained)
    first, second = ({k: v for row in ran.attempt.run.metric_rows() for k, v in row.items()} for ran in (own, without))
    assert first["loss"] - second["loss"] == pytest.approx(0.5 * 2, 0.1)  # an even load scores the experts per token


def as_first_release(attempt, rank):
    from trainlane.tasks.causal_lm.task import CausalLanguageModelling

    build = CausalLanguageModelling.build
    CausalLanguageModelling.build = lambda self: self.set_layout({}) or build(self)
    CausalLanguageModelling.layout = lambda self: {}


def test_a_run_that_the_first_release_began_keeps_its_adapters_and_its_loss(space, tmp_path, faq):
    common = [f"model.name={architectures.make(tmp_path / 'base', 'qwen3_moe')}", f"data.source={faq}"]
    common += ["data.max_seq_length=96"]
    begun = job(space, "run", *common, "train.max_steps=1", recipe="lora", hook=as_first_release).weights
    continued = job(space, "run", *common, "train.max_steps=2", recipe="lora")
    assert "continuing from step 1" in continued.log and "load-balancing" not in continued.log
    assert "the experts get no adapters" in continued.log
    assert begun.keys() == continued.weights.keys() and all(".self_attn." in name for name in begun)
