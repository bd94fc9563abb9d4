import json
import math
import shutil

import pytest
import yaml

from tests.support import samples, steps
from tests.support.command import result, trainlane
from trainlane import client
from trainlane.errors import InputError
from trainlane.settings import load
from trainlane.settings.sections.gate import Gate
from trainlane.settings.text import split_overrides
from trainlane.stages import gate
from trainlane.workspace import Workspace

SMALL = ["model.name=mnist-cnn", "train.batch_size=8", "train.epochs=2", "train.eval_epochs=0"]
WORSE = "train.learning_rate=1e-9"


def current(space, name="quickstart"):
    return str((space.models / name / "current").readlink())


def test_three_runs_as_a_schedule_would_start_them(space, digits, web, tmp_path):
    source = web.put("/digits.tgz", samples.tar_bytes(samples.files_of(digits)))
    recipe = {"data": {"source": source}, "gate": {"metric": "accuracy", "min": 0.1}}
    (tmp_path / "digits.yaml").write_text(yaml.safe_dump(recipe))
    command = ["run", tmp_path / "digits.yaml", *SMALL, "--workspace", space.root, "--name", "nightly-*"]

    assert str(space.models / "digits/v0001") in trainlane(*command).stdout
    assert "reusing" in trainlane(*command).stdout and len(web.transfers) == 1
    assert current(space, "digits") == "v0002"
    refusal = trainlane(*command, WORSE, code=3).stderr

    first, second, third = map(result, space.runs())
    assert [run["status"] for run in (first, second, third)] == ["succeeded", "succeeded", "rejected"]
    assert [run["dataset"]["reused"] for run in (first, second, third)] == [False, True, True]
    assert third["gate"]["compared_value"] == second["evaluation"]["accuracy"] > third["evaluation"]["accuracy"]
    assert "is worse than v0002's" in refusal and "is worse than v0002" in space.runs()[2].report.read_text()
    assert current(space, "digits") == "v0002" and not (space.models / "digits/v0003").exists()

    assert "now v0001" in trainlane("rollback", "digits", "--workspace", space.root).stdout
    assert "v0001 (current)" in trainlane("models", "--workspace", space.root).stdout
    listed = trainlane("runs", "--workspace", space.root).stdout.splitlines()
    assert [line.split()[1] for line in listed[1:]] == ["succeeded", "succeeded", "rejected"]


@pytest.fixture(scope="module")
def published(tmp_path_factory, digits):
    space = Workspace.at(tmp_path_factory.mktemp("published"))
    steps.run(space, "good", f"data.source={digits}", *SMALL, "train.label_smoothing=0.1", "gate.metric=loss")
    return space


@pytest.fixture
def moved(published, space):
    shutil.copytree(published.root, space.root, symlinks=True)
    return space


def test_a_version_holds_the_model_its_card_and_its_provenance(moved):
    version = moved.models / "quickstart/current"
    assert (version / "model.safetensors").read_bytes() == (moved.run("good").model / "model.safetensors").read_bytes()
    made = json.loads((version / "provenance.json").read_text())
    assert made["run"] == "good" and made["dataset_digest"] == result(moved.run("good"))["dataset"]["digest"]
    card = (version / "README.md").read_text()
    assert yaml.safe_load(card.split("---")[1])["pipeline_tag"] == "image-classification" and "`accuracy`" in card


def test_a_published_model_predicts_without_its_run_and_refuses_a_cut_photo(moved, tmp_path):
    shutil.rmtree(moved.run("good").path)
    (photo,) = samples.class_folders(tmp_path / "in", {"cat": 1}, (200, 200), "jpg").glob("*/*")
    (answer,) = client.predict("quickstart", [photo], workspace=moved.root)
    assert answer["output"] in answer["probabilities"]
    photo.write_bytes(photo.read_bytes()[:-40])
    with pytest.raises(InputError, match="truncated"):
        client.predict("quickstart/v0001", [photo], workspace=moved.root)


def test_on_new_data_the_current_model_is_evaluated_again(moved, tmp_path):
    source = samples.idx_folder(tmp_path / "new", test=40, seed=5)
    ran = steps.run(
        moved, "bad", f"data.source={source}", *SMALL, "model.name=resnet8", WORSE, "gate.metric=loss", code=3
    )
    verdict, before = ran.result.gate, result(moved.run("good"))["evaluation"]["loss"]
    assert [attempt.name for attempt in ran.result.attempts] == ["train-1"]
    assert "evaluating the current model, v0001" in ran.run.attempt("train-1").log(0).read_text()
    assert verdict.compared_value != before and verdict.compared_value < verdict.value
    assert ran.result.evaluation["loss"] == verdict.value and current(moved) == "v0001"


