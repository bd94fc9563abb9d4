"""Language models on real ranks."""

import ctypes
import functools
import json
import math
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from torch.distributed.checkpoint import FileSystemReader
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import tiny_models
from tests.support.ranks import job, largest_difference, without_dropout
from trainlane.errors import InputError
from trainlane.tasks.causal_lm.network import Network
from trainlane.tasks.causal_lm.task import CausalLanguageModelling

FSDP = "train.parallelism=fsdp"
# With this optimizer, the weights differ exactly as the gradients do.
PLAIN = [
    "train.optimizer=sgd",
    "train.momentum=0",
    "train.learning_rate=1",
    "train.schedule=constant",
    "train.warmup=0",
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: tiny_models.make(tmp_path_factory.mktemp(name), name) for name in ("llama", "gpt2")}


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return tiny_models.counting(tmp_path_factory.mktemp("rows"))


@pytest.fixture
def tune(space, models, rows):
    def tune(name, *overrides, model="llama", **options):
        common = [f"model.name={models.get(model, model)}", f"data.source={rows}", "data.max_seq_length=48"]
        return job(space, name, *common, *overrides, recipe="lora", **options)

    return tune


@torch.no_grad()
def stock_perplexity(model, tokenizer, file):
    total = count = 0
    for row in map(json.loads, file.read_text().splitlines()):
        prompt, response = tokenizer.encode(row["prompt"] + "\n"), tokenizer.encode(row["response"] + tiny_models.END)
        labels = torch.tensor([[-100] * len(prompt) + response])
        total += model(input_ids=torch.tensor([prompt + response]), labels=labels).loss.item() * len(response)
        count += len(response)
    return math.exp(total / count)


@pytest.mark.parametrize("model", ["llama", "gpt2"])
def test_any_split_of_uneven_rows_gives_the_same_gradient(tune, tmp_path, models, model):
    source = tiny_models.counting(tmp_path / "eight", 8)
    common = [*PLAIN, f"data.source={source}", "data.packing=false", "train.clip_norm=", "model.method=full"]
    whole, *others = (
        tune(f"by-{size}", *common, f"train.batch_size={size}", "train.global_batch_size=8", model=model).weights
        for size in (8, 2, 1)
    )
    assert all(largest_difference(whole, other) < 1e-5 for other in others)
    stock, tokenizer = AutoModelForCausalLM.from_pretrained(models[model]), AutoTokenizer.from_pretrained(models[model])
    rows = [json.loads(line) for line in (source / "train.jsonl").read_text().splitlines()]
    texts = [f"{row['prompt']}\n{row['response']}{tiny_models.END}" for row in rows]
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    starts = torch.tensor([[len(tokenizer.encode(row["prompt"] + "\n"))] for row in rows])
    trained = batch.attention_mask.bool() & (torch.arange(batch.input_ids.shape[1]) >= starts)
    stock(**batch, labels=batch.input_ids.where(trained, -100)).loss.backward()
    assert largest_difference(whole, {name: p - p.grad for name, p in stock.named_parameters()}) < 1e-5


@pytest.mark.parametrize(
    ("model", "method"), [("llama", "lora"), ("gpt2", "lora"), ("llama", "full"), ("gpt2", "full")]
)
def test_one_process_ddp_and_fsdp_agree(tune, model, method):
    # Five samples leave a rank short, and the evaluation on the way must leave no trace.
    common = [*PLAIN, f"model.method={method}", "train.global_batch_size=5", "train.max_steps=3", "train.clip_norm=0.1"]
    one = tune("one", *common, model=model)
    for name, *own in (["ddp"], ["fsdp", FSDP, "train.eval_steps=1", "train.gradient_checkpointing=true"]):
        many = tune(name, *common, *own, model=model, ranks=2)
        assert largest_difference(one.weights, many.weights) < 1e-5
        assert many.attempt.run.metric_rows()[-1]["loss"] == pytest.approx(one.attempt.run.metric_rows()[-1]["loss"])
    assert "unpacked" not in one.log and "computed whole" not in one.log


def noting_targets(attempt, rank):
    loss = CausalLanguageModelling.loss

    def noting(self, model, batch):
        (attempt.path / f"targets-{rank}.json").write_text(json.dumps(batch["targets"].tolist()))
        return loss(self, model, batch)

    CausalLanguageModelling.loss = noting


def last_targets(ran, rank=0):
    return json.loads((ran.attempt.path / f"targets-{rank}.json").read_text())


