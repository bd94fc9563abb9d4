"""The gate compares two models on samples that neither was trained on, each with its own code."""

import pkgutil
import shutil
from unittest import mock

import pytest
from PIL import Image

from tests.support import samples, steps, tiny_models
from trainlane import client
from trainlane.client.cleaning import clean
from trainlane.data.images import codec
from trainlane.evaluation import predictions
from trainlane.stages.task_code import TaskCode
from trainlane.tasks.causal_lm import preparation
from trainlane.workspace import Workspace

SMALL = ["model.name=mnist-cnn", "train.batch_size=16", "train.eval_epochs=0", "train.save_epochs=0"]
NIGHTLY = [*SMALL, "train.epochs=2", "data.eval_fraction=0.4", "gate.metric=accuracy", "gate.confidence=0.95"]
LENIENT = [*SMALL, "train.max_steps=1", "gate.metric=loss", "gate.tolerance=100"]
PICTURES, LABELS = samples.pictures(400)


def put(folder, numbers, label_of=lambda number: LABELS[number]):
    files = {f"c{label_of(n)}/{n}.png": samples.saved(Image.fromarray(PICTURES[n]), "PNG") for n in numbers}
    return samples.write(folder, files)


def of_classes(count, start, stop):
    return [number for number in range(start, stop) if LABELS[number] < count]


def pixels(ran, split):
    """From the shards, and not from the ids that the gate goes by."""
    stored = samples.stored(ran.run.workspace.root / ran.result.dataset.path, split)
    return [codec.decode(content, "", 1).tobytes() for content, _ in stored]


def compared(ran):
    held_out = pixels(ran, "eval")
    return {held_out[row["index"]] for row in predictions.read(ran.run.current_predictions)}


def test_five_nights_of_growing_data(space, tmp_path):
    source, nights = tmp_path / "photos", []

    def night(*extra, code=0):
        nights.append(steps.run(space, f"night-{len(nights)}", f"data.source={source}", *NIGHTLY, *extra, code=code))
        return nights[-1].result.gate

    put(source, of_classes(3, 0, 160))
    assert night("data.eval_fraction=0.3").comparison is None  # so it trains on some that are later held out
    put(source, of_classes(3, 160, 176))
    assert night().comparison.trained_on > 0
    put(source, [*of_classes(3, 176, 192), *range(3, 120, 4)])
    added = night().comparison
    assert added.of_new_classes == nights[2].result.evaluation["per_class"][3]["samples"] > 0
    put(source, range(192, 210))
    shutil.copytree(source, tmp_path / "sound")
    shutil.rmtree(source)
    numbers = sorted(int(path.stem) for path in tmp_path.glob("sound/*/*"))
    held_out = set(pixels(nights[2], "eval"))  # their labels have been checked
    put(source, numbers, lambda n: LABELS[n] if PICTURES[n].tobytes() in held_out else (LABELS[n] + 1) % 4)
    refused = night(code=3)
    assert (refused.comparison.finding, refused.current) == ("worse", "v0003") and "is worse by" in refused.reason
    shutil.rmtree(source)
    put(source, [*numbers, *range(210, 230)])
    assert night().published == "models/quickstart/v0004"

    for new, current in ((1, 0), (2, 1), (3, 2), (4, 2)):
        trained = {*pixels(nights[new], "train"), *pixels(nights[current], "train")}
        used, found = compared(nights[new]), nights[new].result.gate.comparison
        assert len(used) == found.samples >= 20 and not used & trained
        assert found.samples + found.trained_on + found.of_new_classes == nights[new].result.evaluation["samples"]
    card = (space.models / "quickstart/v0003/README.md").read_text()
    assert "## Compared with v0002" in card and f"{added.of_new_classes} of new classes" in card


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return put(tmp_path_factory.mktemp("photos"), range(60))


@pytest.fixture(scope="module")
def original(tmp_path_factory, photos):
    space = Workspace.at(tmp_path_factory.mktemp("published"))
    return steps.run(space, "first", f"data.source={photos}", *LENIENT)


@pytest.fixture
def moved(original, space):
    shutil.copytree(original.run.workspace.root, space.root, symlinks=True)
    return space


