"""DPO beside TRL's, on several ranks, and from a fine-tuned adapter to a published model."""

import copy
import json
import re
import shlex
import signal
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import trl
from transformers import AutoTokenizer

from tests.support import ranks, steps, stock, tiny_models
from tests.support.command import ROOT
from trainlane import client
from trainlane.cli.main import app
from trainlane.client import here
from trainlane.data.shards import identity
from trainlane.data.shards.format import MANIFEST, Manifest
from trainlane.data.shards.reader import SplitReader
from trainlane.data.text import sample
from trainlane.errors import InputError
from trainlane.evaluation import predictions
from trainlane.settings import load
from trainlane.tasks.base import Context
from trainlane.tasks.dpo.task import DirectPreferenceOptimization

RECIPE = "{task: dpo, data: {max_seq_length: 96}, train: {learning_rate: 1e-2, eval_epochs: 0}}"
# TRL trains on all that follows the prompt, and we stop at the end of the turn. Here those are the same.
TEMPLATE = tiny_models.CHAT_TEMPLATE.replace("{{ eos_token }}\n", "{{ eos_token }}")


def turn(role, content):
    return {"role": role, "content": content}


def plain(number):
    return {
        "prompt": f"Count {number}",
        "chosen": " ".join(["one", "two", "three"][: number % 3 + 1]),
        "rejected": "no",
    }


def chat(number):
    row = plain(number)
    prompt = [turn("user", "Hello"), turn("assistant", "Hi"), turn("user", row["prompt"])]
    return {"prompt": prompt} | {side: [turn("assistant", row[side])] for side in ("chosen", "rejected")}


def implicit(row):
    return {side: row["prompt"] + row[side] for side in ("chosen", "rejected")}


def written(folder, form=plain, count=20):
    tiny_models.write_rows(folder / "train.jsonl", [form(number) for number in range(count)])
    tiny_models.write_rows(folder / "test.jsonl", [form(number) for number in range(count, count + 5)])
    return folder


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny_models.make(tmp_path_factory.mktemp("base"), chat_template=TEMPLATE)


def prepared(space, base, source, *overrides):
    return client.prepare(RECIPE, [f"model.name={base}", f"data.source={source}", *overrides], workspace=space.root)


@pytest.mark.parametrize(("architecture", "method", "form"), [("llama", "lora", "chat"), ("gpt2", "full", "plain")])
def test_the_loss_and_the_gradients_are_trls(space, tmp_path, architecture, method, form):
    base = tiny_models.make(tmp_path / "base", architecture, chat_template=TEMPLATE if form == "chat" else None)
    source = written(tmp_path / "pairs", {"chat": chat, "plain": plain}[form])
    dataset = prepared(space, base, source)
    settings = load(RECIPE, [f"model.name={base}", f"model.method={method}", "dpo.beta=0.3"])
    task = DirectPreferenceOptimization(Context(settings, Manifest.load(dataset / MANIFEST), base))
    network = task.build().train()
    batch = task.collate(SplitReader(dataset, "eval").read(np.arange(5)), None)
    with torch.no_grad():
        batch["reference"] = task.precompute(network, batch)
        for weight in filter(lambda weight: weight.requires_grad, network.parameters()):
            weight += 0.03 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(weight.numel()))
    total, count = task.loss(network, batch)
    (total / count).backward()

    policy = stock.published(base)
    if method == "lora":
        policy = type(network.model)(policy, copy.deepcopy(network.model.peft_config["default"]))
    policy.load_state_dict(network.model.state_dict())
    rows = [json.loads(line) for line in (source / "test.jsonl").read_text().splitlines()]
    rows = rows if form == "chat" else [row | {"prompt": row["prompt"] + "\n"} for row in rows]
    options = {"use_cpu": True, "bf16": False, "report_to": "none", "activation_checkpointing": False}
    theirs = trl.DPOTrainer(
        policy,
        stock.published(base),
        trl.DPOConfig(str(tmp_path / "trl"), beta=0.3, **options),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(base),
    )
    loss = theirs.compute_loss(theirs.model.train(), theirs.data_collator(list(theirs.train_dataset)))
    loss.backward()
    assert (total / count).item() == pytest.approx(loss.item(), abs=1e-5) and abs(loss.item() - np.log(2)) > 0.01
    found, wanted = (
        torch.cat([weight.grad.flatten() for name, weight in model.named_parameters() if weight.grad is not None])
        for model in (network.model, policy)
    )
    assert (found - wanted).norm() < 1e-4 * wanted.norm()


def job(space, name, base, source, *overrides, **options):
    given = [f"model.name={base}", f"data.source={source}", "train.global_batch_size=5", "train.epochs=3"]
    return ranks.job(space, name, *given, *overrides, recipe=RECIPE, **options)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_one_two_and_three_ranks_give_the_same_weights(space, base, tmp_path, method):
    given = [base, written(tmp_path / "pairs"), f"model.method={method}", "train.optimizer=sgd", "train.max_steps=5"]
    given += ["train.learning_rate=0.3" if method == "lora" else "train.learning_rate=0.01"]
    one = job(space, "one", *given, "train.batch_size=5")
    assert one.attempt.run.metric_rows()[-1]["loss"] < 0.68
    for size, parallelism in ((2, "fsdp"), (3, "ddp")):
        several = job(space, parallelism, *given, f"train.parallelism={parallelism}", ranks=size)
        assert ranks.largest_difference(one.weights, several.weights) < 1e-6


