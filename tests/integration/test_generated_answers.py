"""Generation metrics, lm-eval and merged models on real ranks, beside stock transformers, peft and lm-eval."""

import json
import os
import pkgutil
from unittest import mock

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from tests.support import steps, tiny_models
from tests.support.text import assistant, user
from trainlane.evaluation import predictions
from trainlane.stages import eval_settings
from trainlane.tasks.causal_lm import generation
from trainlane.workspace import Workspace

LIMIT = 12
OWN = "def length(output, reference, prompt):\n    return len(output) + len(prompt) if reference else None\n"
TASK = """
task: parity
dataset_path: json
dataset_kwargs: {data_files: {test: parity.jsonl}}
test_split: test
num_fewshot: 1
output_type: multiple_choice
doc_to_text: "Count {{n}}"
doc_to_choice: [one, two, nine]
doc_to_target: "{{n % 3}}"
metric_list: [{metric: acc}, {metric: brier_score, aggregation: brier_score, higher_is_better: false}]
"""
GENERATING_TASK = """
task: say
dataset_path: json
dataset_kwargs: {data_files: {test: say.jsonl}}
test_split: test
output_type: generate_until
doc_to_text: "Count {{n}}"
doc_to_target: "{{'none' if n else 'other'}}"
generation_kwargs: {until: ["."], max_gen_toks: 10}
filter_list:
  - {name: the-word, filter: [{function: regex, regex_pattern: "(other)", fallback: none}, {function: take_first}]}
metric_list: [{metric: exact_match}]
"""


