"""What the report says of the model: its verdict, its weakest classes, its mistakes, and what has changed."""

import base64
import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image

from tests.support import samples, steps, tiny_models, tuning
from tests.support.reports import MARKUP, Parsed, attempt, make_run, shown
from trainlane import client
from trainlane.data.shards.format import DAMAGED
from trainlane.evaluation import classes, metrics, paired, predictions
from trainlane.report import charts, learning, verdict
from trainlane.report.facts import Facts
from trainlane.stages import evaluate, results
from trainlane.workspace import RunFolder, Workspace
from trainlane.workspace.records import Condition, DatasetUse, Verdict


def numbered(rows):
    return [{"id": f"{index:016x}", "index": index, **row} for index, row in enumerate(rows)]


def answers(*groups):
    """From (label, prediction, how many). Later answers are surer."""
    pairs = [(label, said) for label, said, count in groups for _ in range(count)]
    return numbered(
        {"label": label, "prediction": said, "confidence": place / len(pairs), "loss": 1.0, "in_top5": True}
        for place, (label, said) in enumerate(pairs)
    )


def finish(run, rows, status="succeeded", **fields):
    predictions.write(run.predictions, rows)
    tables = classes.tables(rows, []) if "label" in rows[0] else {}
    results.write(run, status=status, evaluation={"samples": len(rows), **metrics.values(rows), **tables}, **fields)
    return run


def judged(run, pairs, metric, **fields):
    predictions.write(run.current_predictions, [theirs for _, theirs in reversed(pairs)])
    found = paired.compare(pairs, metric, higher_is_better=True)
    return Verdict(reason="so it is", metric=metric, value=1, compared_with="v0007", comparison=found, **fields)


def in_order(text, *parts):
    return [text.index(part) for part in parts] == sorted(map(text.index, parts))


def test_the_page_leads_with_the_interval_the_weakest_class_and_the_surest_mistake(space):
    rows = answers(("cat", "cat", 45), ("cat", "dog", 5), ("dog", "dog", 35), ("dog", "cat", 15))
    run = finish(make_run(space), rows, test={"samples": 40, "accuracy": 0.75})
    assert in_order(
        shown(run),
        "Succeeded: accuracy 80.00%",
        "(95% interval 71.12% to 86.66%) on 100 evaluation samples",
        "dog 70.0% 35 of 50 cat (15) cat 90.0% 45 of 50 dog (5)",
        "accuracy 80.00% test 75.00% macro F1 79.80% lowest class recall 70.00%",
        "20 of 100 answers were wrong",
        "dog said cat 99%",
        "cat said dog 49%",
        "Speed",
    )
    assert verdict.statements(Facts(run))[0].level == "ok"


def test_a_refused_model_is_set_beside_the_current_one(space):
    ours = answers(("cat", "dog", 20), ("cat", "cat", 10), ("dog", "dog", 30), ("new", "new", 9))
    theirs = answers(("cat", "cat", 30), ("dog", "dog", 28), ("dog", "cat", 2))
    run, conditions = make_run(space, "run", "gate.metric=accuracy"), [Condition(text="loss<1", value=1, passed=False)]
    gate = judged(run, list(zip(ours, theirs, strict=False)), "accuracy", passed=False, conditions=conditions)
    assert in_order(
        shown(finish(run, ours, "rejected", gate=gate)),
        "Rejected: accuracy 71.01%, worse than v0007",
        f"{100 * gate.comparison.interval[0]:+.1f} {100 * gate.comparison.interval[1]:+.1f} -30.0 points",
        "worse same as v0007 better 66.67% against 96.67% on the same 60 samples",
        "not met: loss<1",
        "Worse than v0007 20 of 60 compared samples.",
        "cat 30 of 30 10 of 30 -66.7 points cat now dog 28% was cat 32%",
        "Better than v0007 2 of 60 compared samples.",
        "dog 28 of 30 30 of 30 +6.7 points",
    )
    other = finish(make_run(space, "other"), theirs, test={"accuracy": 0.5})
    table = " ".join(str(client.compare([run.path, other.path])).split())
    assert all(row in table for row in ("gate worse than v0007 -", "'cat' (10 of 30) 'dog' (28 of 30)", "- 50.00%"))


