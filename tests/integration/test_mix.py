"""Several sources in one run."""

import shutil
import signal
from collections import Counter

import numpy as np
import pytest

from tests.support import ranks, samples, steps, tiny_models
from tests.support.tuning import tuned
from trainlane import client
from trainlane.data.images import codec
from trainlane.data.order import Order
from trainlane.data.shards.reader import SplitReader
from trainlane.errors import InputError, TrainlaneError
from trainlane.evaluation import predictions
from trainlane.settings import load


def mix(**weights):
    return f"data.mix=[{', '.join(f'{{source: {name}, weight: {weight}}}' for name, weight in weights.items())}]"


@pytest.fixture
def animals(space):
    """Each class has images of its own shades."""
    for source, classes in {"pets": {"cat": 0, "dog": 100}, "wild": {"bee": 200, "dog": 220}}.items():
        for name, first in classes.items():
            count = 90 if source == "pets" else 12
            samples.write(space.root / source / name, {f"{n}.png": samples.dot(first + n) for n in range(count)})


def shades_of(dataset):
    return np.array([codec.decode(content, "", 1)[0, 0, 0] for content, _ in samples.stored(dataset)], int)


def prepared(space, *overrides):
    return client.prepare("quickstart", overrides, workspace=space.root)


def test_shares_follow_the_weights_and_new_weights_shard_nothing(space, animals):
    alone = prepared(space, "data.source=pets")
    prepared(space, mix(pets=1, wild=1))
    shards = {path: path.stat().st_mtime_ns for path in space.datasets.rglob("*.tar")}
    assert {path.parent for path in shards} > {alone} and len(shards) == 4
    for weight in (0.03, 0.25, 0.7):
        dataset = prepared(space, mix(pets=1 - weight, wild=weight))
        shades, reader = shades_of(dataset), SplitReader(dataset, "train")
        assert (shades >= 200).mean() == pytest.approx(weight, abs=0.01)
        assert set(shades) > set(samples.shades(alone))
        names = np.array(samples.manifest(dataset).classes)[reader.labels()]
        assert (names == np.select([shades < 100, (shades >= 200) & (shades < 220)], ["cat", "bee"], "dog")).all()
        order = Order(len(shades), reader.sample_bytes, 16, 0)
        early = np.concatenate([order.batch(step) for step in range(6)])
        assert (shades[early] >= 200).mean() == pytest.approx(weight, abs=0.15)  # not one source after the other
    assert shards == {path: path.stat().st_mtime_ns for path in space.datasets.rglob("*.tar")}


def test_a_damaged_shard_is_its_own_datasets_to_write_again(space, animals):
    dataset, tar = prepared(space, mix(pets=1, wild=1)), prepared(space, "data.source=wild") / "train-000000.tar"
    tar.write_bytes(bytes(tar.stat().st_size))
    with pytest.raises(TrainlaneError, match="Run again"):
        shades_of(dataset)
    assert len(shades_of(prepared(space, mix(pets=1, wild=1)))) > 300


def test_a_killed_run_on_a_mix_resumes_exactly_and_not_with_other_weights(space, animals):
    given = ["train.mixup=0.4", "train.cutmix=1", "train.ema=0.9", "train.batch_size=8", "train.save_steps=3"]
    given += ["train.max_steps=12", mix(pets=3, wild=1)]
    sound = ranks.job(space, "sound", *given, ranks=2)
    assert -signal.SIGKILL in ranks.job(space, "killed", *given, ranks=2, hook=ranks.killed_in_step_8).codes
    assert ranks.largest_difference(sound.weights, ranks.job(space, "killed", *given, ranks=2).weights) == 0
    with pytest.raises(InputError, match="the data"):
        ranks.job(space, "killed", *given, mix(pets=1, wild=1), ranks=2)


def test_each_source_is_evaluated(space, tmp_path):
    base = tiny_models.make(tmp_path / "base")
    tiny_models.counting(space.root / "counting")
    tiny_models.write_rows(space.root / "prose.jsonl", [{"text": f"The number {n} is no prime."} for n in range(40)])
    given = ["data.source=", mix(**{"counting": 2, "prose.jsonl": 1}), "train.max_steps=2", "gate.metric=loss"]
    ran = tuned(space, base, "", *given)
    evaluation = ran.result.evaluation
    assert [own["source"] for own in evaluation["per_source"]] == ["counting", "prose.jsonl"]
    counts = Counter(row["source"].partition(".")[0] for row in predictions.read(ran.run.predictions))
    assert [own["samples"] for own in evaluation["per_source"]] == [counts["test"], counts["prose"]]
    with steps.forked():
        alone = client.evaluate("run", ["data.source=counting"], workspace=space.root).evaluation
    assert evaluation["per_source"][0]["loss"] == pytest.approx(alone["loss"], rel=1e-5)
    assert "prose.jsonl: perplexity" in ran.said("note") and "By source" in ran.run.report.read_text()
    assert "counting, prose.jsonl" in (space.models / "lora/current/README.md").read_text()
    shutil.rmtree(space.datasets)
    with steps.forked():
        assert client.evaluate("run", workspace=space.root).evaluation["loss"] == pytest.approx(evaluation["loss"])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([mix(a=1)], "two or more"),
        ([mix(a=1, b=0)], "greater than 0"),
        (["data.mix=[{source: a}, {source: a}]"], "twice"),
        ([mix(a=1, b=1), "data.source=c"], "replaces data.source"),
        ([mix(a=1, b=1), "data.eval_source=c"], "replaces data.eval_source"),
    ],
)
def test_a_mix_that_makes_no_sense_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        load("quickstart", overrides)