@pytest.fixture
def resplit(photos):
    return [f"data.source={photos}", *LENIENT, "data.eval_fraction=0.5"]


def test_what_a_model_and_its_starting_weights_were_trained_on_outlasts_cleaning(moved, original, resplit, tmp_path):
    copy = shutil.copy(moved.models / "quickstart/v0001/model.safetensors", tmp_path)
    child = steps.run(moved, "child", *resplit, f"model.weights={copy}", "gate.no_worse=false")
    trained = {*pixels(original, "train"), *pixels(child, "train")}
    later = [*resplit, "data.eval_fraction=0.9"]
    steps.run(moved, "third", *later, "gate.no_worse=false")
    clean(lambda offered: True, days=0, workspace=moved.root)
    assert len(list(moved.datasets.glob("[!.]*"))) == 1
    client.rollback("quickstart", workspace=moved.root)
    ran = steps.run(moved, "fourth", *later, "train.seed=1")
    assert compared(ran) == set(pixels(ran, "eval")) - trained and "is gone" not in ran.result.gate.reason


@pytest.mark.parametrize("has_dataset", [True, False])
def test_a_version_for_which_nothing_was_kept_is_looked_up_in_its_dataset(moved, original, resplit, has_dataset):
    shutil.rmtree(moved.models / "quickstart/kept")
    if not has_dataset:
        shutil.rmtree(moved.datasets)
    ran = steps.run(moved, "next", *resplit)
    assert ("models/quickstart/v0001 is gone" in ran.result.gate.reason) != has_dataset
    assert compared(ran).isdisjoint(pixels(original, "train")) == has_dataset


def test_too_few_samples_refuse_a_model_only_where_a_confidence_is_asked_for(moved, photos):
    given = [f"data.source={photos}", *LENIENT, "train.seed=1"]
    assert "too few samples" in steps.run(moved, "next", *given, "gate.confidence=0.95", code=3).result.error
    result = steps.run(moved, "next", *given).result
    assert result.gate.comparison.finding == "too few samples"
    assert [attempt.name for attempt in result.attempts] == ["train-1"]
    assert not moved.run("next").attempt("train-1").predictions.exists()  # those of the current model were stored


@pytest.mark.parametrize("kept", [0, 300])
def test_predictions_that_are_lost_or_cut_are_made_again_for_the_gate(moved, resplit, kept):
    refused = steps.run(moved, "next", *resplit, "gate.max=0", code=3)
    refused.run.predictions.write_bytes(refused.run.predictions.read_bytes()[:kept])
    assert steps.run(moved, "next", *resplit).result.gate.comparison.trained_on > 0


def test_a_language_model_is_compared_only_on_prompts_like_its_own(space):
    tiny_models.make(space.root / "base", "gpt2")
    given = ["model.name=base", "data.source=rows.jsonl", "data.max_seq_length=32", "train.max_steps=1"]
    given += ["train.eval_epochs=0", "gate.metric=loss", "gate.tolerance=100", "data.eval_fraction=0.3"]

    def run(name, rows, *extra, code=0):
        tiny_models.write_rows(
            space.root / "rows.jsonl", [{"prompt": f"Say {n}", "response": "no"} for n in range(rows)]
        )
        with mock.patch.object(preparation, "ask", lambda question, *given: pkgutil.resolve_name(question)(*given)):
            return steps.run(space, name, *given, *extra, recipe="lora", code=code).result

    first, grown = run("first", 40), run("grown", 50, "data.eval_fraction=0.6", "data.max_seq_length=30").gate
    assert grown.comparison.trained_on > 0 and grown.comparison.samples >= first.evaluation["samples"]
    assert "max_seq_length has changed" in grown.reason
    assert "data.special_tokens has changed" in run("other", 50, "data.special_tokens=text", code=3).error


def test_a_renamed_class_is_named(moved, photos, tmp_path):
    source = shutil.copytree(photos, tmp_path / "renamed")
    (source / "c1").rename(source / "other")
    assert "lost or renamed 'c1'" in steps.run(moved, "next", f"data.source={source}", *LENIENT, code=3).result.error