def test_a_language_model_shows_its_answers_and_no_part_of_a_secret(space, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", secret := "s3cr3t" * 8)

    def row(output, loss):
        texts = {"prompt": f"{'x' * 330}{secret}{'y' * 900}", "reference": MARKUP, "output": output}
        return {**texts, "base_output": "um", "loss": loss, "tokens": 2, "scores": {"exact_match": int(output == "ok")}}

    ours = numbered([row("ok", 9.0), row("near", 1.0), row("far", 5.0)])
    theirs = numbered([row("old", 1.0), row("ok", 1.0), row("old", 1.0)])
    run = make_run(space, "run", "eval.metrics=[exact_match]", recipe="lora")
    gate = judged(run, list(zip(ours, theirs, strict=True)), "exact_match", passed=True)
    text = shown(finish(run, ours, gate=gate))
    assert "s3cr3t" not in text and in_order(
        text,
        "exact match 33.33%, too few samples to compare with v0007",
        "2 of 3 answers were wrong",
        f"Reference {MARKUP} Answer far Base model um",
        "Answer near Base model um",
        "Worse than v0007 1 of 3",
        "Answer near Answer of v0007 ok",
        "Better than v0007 1 of 3",
        "Answer ok Answer of v0007 old",
    )
    text = shown(finish(run, [row | {"base_scores": {"exact_match": 0}} for row in ours]))
    assert in_order(text, "Worse than the base model 0 of 3", "Better than the base model 1 of 3", "base model um")


def test_an_overfitted_run_says_so_and_marks_the_exported_step(space):
    rows = [{"step": 20 * n, "eval_loss": loss} for n, loss in enumerate([2.0, 1.0, 1.5, 2.0, 2.5], 1)]
    run = make_run(space, rows=rows)
    run.save_state(run.state().model_copy(update={"trained_steps": 100}))
    results.write(run, status="succeeded", evaluation={"loss": 2.5})
    assert "Succeeded with a warning" in shown(run) and "step 100 is clearly worse than step 40" in shown(run)
    run.save_state(run.state().model_copy(update={"exported_step": 40}))
    results.write(run, status="succeeded", evaluation={"loss": 1.0})
    assert "Succeeded: loss 1" in shown(run) and "step 40 was exported" in shown(run)
    (chart,) = learning.curves(Facts(run))
    assert chart.mark == chart.lines[0].dots[1][0] and chart.lines[0].dots[-1][2] == "2.5 at step 100"


@pytest.mark.parametrize("count", [5, 6])
def test_top_five_needs_more_than_five_classes(space, count):
    run = make_run(space, rows=[{"step": step, "eval_top5_accuracy": 1.0} for step in (1, 2)])
    text = shown(finish(run, answers(*((str(n), str(n), 2) for n in range(count)))))
    assert ("top-5" in text) == ("Top-5" in text) == (count > 5)


@pytest.mark.parametrize(("values", "top"), [([1, 1], 1), ([0.95], 1), ([0.3, 1], 1), ([0, 0], 1), ([100, 100], 100)])
def test_no_axis_passes_the_whole(values, top):
    assert float(charts.chart("", {"": list(enumerate(values))}).y_ticks[-1][1]) == top


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:-20],
        lambda text: text.partition("\n")[2],
        lambda text: text.replace('"prediction"', '"other"', 1),
        lambda text: text.replace('"index": 0', '"index": null'),
        lambda text: text.replace('"cat"', "[]", 1),
        lambda text: text.replace('"loss"', '"scores": 3, "loss"', 1),
    ],
)
def test_damaged_predictions_cost_only_the_interval_and_the_samples(space, damage):
    run = finish(make_run(space), answers(("cat", "cat", 9), ("dog", "dog", 2), ("dog", "cat", 1)))
    run.predictions.write_text(damage(run.predictions.read_text()))
    results.write_report(run)
    assert all(part in shown(run) for part in ("accuracy 91.67% on 12", "dog 66.7%", "predictions.jsonl is damaged"))


def test_a_thousand_classes_give_a_small_page(space):
    rows = answers(*((f"c{n}", said, 1) for n in range(1000) for said in (f"c{max(n, 4)}", "c999")))
    text = shown(run := finish(make_run(space), rows))
    assert "never right on 4 classes: 'c0' (0 of 2), 'c1' (0 of 2), 'c2' (0 of 2) and 1 more." in text
    assert "The weakest 10 of 1,000" in text and run.report.stat().st_size < 100_000