def test_a_killed_qlora_run_resumes_exactly_and_keeps_its_reference(space, base, tmp_path):
    given = [base, written(tmp_path / "pairs"), "model.method=qlora", "train.log_steps=1"]
    sound = job(space, "sound", *given)
    assert sound.attempt.run.metric_rows()[0]["loss"] == pytest.approx(np.log(2), abs=1e-5)
    killed = job(space, "killed", *given, hook=ranks.killed_in_step_8)
    assert killed.codes == [-signal.SIGKILL] and "computing the reference's" in killed.log
    resumed = job(space, "killed", *given)
    assert ranks.largest_difference(sound.weights, resumed.weights) == 0 and "computing the ref" not in resumed.log


@pytest.mark.parametrize(
    "form",
    [
        lambda number: implicit(chat(number)),
        lambda number: implicit(chat(number)) | {"prompt": plain(number)["prompt"], "score_chosen": 9},
        lambda number: (
            {"conversations": chat(number)["prompt"]} | {s: chat(number)[s][0] for s in ("chosen", "rejected")}
        ),
        lambda number: plain(number) | {"prompt": chat(number)["prompt"]},
    ],
)
def test_every_form_of_a_conversation_gives_the_same_shards(space, base, tmp_path, form):
    one, other = (prepared(space, base, written(tmp_path / name, how)) for name, how in (("a", chat), ("b", form)))
    assert Manifest.load(one / MANIFEST).digest == Manifest.load(other / MANIFEST).digest


def test_running_text_is_trained_from_where_its_sides_part_and_prompts_are_held_out_whole(space, base, tmp_path):
    rows = [{"chosen": f"Q: {n}\nA: yes {k}", "rejected": f"Q: {n}\nA: no"} for n in range(20) for k in range(2)]
    tiny_models.write_rows(tmp_path / "pairs.jsonl", [*rows, {"chosen": "same", "rejected": "same"}])
    dataset, tokenizer = prepared(space, base, tmp_path / "pairs.jsonl"), AutoTokenizer.from_pretrained(base)
    assert any("whose two sides are the same" in line for line in Manifest.load(dataset / MANIFEST).warnings)
    prompts = {}
    for split in ("train", "eval"):
        read, kept = SplitReader(dataset, split), identity.sample_ids(dataset, split)
        pairs = [sample.documents(read.read(np.array([n])).content(0)) for n in range(read.split.samples)]
        prompts[split] = {tokenizer.decode(chosen[0, chosen[1] == sample.IGNORED]) for chosen, _ in pairs}
        assert {tokenizer.decode(no[1, no[1] != sample.IGNORED]).strip() for _, no in pairs} == {f"no{tiny_models.END}"}
        (dataset / f"{split}.ids").unlink()
        assert len(kept) == len(pairs) and (identity.sample_ids(dataset, split) == kept).all()
    assert len(prompts["train"]) + len(prompts["eval"]) == len(prompts["train"] | prompts["eval"]) == 20


@pytest.mark.parametrize(
    ("row", "override", "message"),
    [
        ({"prompt": "a", "response": "b"}, "data.seed=0", "is not a preference pair"),
        (implicit(chat(1)) | {"rejected": implicit(chat(2))["rejected"]}, "data.seed=0", "Give both the same prompt"),
        (plain(1) | {"images": ["a.png"]}, "data.seed=0", "Vision-language training is not supported"),
        (plain(1) | {"rejected": ""}, "data.seed=0", "No training row has a token to learn from"),
        (plain(1), "eval.metrics=exact_match", "eval settings do not apply to task=dpo"),
        (plain(1), "model.new_tokens=<X>", "the reference must know them"),
    ],
)
def test_what_dpo_cannot_learn_from_is_refused(space, base, tmp_path, row, override, message):
    with pytest.raises(InputError, match=message):
        prepared(space, base, written(tmp_path / "pairs", lambda _: row), override)


def test_the_manuals_way_from_fine_tuning_to_a_published_model(base, tmp_path, monkeypatch):
    def run(arguments, variables, log):
        smaller = [f"model.name={base}", "data.max_seq_length=96", "train.learning_rate=1e-2", "train.epochs=3"]
        steps.run(space, arguments["name"], *smaller, recipe=arguments["recipe"])

    page, space = (ROOT / "docs/preferences.md").read_text(), here.Workspace.at(tmp_path / "workspace")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(here, "drive", run)
    tiny_models.write_rows(Path("answers.jsonl"), [{"prompt": f"Count {n}", "response": "one two"} for n in range(20)])
    tiny_models.write_rows(Path("pairs.jsonl"), list(map(plain, range(40))))
    Path("prefer.yaml").write_text(re.search(r"(?s)```yaml\n(.*?)```", page)[1])
    for line in re.findall(r"(?m)^trainlane (run .*)", page):
        assert not app(shlex.split(line, comments=True), standalone_mode=False)
    published, made = space.models / "assistant/current", space.run("preferred")
    assert "Continued from | `runs/tuned/model`" in (published / "README.md").read_text()
    assert "Rejected" in made.report.read_text()

    # The rewards are those of the published adapter against the one that it started from, both under stock peft.
    row, dataset = predictions.read(made.predictions)[0], json.loads(made.result.read_text())["dataset"]["path"]
    ids, labels = torch.tensor(
        sample.documents(SplitReader(Path(dataset), "eval").read(np.arange(1)).content(0))[0]
    ).long()
    losses = [
        stock.adapted(one)(input_ids=ids[None], labels=labels[None]).loss
        for one in (space.run("tuned").model, published)
    ]
    assert row["chosen_reward"] == pytest.approx(
        0.1 * int((labels >= 0).sum()) * (losses[0] - losses[1]).item(), abs=1e-4
    )
    with steps.forked():
        again = client.evaluate("assistant", workspace=space.root).evaluation
    assert again == pytest.approx(json.loads(made.result.read_text())["evaluation"])