TASK = """
from torch import nn
from torch.nn.functional import cross_entropy
from trainlane.api import Task

WIDTH = 8

def losses(logits, labels):
    return cross_entropy(logits, labels, reduction="sum")

class Mine(Task):
    def build(self):
        inputs = self.shape[0] * self.shape[1] * self.shape[2]
        return nn.Sequential(nn.Flatten(), nn.Linear(inputs, WIDTH), nn.Linear(WIDTH, len(self.classes)))

    def score(self, model, batch):
        return {"loss": losses(model(batch["images"]), batch["labels"]), "count": len(batch["labels"])}
"""
WIDER, RESCORED = ("WIDTH = 8", "WIDTH = 9"), ("return cross_entropy", "return 2 * cross_entropy")


def test_a_users_task_is_scored_with_the_code_that_built_it(space, tmp_path):
    def run(name, source, text, *extra, code=0):
        samples.write(tmp_path / "code", {"mine.py": text})
        given = ["task=mine:Mine", f"train.code={tmp_path}/code", f"data.source={source}", "data.eval_fraction=0.3"]
        return steps.run(space, name, *given, *LENIENT, *extra, code=code)

    def losses(path):
        return {row["id"]: row["scores"]["loss"] for row in predictions.read(path)}

    source = put(tmp_path / "photos", [number for number in range(60) if LABELS[number]])
    first = run("first", source, TASK)
    before = losses(first.run.predictions)
    shutil.rmtree(first.run.path)
    put(source, range(0, 60, 4))  # a class that renumbers the others
    wider = run("wider", source, TASK.replace(*WIDER), "data.image_size=8")
    now = losses(wider.run.current_predictions)
    assert now == pytest.approx({name: before[name] for name in now}) and wider.result.gate.comparison.of_new_classes

    doubled = run("doubled", source, TASK.replace(*WIDER).replace(*RESCORED), "data.image_size=8").result.gate
    assert doubled.compared_value == pytest.approx(2 * wider.result.evaluation["loss"])
    assert "have both changed" in run("both", source, TASK, code=3).result.error

    shutil.rmtree(space.run("doubled").path)
    (space.models / "quickstart/kept/v0003/code/mine.py").write_text(TASK)
    put(source, range(60, 68))
    assert "its code was not kept" in run("lost", source, TASK, "cluster.max_restarts=0", code=3).result.error


@pytest.mark.parametrize(
    ("change", "scores_alike", "builds_alike"),
    [(WIDER, True, False), (RESCORED, False, True), (("WIDTH = 8", "WIDTH=8  # enough"), True, True)],
)
def test_a_change_is_traced_to_the_model_or_to_its_score(tmp_path, change, scores_alike, builds_alike):
    samples.write(tmp_path, {"old": TASK, "new": TASK.replace(*change)})
    old, new = (TaskCode({"mine.py": tmp_path / name}) for name in ("old", "new"))
    assert (new.scores_like(old), new.builds_like(old)) == (scores_alike, builds_alike)


def test_a_change_reaches_the_score_through_an_attribute_that_build_sets(tmp_path):
    text = TASK.replace("        inputs =", "        half = 0.5\n        self.weight = 2 * half\n        inputs =")
    text = text.replace(": losses(", ": self.weight * losses(")
    samples.write(tmp_path, {"old": text, "new": text.replace("0.5", "0.1"), "wider": text.replace(*WIDER)})
    old, new, wider = (TaskCode({"mine.py": tmp_path / name}) for name in ("old", "new", "wider"))
    assert wider.scores_like(old) and not new.scores_like(old)


def test_a_score_that_reads_a_setting_has_the_same_value_of_it_for_both_models(space, photos, tmp_path):
    text = TASK.replace(": losses(", ": self.settings.train.log_steps * losses(")
    given = ["task=mine:Mine", f"train.code={samples.write(tmp_path / 'code', {'mine.py': text})}"]
    given += [f"data.source={photos}", *LENIENT]
    steps.run(space, "first", *given, "train.log_steps=9")
    verdict = steps.run(space, "second", *given, "train.log_steps=1").result.gate
    assert verdict.compared_value == pytest.approx(verdict.value)