def test_an_evaluation_has_no_part_on_training_and_knows_its_data(space):
    found = []
    for name in ("one", "two"):
        (space.root / "evaluations").mkdir(parents=True, exist_ok=True)
        made = make_run(space, name, "gate.metric=accuracy", attempts=[attempt(stage="evaluate")])
        found.append(RunFolder(made.path.rename(space.root / "evaluations" / name)))
        data = DatasetUse(path="", reused=False, digest=name)
        text = shown(finish(found[-1], answers(("cat", "cat", 3), ("dog", "dog", 1)), dataset=data))
        assert "Nothing was trained. It has accuracy 100.00%" in text
        assert "Network and speed" not in text and "yet to judge" not in text
    assert "different data" in str(client.compare([run.path for run in found]))


def test_kfp_gets_the_test_splits_figures_too():
    found = evaluate.scores({"accuracy": 0.5}, {"accuracy": 0.25, "loss": float("nan"), "per_class": []})
    assert found.scalars == {"accuracy": 0.5, "test_accuracy": 0.25}


@pytest.fixture(scope="module")
def untrained(tmp_path_factory):
    """A model that gives one answer, for photos whose shade tells their class."""
    folder = tmp_path_factory.mktemp("untrained")
    files = {
        f"{split}/{name}/{n}<b>.jpg": samples.saved(Image.new("RGB", (600 + n, 400), (shade + place,) * 3), "JPEG")
        for place, split in enumerate(("train", "val"))
        for name, shade in (("dark", 40), ("light", 220))
        for n in range(3)
    }
    options = ["data.classes=[]", "data.image_size=16", "train.max_steps=1", "train.learning_rate=1e-9"]
    source = samples.write(folder / "photos", files)
    return steps.run(Workspace.at(folder / "workspace"), "run", f"data.source={source}", *options)


def test_a_class_that_is_never_right_is_a_warning_and_its_mistakes_are_pictures(untrained):
    wrong = [row for row in predictions.read(untrained.run.predictions) if row["label"] != row["prediction"]]
    (name,) = {row["label"] for row in wrong}
    warning, text = f"never right on 1 class: '{name}' (0 of 3)", shown(untrained.run, pictures=3)
    assert warning in untrained.said("warning") and warning in text and "Succeeded with warnings" in text
    assert verdict.statements(Facts(untrained.run))[0].level == "warning"
    for link in Parsed(untrained.run.report.read_text()).links[1:]:
        picture = Image.open(io.BytesIO(base64.b64decode(link.partition(",")[2])))
        assert picture.size == pytest.approx((144, 96), abs=1)
        assert np.mean(picture) == pytest.approx({"dark": 40, "light": 220}[name], abs=4)


@pytest.mark.parametrize("fate", ["gone", "without a shard", "rewritten"])
def test_the_mistakes_are_named_without_the_dataset(untrained, space, fate):
    shutil.copytree(untrained.run.workspace.root, space.root)
    run = space.run("run")
    dataset = Facts(run).dataset
    if fate == "gone":
        shutil.rmtree(dataset)
    elif fate == "rewritten":
        manifest = json.loads((dataset / "manifest.json").read_text())
        (dataset / "manifest.json").write_text(json.dumps(manifest | {"classes": ["a", "b"]}))
    else:
        next(dataset.glob("eval-*.tar")).unlink()
    results.write_report(run)
    assert shown(run).count(" said ") == 3 and not (dataset / DAMAGED).exists()


def test_without_answers_a_language_models_worst_samples_are_decoded_from_its_dataset(space, tmp_path):
    rows = [{"prompt": f"Count <b>{n}</b>", "response": "one two " * (n + 1) + "end"} for n in range(6)]
    lines = "".join(json.dumps(row) + "\n" for row in rows)
    source = samples.write(tmp_path / "rows", {"train.jsonl": lines.replace("Count", "Say"), "test.jsonl": lines})
    run = tuning.tuned(space, tiny_models.make(tmp_path / "base"), source, "train.max_steps=1").run
    worst = max(predictions.read(run.predictions), key=lambda row: row["loss"])
    row = rows[int(worst["source"].rpartition(" ")[2]) - 1]
    first = shown(run).partition("Worst samples")[2].split("Sample ")[1]
    assert f"{worst['source']} Prompt {row['prompt']} Reference {row['response']}" in first
    (run.model / "tokenizer.json").unlink()
    results.write_report(run)
    assert f"{worst['source']} Sample" in shown(run)