def test_a_rank_counts_by_its_target_tokens(tune, tmp_path):
    rows = [{"input_ids": [5, 6], "labels": [-100, 6]}, {"input_ids": list(range(10, 111))}]
    for split in ("train", "test"):
        tiny_models.write_rows(tmp_path / f"uneven/{split}.jsonl", rows)
    common = [*PLAIN, f"data.source={tmp_path / 'uneven'}", "data.max_seq_length=101", "train.global_batch_size=2"]
    one = tune("one", *common)
    for name in ("ddp", "fsdp"):
        two = tune(name, *common, f"train.parallelism={name}", ranks=2, hook=noting_targets)
        assert [len(last_targets(two, rank)) for rank in range(2)] == [1, 100]
        assert largest_difference(one.weights, two.weights) < 1e-5
        assert two.attempt.run.metric_rows()[-1]["loss"] == pytest.approx(one.attempt.run.metric_rows()[-1]["loss"])


def test_added_tokens_need_embeddings_and_stay_out_of_the_adapter(tune, tmp_path):
    folder = tiny_models.make(tmp_path / "added")
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    tokenizer.add_tokens(["Count"])
    tokenizer.save_pretrained(folder)
    assert "resize_token_embeddings" in tune("small", model=folder).failure.message
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.save_pretrained(tmp_path / "resized")
    tokenizer.save_pretrained(tmp_path / "resized")
    weights = tune("run", "train.max_steps=1", model=tmp_path / "resized").weights
    assert len(weights) == 28 and all(".lora_" in name for name in weights)


def always_scatter(attempt, rank):
    from trainlane.training import sharded

    sharded.WHOLE_GRADIENTS = 0


def test_hybrid_sharding_and_offload_agree_with_one_process(tune):
    common = [*PLAIN, "model.method=full", "train.global_batch_size=8", "train.max_steps=2", "train.clip_norm=0.1"]
    hybrid = tune("hybrid", *common, "train.parallelism=hybrid", ranks=4, per_node=2, hook=always_scatter)
    offloaded = tune("offloaded", *common, FSDP, "train.cpu_offload=true", ranks=2)
    one = tune("one", *common).weights
    assert largest_difference(one, hybrid.weights) < 1e-5 and largest_difference(one, offloaded.weights) < 1e-5


def test_an_image_model_can_be_sharded_too(space, digits):
    common = [f"data.source={digits}", "train.optimizer=sgd", "train.max_steps=2"]
    whole = job(space, "ddp", *common, ranks=2, hook=without_dropout).weights
    assert largest_difference(whole, job(space, "fsdp", *common, FSDP, ranks=2, hook=without_dropout).weights) < 1e-5


PROBE = list(range(10, 30))
STOCK_LOAD = f"""
import sys, torch
from peft import AutoPeftModelForCausalLM
model = AutoPeftModelForCausalLM.from_pretrained(sys.argv[1])
torch.save(model(input_ids=torch.tensor([{PROBE}])).logits.detach(), sys.argv[2])
assert "trainlane" not in sys.modules
"""


def noting_logits(attempt, rank):
    """Of the model that was trained, while it is still sharded."""
    from trainlane.training.sharded import Sharded

    whole_state = Sharded.whole_state

    @torch.no_grad()
    def noting(self):
        state = whole_state(self)
        self.model._set_packs(False)
        logits = self(lambda network, batch: network.model(**batch).logits, {"input_ids": torch.tensor([PROBE])})
        torch.save(logits, attempt.path / f"logits-{rank}.pt")
        return state

    Sharded.whole_state = noting


def test_stock_peft_in_a_new_process_gives_the_logits_of_the_sharded_model(tune, models, tmp_path):
    trained = tune("run", FSDP, "train.max_steps=3", "train.learning_rate=2e-2", ranks=2, hook=noting_logits)
    base = AutoModelForCausalLM.from_pretrained(models["llama"])
    for name, weight in trained.weights.items():
        layer, _, matrix = name.removeprefix("base_model.model.").partition(".lora_")
        outputs, inputs = base.get_submodule(layer).weight.shape
        assert weight.shape == {"A.weight": (8, inputs), "B.weight": (outputs, 8)}[matrix] and weight.any()
    subprocess.run([sys.executable, "-c", STOCK_LOAD, trained.attempt.run.model, tmp_path / "stock.pt"], check=True)
    logits = torch.load(trained.attempt.path / "logits-0.pt")
    torch.testing.assert_close(torch.load(tmp_path / "stock.pt"), logits)
    assert (base(input_ids=torch.tensor([PROBE])).logits - logits).abs().max() > 0.01