def test_a_model_that_cannot_be_compared_is_refused_until_the_user_says_otherwise(moved, tmp_path):
    source = samples.class_folders(tmp_path / "pets", {"cat": 6, "dog|<b>": 6})
    given = [f"data.source={source}", *SMALL, "gate.metric=loss"]
    assert "their classes differ" in steps.run(moved, "pets", *given, code=3).result.error
    assert steps.run(moved, "pets", *given, "gate.no_worse=false").result.error is None
    assert "was not compared with v0001" in result(moved.run("pets"))["gate"]["reason"]
    assert current(moved) == "v0002" and "`dog <b>`" in (moved.models / "quickstart/v0002/README.md").read_text()


def test_running_again_neither_publishes_twice_nor_undoes_a_rollback(moved, digits):
    given = [f"data.source={digits}", *SMALL, WORSE, "gate.metric=loss", "gate.tolerance=10"]
    assert steps.run(moved, "second", *given).result.gate.published == "models/quickstart/v0002"
    assert client.rollback("quickstart", workspace=moved.root).version == "v0001"
    assert steps.run(moved, "second", *given).result.gate.published == "models/quickstart/v0002"
    assert [(m.version, m.current) for m in client.models(workspace=moved.root)] == [("v0001", True), ("v0002", False)]
    assert client.rollback("quickstart", "1", workspace=moved.root).version == "v0001"
    with pytest.raises(InputError, match="no earlier version"):
        client.rollback("quickstart", workspace=moved.root)
    (moved.models / "quickstart/v0002/model.safetensors").write_bytes(b"")
    with pytest.raises(InputError, match="has changed"):
        client.rollback("quickstart", "v0002", workspace=moved.root)
    assert current(moved) == "v0001"


def test_a_failed_copy_leaves_current_alone_and_a_rerun_completes_the_version(moved, digits, web, monkeypatch):
    variables = {"AWS_S3_ENDPOINT": web.url, "AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "b"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    given = [f"data.source={digits}", *SMALL, "gate.metric=loss", "gate.no_worse=false"]
    failed = steps.run(moved, "next", *given, "gate.copy_to=s3://missing/models", code=1).result
    assert failed.status == "failed" and "current model stays" in failed.error and current(moved) == "v0001"
    assert steps.run(moved, "next", *given).result.status == "succeeded" and current(moved) == "v0002"


@pytest.mark.parametrize(
    ("bounds", "value", "passed"),
    [({"min": 0.5}, 0.5, True), ({"min": 0.5}, 0.49, False), ({"max": 2}, 2.1, False), ({"max": 2}, math.nan, False)],
)
def test_bounds(bounds, value, passed):
    assert gate.by_bounds(Gate(metric="mine", **bounds), {"mine": value}).passed == passed


@pytest.mark.parametrize(
    ("recipe", "overrides"),
    [
        ("quickstart", "gate.require=macro_f1>=0.8,loss<1e0,accuracy>0.5"),
        ("quickstart", "gate.require=macro_f1 >= 0.8, loss<1e0 accuracy> 0.5 train.epochs=2"),
        ("quickstart", "gate.require=[macro_f1>=0.8, 'loss < 1e0', accuracy>0.5]"),
        ("model: {name: resnet8}\ngate:\n  require:\n  - macro_f1 >= 0.8\n  - loss<1e0\n  - accuracy>0.5", ""),
    ],
)
def test_conditions_turn_the_gate_on_and_each_that_fails_is_named(recipe, overrides):
    settled = gate.settled(load(recipe, split_overrides(overrides)), None).gate
    verdict = gate.by_bounds(settled, {"accuracy": 0.5, "macro_f1": 0.8, "loss": 1.0})
    assert (verdict.metric, verdict.passed) == ("accuracy", False)
    assert [condition.passed for condition in verdict.conditions] == [True, False, False]
    assert verdict.reason == "loss 1 fails the condition loss<1e0; accuracy 0.5 fails the condition accuracy>0.5"


def test_for_a_users_task_the_first_condition_gives_the_metric_and_its_direction():
    settled = gate.settled(load("quickstart", split_overrides("task=a:B gate.require=gap<=2 size>=1")), None).gate
    assert (settled.metric, settled.higher_is_better, len(settled.require)) == ("gap", False, 2)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["gate.min=0.9"], "gate.metric"),
        (["gate.metric=perplexity"], "The evaluation has accuracy"),
        (["gate.metric=mine", "task=mine:Task"], "gate.better"),
        (["gate.metric=loss", "gate.min=2", "gate.max=1"], "no model could pass"),
        (["gate.metric=loss", "gate.confidence=95"], "such as 0.95"),
        (["gate.require=macro_f1"], "put quotes around it"),
        (["gate.require=macro_f1=>0.8"], "such as macro_f1>=0.8"),
        (["gate.require=[loss<1, macro_fl>=0.8]"], "has 'macro_fl>=0.8'.*Did you mean 'macro_f1'"),
        (["gate.metric=loss", "gate.name=../x"], "only letters"),
        (["gate.metric=loss", "gate.copy_to=/mnt/models"], "s3://"),
    ],
)
def test_a_gate_that_cannot_work_is_refused_in_planning(overrides, message):
    with pytest.raises(InputError, match=message):
        gate.settled(load("quickstart", overrides), None)
