import json
import math

import numpy as np
import pytest
import torch

from tests.support import mishaps, samples
from tests.support.ranks import job, largest_difference, without_dropout
from trainlane.data.shards.format import MANIFEST, Manifest
from trainlane.settings.sections.train import Train
from trainlane.tasks.image_classification.task import ImageClassification
from trainlane.training import optim

PLAIN = ["model.name=mnist-cnn", "train.optimizer=sgd", "train.epochs=2", "data.augment=crop-flip"]


def test_any_split_of_the_global_batch_gives_the_same_weights(space, digits):
    common = [f"data.source={digits}", *PLAIN, "train.global_batch_size=17", "train.clip_norm=1"]
    one = job(space, "one", *common, hook=without_dropout).weights
    three = job(space, "three", *common, ranks=3, hook=without_dropout).weights
    accumulated = job(space, "parts", *common, "train.batch_size=4", "train.workers=2", ranks=2, hook=without_dropout)
    assert largest_difference(one, three) < 1e-5
    assert largest_difference(one, accumulated.weights) < 1e-5
    assert largest_difference(one, job(space, "short", *common, "train.max_steps=13").weights) > 1e-4


def _count_passes(attempt, rank):
    loss = ImageClassification.loss

    def counted(self, model, batch):
        with (attempt.path / f"passes-{rank}").open("a") as file:
            file.write("x")
        return loss(self, model, batch)

    ImageClassification.loss = counted


def test_a_short_last_step_makes_only_the_passes_that_it_needs(space, digits):
    common = [f"data.source={digits}", "model.name=mnist-cnn", "data.max_samples=9", "train.epochs=1"]
    common += ["train.batch_size=1", "train.global_batch_size=8"]
    trained = job(space, "run", *common, ranks=2, hook=_count_passes)
    # One to warm up and four for the whole step. For the ninth sample, one rank has it and the other a padding batch.
    assert [len((trained.attempt.path / f"passes-{rank}").read_text()) for rank in range(2)] == [6, 6]


def test_one_shard_serves_five_ranks_and_each_sample_is_evaluated_once(space, digits):
    common = [f"data.source={digits}", "train.batch_size=4", "train.epochs=3", "train.eval_epochs=0"]
    trained = job(space, "run", *common, ranks=5)
    assert trained.outcome.step == 3 * math.ceil(103 / 20)
    assert "training" in trained.log and not trained.attempt.log(1).read_text()
    five, one = (job(space, "run", *common, ranks=ranks, stage="evaluate").outcome.evaluation for ranks in (5, 1))
    assert five["samples"] == 31 and np.sum(five["confusion_matrix"], axis=1).tolist() == [8, 8, 8, 7]
    assert five["confusion_matrix"] == one["confusion_matrix"] and five["loss"] == pytest.approx(one["loss"], 1e-5)
    assert five["accuracy"] == np.trace(five["confusion_matrix"]) / 31


def shards_of(samples):
    """Each of these images takes four tar blocks, and two end a shard."""
    return f"data.shard_size={samples * 2048 + 1024}"


def shard_sizes(space):
    (path,) = space.datasets.glob(f"*/{MANIFEST}")
    return [shard.samples for shard in Manifest.load(path).splits["train"].shards]


@pytest.mark.parametrize("shards", [[23], [10, 10, 3]])
def test_with_fewer_shards_than_loader_workers_every_rank_takes_every_step(space, tmp_path, shards):
    given = [f"data.source={samples.idx_folder(tmp_path / 'in', train=23)}", shards_of(shards[0]), *PLAIN]
    ran = job(space, "run", *given, "train.batch_size=2", "train.workers=4", ranks=2, hook=mishaps.note_samples)
    assert ran.outcome.finished and shard_sizes(space) == shards
    for rank in range(2):
        noted = map(json.loads, (ran.attempt.path / f"samples-{rank}.jsonl").read_text().splitlines())
        assert [step for step, ids in noted if ids] == list(range(12))


def test_four_ranks_split_seventeen_shards_anew_each_epoch_and_alike_for_one_seed(space, tmp_path):
    given = [f"data.source={samples.idx_folder(tmp_path / 'in', train=83)}", shards_of(5), *PLAIN]
    given += ["train.batch_size=7", "train.eval_epochs=0", "train.save_epochs=0"]
    seen, again = (
        mishaps.samples_by_step(job(space, name, *given, ranks=4, hook=mishaps.note_samples).attempt.run)
        for name in ("first", "again")
    )
    assert len(shard_sizes(space)) == 17 and sorted(seen) == list(range(6)) and seen == again
    first, second = ([sample for step in steps for sample in seen[step]] for steps in (range(3), range(3, 6)))
    assert sorted(first) == sorted(second) == list(range(83)) and first != second


@pytest.mark.parametrize("option", ["train.precision=bf16", "train.precision=fp16", "train.channels_last=false"])
def test_the_loss_falls_with(space, digits, option):
    overrides = [f"data.source={digits}", "model.name=mnist-cnn", "train.label_smoothing=0.1", "train.epochs=3"]
    run = job(space, "run", *overrides, "train.learning_rate=3e-3", option).attempt.run
    losses = [row["loss"] for row in run.metric_rows() if "loss" in row]
    assert losses[-1] < 0.6 * losses[0]
    assert [row["step"] for row in run.metric_rows() if "eval_accuracy" in row] == [4, 8]


def test_a_torchvision_model_trains_on_mixed_photos_down_to_a_batch_of_one(space, tmp_path):
    samples.class_folders(tmp_path / "in/train", {"wide": 3}, (300, 140), "jpg")
    samples.class_folders(tmp_path / "in/train", {"tall": 2}, (20, 50))
    samples.class_folders(tmp_path / "in/val", {"wide": 1}, (150, 150))
    overrides = ["model.name=resnet18", "data.image_size=32", "train.batch_size=2", "train.epochs=1"]
    trained = job(space, "run", f"data.source={tmp_path / 'in'}", *overrides, ranks=2)
    assert trained.weights["fc.weight"].shape == (2, 512)
    with torch.no_grad():
        (answer,) = ImageClassification.predict(trained.attempt.run.model, [str(tmp_path / "in/val/wide/0.png")])
    assert sum(answer["probabilities"].values()) == pytest.approx(1)


def test_synthetic_data_needs_no_source(space):
    overrides = ["data.source=synthetic", "data.max_samples=64", "train.max_steps=2", "data.image_size=16"]
    assert job(space, "run", *overrides).weights["head.weight"].shape == (1000, 64)


def test_a_loss_that_is_not_finite_stops_the_run_at_its_step(space, digits):
    failed = job(space, "run", f"data.source={digits}", *PLAIN, "train.learning_rate=1e30", ranks=2)
    assert failed.failure.cause == "fatal" and "at step 2." in failed.failure.message
    assert not failed.attempt.run.model.exists()


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("constant", [0.5, 1, 1, 1, 1]), ("linear", [0.5, 1, 1, 2 / 3, 1 / 3]), ("cosine", [0.5, 1, 1, 0.75, 0.25])],
)
def test_schedules(schedule, rates):
    for warmup in (2, 0.4):
        train = Train(schedule=schedule, warmup=warmup, learning_rate=1)
        assert [optim.learning_rate(train, step, 5) for step in range(5)] == pytest.approx(rates)