def test_stock_libraries_load_what_fsdp_exports_and_measure_the_same(tune, models, rows):
    common = [FSDP, "lora.merge=true", "train.learning_rate=2e-2", "lora.target_modules=q_proj v_proj down_proj"]
    trained = tune("run", *common, ranks=2)
    folder = trained.attempt.run.model
    assert len(trained.weights) == 12 and all(".lora_" in name and w.any() for name, w in trained.weights.items())
    assert trained.weights["base_model.model.model.layers.1.mlp.down_proj.lora_A.weight"].shape == (8, 128)
    assert json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"] == str(models["llama"])
    found = tune("run", *common, ranks=2, stage="evaluate").outcome.evaluation
    assert found["samples"] == 7 and found["perplexity"] < 0.9 * found["base_perplexity"]
    for loader, path, figure in (
        (AutoPeftModelForCausalLM, folder, "perplexity"),
        (AutoModelForCausalLM, folder / "merged", "perplexity"),
        (AutoModelForCausalLM, models["llama"], "base_perplexity"),
    ):
        stock = stock_perplexity(loader.from_pretrained(path), AutoTokenizer.from_pretrained(path), rows / "test.jsonl")
        assert stock == pytest.approx(found[figure], 1e-4)
    assert [shown["prompt"] for shown in found["generations"]] == ["Count 40\n", "Count 41\n", "Count 42\n"]
    assert all(shown["output"] != shown["base_output"] for shown in found["generations"])


@pytest.mark.parametrize(
    ("model", "options", "ranks"),
    [
        ("llama", ["model.method=qlora", "train.gradient_checkpointing=true"], 2),
        ("gpt2", ["model.method=qlora"], 1),
        ("llama", ["train.precision=bf16", FSDP], 2),
        ("llama", ["train.precision=fp16", FSDP], 2),
        ("gpt2", ["train.precision=bf16", "model.method=full"], 1),
    ],
)
def test_the_loss_falls_with(tune, model, options, ranks):
    common = [*options, "train.max_steps=8", "train.learning_rate=1e-2", "train.eval_steps=4", "train.log_steps=1"]
    trained = tune("run", *common, model=model, ranks=ranks)
    assert all(weight.dtype == torch.float32 for weight in trained.weights.values())
    assert "unpacked" not in trained.log and "computed whole" not in trained.log
    losses = [row["loss"] for row in trained.attempt.run.metric_rows() if "loss" in row]
    assert losses[-1] < losses[0] - 0.2
    if "model.method=qlora" in options:
        found = tune("run", *common, model=model, stage="evaluate").outcome.evaluation
        assert found["loss"] < found["base_loss"] - 0.2


@pytest.mark.parametrize(("model", "template"), [("llama", tiny_models.CHAT_TEMPLATE), ("gpt2", "")])
def test_four_overfitted_rows_generate_and_stop(tune, tmp_path, monkeypatch, models, model, template):
    answers = {
        "fox?": "The quick brown fox",
        "dog?": "lazy",
        "Count": "One two three four five",
        "Who asks?": "The user",
    }
    for split in ("train", "test"):
        tiny_models.write_rows(
            tmp_path / f"four/{split}.jsonl", [{"input": q, "output": a} for q, a in answers.items()]
        )
    (tmp_path / "chat.jinja").write_text(template)
    common = [f"data.source={tmp_path / 'four'}", "data.max_seq_length=200", "model.method=full", "train.max_steps=80"]
    common += ["train.learning_rate=1e-2", "train.eval_epochs=0", "train.save_epochs=0"]
    common += [f"data.chat_template={tmp_path / 'chat.jinja'}"] * bool(template)
    trained = tune("run", *common, model=model, hook=noting_targets)
    assert trained.outcome.finished
    tokenizer = AutoTokenizer.from_pretrained(models[model])
    assert tokenizer.pad_token == tokenizer.eos_token == tiny_models.END
    learnt = tokenizer.decode(last_targets(trained)).split(tiny_models.END)
    assert sorted(learnt) == sorted([*answers.values(), ""])  # one end token a row, and no padding
    made, generate = [], Network.generate
    monkeypatch.setattr(Network, "generate", lambda *given: made.extend(generate(*given)) or made[-1:])
    predicted = CausalLanguageModelling.predict(trained.attempt.run.model, list(answers))
    assert {answer["input"]: answer["output"] for answer in predicted} == answers
    assert tokenizer.batch_decode(made) == list(answers.values())  # with special tokens, which a prediction hides
    (short,) = CausalLanguageModelling.predict(trained.attempt.run.model, list(answers)[:1], max_tokens=1)
    assert short["cut"] and len(made[-1]) == 1 and not any(answer["cut"] for answer in predicted)