def small_batches(attempt, rank):
    generation.MAX_ROWS, generation._DROP_EVERY = 2, 3


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A workspace with a base model whose own options for generation would change every answer."""
    root = tmp_path_factory.mktemp("answers")
    base = tiny_models.make(root / "base", "gpt2", max_position_embeddings=48, initializer_range=0.2)
    options = {"do_sample": True, "repetition_penalty": 5.0, "no_repeat_ngram_size": 1, "min_new_tokens": 9}
    GenerationConfig(eos_token_id=0, **options).save_pretrained(base)
    rows = [{"prompt": f"Count {n}" + "!" * (n % 4), "response": " ".join(["one"] * (n % 3 + 1))} for n in range(9)]
    near_the_end, cut = {"prompt": "?" * 42, "response": "one"}, {"prompt": "Count", "response": "7" * 50}
    tiny_models.write_rows(root / "rows/train.jsonl", rows)
    tiny_models.write_rows(root / "rows/test.jsonl", [*rows, near_the_end, cut])
    for module in ("mine", "ddp", "fsdp"):
        (root / f"{module}.py").write_text(OWN)
    return Workspace.at(root)


def run(space, name, *overrides, **options):
    common = ["model.name=base", "data.source=rows", "data.max_seq_length=48", f"eval.max_new_tokens={LIMIT}"]
    quick = ["train.learning_rate=3e-2", "train.max_steps=25", "train.eval_epochs=0", "train.save_epochs=0"]
    return steps.run(space, name, *common, *quick, *overrides, recipe="lora", hook=small_batches, **options)


@pytest.fixture(scope="module")
def first(home):
    ran = run(home, "run", "eval.metrics=exact_match mine:length")
    return (
        ran.result.evaluation,
        predictions.read(ran.run.predictions),
        ran.run.attempt("train-1").log(0).read_text(),
    )


def one_by_one(model, tokenizer, prompt):
    model.get_base_model().generation_config = GenerationConfig()
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    limit = min(LIMIT, 48 - ids.shape[1])
    made = model.generate(input_ids=ids, max_new_tokens=limit, eos_token_id=0, pad_token_id=0)
    return tokenizer.decode(made[0, ids.shape[1] :]).removesuffix(tiny_models.END)


def test_answers_are_those_of_a_plain_greedy_loop(home, first):
    evaluation, rows, log = first
    tokenizer, model = AutoTokenizer.from_pretrained(home.root / "base"), home.run("run").model
    tuned = AutoPeftModelForCausalLM.from_pretrained(model)
    assert [row["output"] for row in rows] == [one_by_one(tuned, tokenizer, row["prompt"]) for row in rows]
    with tuned.disable_adapter():
        assert [row["base_output"] for row in rows] == [one_by_one(tuned, tokenizer, row["prompt"]) for row in rows]
    (unscored,) = (row for row in rows if not row["scores"])
    whole = [row for row in rows if row is not unscored]
    assert unscored["reference"].startswith("777") and "exact_match leaves out 1 of 11 answers" in log
    assert {row["reference"] for row in whole} == {"one", "one one", "one one one"}
    for prefix in ("", "base_"):
        right = sum(row[f"{prefix}output"].strip() == row["reference"] for row in whole)
        lengths = sum(len(row[f"{prefix}output"] + row["prompt"]) for row in whole)
        assert (evaluation[f"{prefix}exact_match"], evaluation[f"{prefix}length"]) == (right / 10, lengths / 10)
    assert evaluation["exact_match"] > evaluation["base_exact_match"] and len({row["output"] for row in rows}) > 1
    assert evaluation["cut_answers"] < 11 and "of 11 answers of the base model had not ended" in log
    assert [shown["reference"] for shown in evaluation["generations"]] == [
        row["reference"] + tiny_models.END for row in rows[:3]
    ]


@pytest.mark.parametrize(("nodes", "parallelism"), [(2, "ddp"), (3, "fsdp")])
def test_other_ranks_evaluate_again_and_give_the_same(home, first, nodes, parallelism):
    layout = [f"cluster.nodes={nodes}", f"train.parallelism={parallelism}"]
    ran = run(home, "run", f"eval.metrics=exact_match {parallelism}:length", *layout)
    attempts = ran.result.attempts
    assert [attempt.stage for attempt in attempts].count("train") == 1 and attempts[-1].world_size == nodes
    found = predictions.read(ran.run.predictions)
    assert [row | {"loss": 0} for row in found] == [row | {"loss": 0} for row in first[1]]
    assert all(ran.result.evaluation[name] == first[0][name] for name in ("exact_match", "base_length"))


def test_the_best_step_goes_by_a_generated_metric_and_changed_code_is_scored_again(home):
    (home.root / "code").mkdir()
    given = ["eval.metrics=theirs:length", "train.code=code", "train.max_steps=2", "train.eval_steps=1"]
    for value in (1, 2):
        (home.root / "code/theirs.py").write_text(f"def length(output, reference):\n    return {value}{' ' * value}\n")
        ran = run(home, "best", *given, "train.best_metric=length")
        assert ran.result.evaluation["length"] == value
    assert [row["eval_length"] for row in ran.run.metric_rows() if "eval_loss" in row][:1] == [1]
    assert [attempt.stage for attempt in ran.result.attempts] == ["train", "evaluate"]


def test_a_conversation_is_asked_for_its_last_answer_or_its_last_call(space):
    tiny_models.make(space.root / "base", chat_template=tiny_models.CHAT_TEMPLATE)
    call = '{"name": "a", "arguments": {}}'
    chats = [[user("A"), assistant(said), user("B"), assistant("two")] for said in ("one", call)]
    for split in ("train", "test"):
        tiny_models.write_rows(space.root / f"rows/{split}.jsonl", [{"messages": chat} for chat in chats])
    ran = run(space, "run", "eval.metrics=tool_call_match", "data.max_seq_length=128", "train.max_steps=1")
    rows = sorted(predictions.read(ran.run.predictions), key=lambda row: row["reference"])
    assert [(row["prompt"], row["reference"]) for row in rows] == [
        ("<user>\nA<|end|>\n<assistant>\none<|end|>\n<user>\nB<|end|>\n<assistant>\n", "two"),
        ("<user>\nA<|end|>\n<assistant>\n", call),
    ]


@pytest.mark.parametrize(
    ("overrides", "step", "said"),
    [
        (["eval.metrics=absent:score"], "", "eval.metrics: the module absent is not installed"),
        (["eval.metrics=mine:width"], "", "has no function width"),
        (["eval.lm_eval=absent.yaml"], "", "eval.lm_eval: "),
        (["eval.metrics=json_match"], "download", "no evaluation answer holds JSON"),
        (["eval.metrics=exact_match", "data.source=plain.jsonl"], "download", "running text"),
    ],
)
def test_what_cannot_be_scored_is_refused_before_training(home, overrides, step, said):
    tiny_models.write_rows(home.root / "plain.jsonl", [{"text": f"The number {n} is a number."} for n in range(40)])
    ran = run(home, "refused", *overrides, code=2)
    assert ran.last_step == step and said in ran.said("error")


def test_the_merged_model_of_qlora_is_what_the_gate_judges(home):
    ran = run(home, "merged", "model.method=qlora", "lora.merge=true", "train.max_steps=2", "gate.metric=loss")
    found, tokenizer = ran.result.evaluation, AutoTokenizer.from_pretrained(home.root / "base")
    for folder, name in ((ran.run.model / "merged", "loss"), (home.root / "base", "base_loss")):
        model, total = AutoModelForCausalLM.from_pretrained(folder), 0
        for row in map(json.loads, (home.root / "rows/test.jsonl").read_text().splitlines()):
            prompt, response = map(tokenizer.encode, (row["prompt"] + "\n", row["response"] + tiny_models.END))
            ids, labels = (torch.tensor([start + response])[:, :48] for start in (prompt, [-100] * len(prompt)))
            total += model(input_ids=ids, labels=labels).loss.item() * (ids.shape[1] - len(prompt))
        assert found[name] == pytest.approx(total / found["tokens"], 1e-5)
    assert ran.result.gate.value == found["loss"] != pytest.approx(found["adapter_loss"], 1e-4)


@pytest.mark.parametrize("architecture", ["llama", "mamba", "rwkv"])
def test_a_batch_gets_the_answers_of_its_prompts_alone(tmp_path, architecture):
    own = {"attention_hidden_size": 64} if architecture == "rwkv" else {"initializer_range": 0.3}
    model = AutoModelForCausalLM.from_pretrained(tiny_models.make(tmp_path, architecture, **own))
    prompts, stops = [list(range(20 + n, 22 + 2 * n)) for n in range(5)], list(range(2, 40))
    generator = generation.Generator(model, stops)
    generator.try_short_cuts()
    batches = generator.batches(list(map(len, prompts)), LIMIT)
    assert len(batches) == (5 if architecture == "rwkv" else 1)  # it takes padding for text
    for batch in ([prompts[index] for index in batch] for batch in batches):
        options = {"max_new_tokens": LIMIT, "eos_token_id": stops, "pad_token_id": 0}
        alone = [model.generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist() for prompt in batch]
        assert generator(batch, LIMIT) == alone


def test_lm_eval_gives_its_own_score(home, first, monkeypatch):
    (home.root / "tasks").mkdir()
    (home.root / "tasks/parity.yaml").write_text(TASK)
    tiny_models.write_rows(home.root / "tasks/parity.jsonl", [{"n": n} for n in range(13)])
    given = ["eval.lm_eval=tasks/parity.yaml", "cluster.nodes=2", "train.parallelism=fsdp"]
    monkeypatch.setattr(eval_settings, "ask", lambda question, *given: pkgutil.resolve_name(question)(*given))
    with mock.patch.dict(os.environ, HF_HUB_OFFLINE="1"):
        assert "Did you mean 'parity_acc'?" in run(home, "run", *given, "gate.metric=parity_ac", code=2).said("error")
        ran = run(home, "run", *given, "gate.metric=parity_brier_score", "gate.name=parity")
        from lm_eval import simple_evaluate
        from lm_eval.tasks import TaskManager

        monkeypatch.chdir(home.root / "tasks")
        for prefix, adapter in (("", {"peft": str(ran.run.model)}), ("base_", {})):
            arguments, manager = {"pretrained": str(home.root / "base"), **adapter}, TaskManager(include_defaults=False)
            own = simple_evaluate(
                "hf", arguments, ["parity.yaml"], device="cpu", task_manager=manager, bootstrap_iters=0
            )
            for name in ("acc", "brier_score"):
                wanted = own["results"]["parity"][f"{name},none"]
                assert ran.result.evaluation[f"{prefix}parity_{name}"] == pytest.approx(wanted, 1e-5)
    assert ran.result.gate.passed and ran.result.gate.value == ran.result.evaluation["parity_brier_score"]


def test_lm_eval_generates_with_trained_embeddings(home, space):
    tiny_models.write_rows(space.root / "say.jsonl", [{"n": n} for n in range(3)])
    (space.root / "say.yaml").write_text(GENERATING_TASK)
    tiny_models.write_rows(space.root / "rows/train.jsonl", [{"prompt": "Count", "response": "<X>"}])
    tiny_models.write_rows(space.root / "rows/test.jsonl", [{"prompt": "Count 1", "response": "<X>"}])
    given = [f"model.name={home.root}/base", "model.new_tokens=<X>", "eval.lm_eval=say.yaml", "train.max_steps=1"]
    with mock.patch.object(eval_settings, "ask", return_value={}):
        found = run(space, "run", *given).result.evaluation
    assert found["base_say_exact_match_the_word"] == found["say_exact_match_the_word"] == pytest.approx(2 / 3)


def test_the_missing_extra_is_named(home):
    with mock.patch.dict("sys.modules", lm_eval=None):
        assert "pip install 'trainlane[lm-eval]'" in run(home, "refused", "eval.lm_eval=piqa", code=2).said("error")
