"""predictions.jsonl, from real ranks."""

import numpy as np
import pytest
import torch
from sklearn import metrics as reference

from tests.support import samples, steps
from trainlane.evaluation import metrics, predictions
from trainlane.tasks.image_classification.task import ImageClassification

BRIEF = ["train.max_steps=3", "train.global_batch_size=12", "train.batch_size=4", "train.eval_epochs=0"]
TASK = """
import math
import torch
from trainlane.api import Task

class Mine(Task):
    def build(self):
        return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(math.prod(self.shape), len(self.classes)))

    def score(self, model, batch):
        logits, labels = model(batch["images"]), batch["labels"]
        loss = torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
        return {"loss": loss, "count": len(labels), "mine": METRIC}
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Noise in seven classes, so that the model makes every kind of mistake."""
    folder, chance = tmp_path_factory.mktemp("noise"), np.random.default_rng(0)
    for split, count in (("train", 21), ("val", 23)):
        for number in range(count):
            picture = samples.Image.fromarray(chance.integers(0, 256, (12, 12, 3), np.uint8))
            samples.write(folder, {f"{split}/c{number % 7}/{number}.png": samples.saved(picture, "PNG")})
    return folder


def test_each_sample_has_the_row_that_its_file_gets_alone_and_the_metrics_are_scikit_learns(space, source):
    ran = steps.run(space, "run", f"data.source={source}", "cluster.nodes=3", *BRIEF)
    rows, evaluation = predictions.read(ran.run.predictions), ran.result.evaluation
    assert [row["index"] for row in rows] == list(range(23)) and len({row["id"] for row in rows}) == 23
    files = sorted(source.glob("val/*/*"))
    with torch.no_grad():
        alone = ImageClassification.predict(ran.run.model, list(map(str, files)))
    labels, said = [file.parent.name for file in files], [answer["output"] for answer in alone]
    expected = sorted(zip(labels, said, (max(answer["probabilities"].values()) for answer in alone), strict=True))
    found = sorted((row["label"], row["prediction"], row["confidence"]) for row in rows)
    assert found == [(label, guess, pytest.approx(sure, abs=1e-4)) for label, guess, sure in expected]
    assert evaluation["accuracy"] == pytest.approx(reference.accuracy_score(labels, said))
    assert evaluation["macro_f1"] == pytest.approx(reference.f1_score(labels, said, average="macro"))
    assert evaluation["min_class_recall"] == pytest.approx(min(reference.recall_score(labels, said, average=None)))
    in_top5 = [label in answer["probabilities"] for label, answer in zip(labels, alone, strict=True)]
    assert evaluation["top5_accuracy"] == pytest.approx(np.mean(in_top5))
    assert metrics.values(rows).items() <= evaluation.items()


def with_task(space, source, folder, metric, code=0):
    (folder / "mine.py").write_text(TASK.replace("METRIC", metric))
    own = ["task=mine:Mine", f"train.code={folder}", "cluster.nodes=2"]
    return steps.run(space, "run", f"data.source={source}", *own, *BRIEF, code=code)


@pytest.fixture
def code(tmp_path):
    (tmp_path / "code").mkdir()
    return tmp_path / "code"


def test_a_users_task_gets_a_row_for_each_sample(space, source, code):
    ran = with_task(space, source, code, "labels == 0")
    rows = predictions.read(ran.run.predictions)
    assert sorted(row["scores"]["mine"] for row in rows) == [0] * 19 + [1] * 4
    assert ran.result.evaluation["mine"] == 4 / 23 and ran.result.evaluation["samples"] == 23


def test_a_score_that_depends_on_its_batch_keeps_its_value_and_has_no_rows(space, source, code):
    ran = with_task(space, source, code, "len(labels) ** 2")
    assert ran.result.evaluation["mine"] > 3 and not ran.run.predictions.exists()
    assert "which samples share a batch" in ran.run.attempt("train-1").log(0).read_text()


def test_a_vector_for_each_class_is_refused_before_training(space, source, code):
    ran = with_task(space, source, code, "labels.bincount(minlength=7)", code=2)
    assert "7 values as 'mine'" in ran.said("error") and not ran.run.checkpoint_steps()


def test_two_classes_of_one_name_are_scored_apart(space):
    """ImageNet has two called crane."""

    def run(name, classes):
        given = [f"data.classes=[{','.join(classes)}]", "data.max_samples=12", "data.max_eval_samples=100"]
        return steps.run(space, name, *given, *BRIEF).result.evaluation

    shared, apart = run("shared", "aaaaafghij"), run("apart", "abcdefghij")
    assert [row["class"] for row in shared.pop("per_class")][:3] == ["a", "a (2)", "a (3)"]
    assert shared.items() <= apart.items()