def test_an_adapter_finds_its_base_in_a_moved_workspace(tune, space, models, tmp_path):
    shutil.copytree(models["llama"], space.root / "base")
    folder = tune("run", "train.max_steps=1", model="base").attempt.run.model
    before = CausalLanguageModelling.predict(folder, ["Count 3"])
    folder = space.root.rename(tmp_path / "moved") / "runs/run/model"
    assert CausalLanguageModelling.predict(folder, ["Count 3"]) == before
    with pytest.raises(InputError, match="context is 256"):
        CausalLanguageModelling.predict(folder, ["x" * 300])
    shutil.rmtree(tmp_path / "moved/base")
    with pytest.raises(InputError, match="needs its base model"):
        CausalLanguageModelling.predict(folder, ["Count 3"])


def killed_after_saving(step, attempt, rank):
    from trainlane.training.checkpoints import Checkpoints

    save = Checkpoints.save

    def save_and_die(self, reached, *others):
        save(self, reached, *others)
        self.wait()
        if reached == step and rank == 0:
            os.kill(os.getpid(), signal.SIGKILL)

    Checkpoints.save = save_and_die


@pytest.mark.parametrize("parallelism", ["ddp", "fsdp"])
def test_a_killed_run_with_dropout_ends_bit_for_bit_the_same(tune, parallelism):
    common = [f"train.parallelism={parallelism}", "lora.dropout=0.2", "train.max_steps=6", "train.save_steps=3"]
    common += ["train.accumulation_steps=2"]
    assert tune("cut", *common, ranks=2, hook=functools.partial(killed_after_saving, 3)).codes[0] == -signal.SIGKILL
    resumed = tune("cut", *common, ranks=2)
    assert "continuing from step 3" in resumed.log
    assert largest_difference(tune("straight", *common, ranks=2).weights, resumed.weights) == 0


@pytest.mark.parametrize(("model", "method"), [("llama", "lora"), ("gpt2", "full")])
def test_checkpoints_move_between_ddp_fsdp_and_sizes(tune, model, method):
    common = [f"model.method={method}", "train.global_batch_size=6", "train.schedule=constant", "train.warmup=0"]
    common += ["train.learning_rate=1e-4"]
    for steps, ranks, *own in ([2, 2], [4, 3, FSDP], [6, 1]):
        moved = tune("moved", *common, f"train.max_steps={steps}", *own, model=model, ranks=ranks)
        assert moved.outcome.finished and (f"continuing from step {steps - 2}" in moved.log) == (steps > 2)
    assert largest_difference(tune("straight", *common, "train.max_steps=6", model=model).weights, moved.weights) < 1e-5
    stored = FileSystemReader(moved.attempt.run.checkpoint(4)).read_metadata().state_dict_metadata
    assert len(stored) == 4 * len(moved.weights)  # each with its two moments and their step


def watching_memory(attempt, rank):
    from trainlane.training import parallel, sharded

    def anonymous():
        ctypes.CDLL(None).malloc_trim(0)  # what is free does not count
        with open("/proc/self/status") as status:  # noqa: PTH123
            return next(int(line.split()[1]) * 1024 for line in status if line.startswith("RssAnon"))

    shard, start = sharded.fully_shard, anonymous()

    def watched(*arguments, **options):
        before = anonymous()
        shard(*arguments, **options)
        print("grown", max(before, anonymous()) - start, flush=True)
        if isinstance(arguments[0], parallel._Applied):  # the whole model is sharded now
            torch.distributed.barrier()
            os._exit(0)

    sharded.fully_shard = watched


@pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="reads Linux's memory counters")  # noqa: PTH110
def test_no_sharded_rank_holds_the_whole_model_to_start(tune, tmp_path):
    shape = {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 16}
    folder = tiny_models.make(tmp_path / "large", dtype="bfloat16", **shape)
    whole = 4 * sum(weight.numel() for weight in load_file(folder / "model.safetensors").values())
    trained = tune("run", FSDP, model=folder, ranks=4, hook=watching_memory)
    grown = [int(line.split()[1]) for line in trained.log.splitlines() if line.startswith("grown")]
    assert len(grown) == 17 and whole / 4 < max(grown) < whole * 0.6


def with_an_unused_layer(attempt, rank):
    from trainlane.tasks.causal_lm import models

    load = models.load

    def load_with_spare(*arguments, **options):
        model = load(*arguments, **options)
        model.model.layers[0].spare = torch.nn.Linear(8, 8)
        return model

    models.load = load_with_spare


def test_weights_that_text_never_reaches_do_not_stop_ddp(tune):
    common = [*PLAIN, "model.method=full", "train.global_batch_size=4", "train.max_steps=3", "train.clip_norm=0.1"]
    weights = tune("spare", *common, ranks=2, hook=with_an_unused_layer).weights
    used = {name: weight for name, weight in weights.items() if "spare" not in name}
    assert len(used) < len(weights) and largest_difference(used, tune("plain", *common).weights) < 1e-5
