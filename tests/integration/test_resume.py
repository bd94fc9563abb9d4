"""Checkpoints, and continuing from them."""

import hashlib
import os
import pickle
import random
import shutil

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from tests.support import mishaps, samples, steps
from tests.support.mishaps import at_step, together
from tests.support.ranks import job, largest_difference, without_dropout
from trainlane.launch import lease
from trainlane.training import checkpoints
from trainlane.workspace import RunFolder, Workspace
from trainlane.workspace.files import lock, xxh128_of

SMALL = ["model.name=mnist-cnn", "train.batch_size=8", "train.max_steps=10", "train.eval_epochs=0"]


def digest(run):
    return hashlib.sha256((run.model / "model.safetensors").read_bytes()).hexdigest()


def test_killed_again_and_again_a_run_ends_with_the_same_bits(space, digits):
    """This model has BatchNorm and dropout. The kills fall in steps, in saves and in the export."""
    given = [f"data.source={digits}", "model.name=mobilenet_v3_small", "data.image_size=32", "data.augment=crop-flip"]
    given += ["train.batch_size=13", "train.epochs=4", "train.save_steps=2", "train.eval_epochs=0"]
    straight, chance = job(space, "straight", *given, ranks=2), random.Random(5)
    kills = [
        at_step(3, mishaps.kill, ranks=[1]),
        mishaps.kill_at_file(".partial/__", chance.randrange(2, 4), rank=1),
        mishaps.kill_at_file(".partial/.metadata", 4, rank=0),
        at_step(chance.randrange(13, 16), mishaps.kill, ranks=[0]),
        mishaps.kill_at_file("/.model.", 1, rank=0),
    ]
    for kill in kills:
        killed = job(space, "killed", *given, ranks=2, hook=kill)
        assert -9 in killed.codes and not killed.attempt.run.model.exists(), kill
    last = job(space, "killed", *given, ranks=2)
    assert "continuing from step 16" in last.log and digest(last.attempt.run) == digest(straight.attempt.run)


def test_saved_on_two_ranks_and_continued_on_three_and_on_one(space, digits):
    given = [f"data.source={digits}", *SMALL, "train.optimizer=sgd", "train.max_steps=14", "data.augment=crop-flip"]
    plain = together(without_dropout, mishaps.note_samples)
    straight = job(space, "straight", *given, ranks=2, hook=plain)
    first = job(space, "moved", *given, "train.workers=2", ranks=2, hook=together(plain, at_step(4, mishaps.stop)))
    assert first.outcome.step == 5
    stopped = job(space, "moved", *given, "train.workers=3", ranks=3, hook=together(plain, at_step(9, mishaps.stop)))
    assert stopped.outcome.step == 10 and not stopped.outcome.finished
    last = job(space, "moved", *given, "train.workers=0", hook=plain)
    seen = mishaps.samples_by_step(last.attempt.run)
    assert seen == mishaps.samples_by_step(straight.attempt.run)
    assert sorted(sample for step in range(7) for sample in seen[step]) == list(range(103))
    assert largest_difference(straight.weights, last.weights) < 1e-5


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_moments_rate_and_scaler_come_back_bit_for_bit(space, digits, tmp_path, precision):
    given = [f"data.source={digits}", *SMALL, "train.log_steps=1", f"train.precision={precision}"]
    given += ["train.optimizer=adamw", "train.schedule=cosine"]
    assert job(space, "halves", *given, hook=at_step(4, mishaps.stop)).outcome.step == 5
    states, rows, scalers = [], [], []
    for name in ("straight", "halves"):
        run = job(space, name, *given).attempt.run
        dcp_to_torch_save(run.checkpoint(10), tmp_path / name)
        states.append(torch.load(tmp_path / name))
        rows.append([(row["step"], row["learning_rate"], row["loss"]) for row in run.metric_rows()])
        scalers.append(checkpoints.Complete.load(run.checkpoint(10) / "complete.json").scaler)
    assert states[0]["optimizer/head.weight/exp_avg_sq"].any() and largest_difference(*states) == 0
    assert rows[0] == rows[1] and scalers[0] == scalers[1] and bool(scalers[0]) == (precision == "fp16")


@pytest.fixture(scope="module")
def interrupted(tmp_path_factory, digits):
    """A finished run, and the same one stopped with steps 4 and 6 saved."""
    space = Workspace.at(tmp_path_factory.mktemp("interrupted"))
    given = [f"data.source={digits}", *SMALL, "train.save_steps=2"]
    job(space, "straight", *given)
    assert job(space, "run", *given, hook=at_step(5, mishaps.stop)).attempt.run.checkpoint_steps() == [4, 6]
    return space, given


@pytest.fixture
def given(interrupted, space):
    """The settings of `interrupted`, whose workspace is now in another place."""
    shutil.copytree(interrupted[0].root, space.root)
    return interrupted[1]


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "harm"),
    [
        ("__0_0.distcp", lambda path: os.truncate(path, 1000)),
        ("__0_0.distcp", flip_a_byte),
        (".metadata", os.unlink),
        ("complete.json", lambda path: os.truncate(path, 30)),
    ],
)
def test_a_damaged_checkpoint_is_skipped_with_a_warning_and_kept(space, given, name, harm):
    harm(space.run("run").checkpoint(6) / name)
    ran = job(space, "run", *given)
    assert "skipping the damaged checkpoint step-000000006" in ran.log and "continuing from step 4" in ran.log
    assert digest(space.run("run")) == digest(space.run("straight"))
    assert len(list(space.run("run").checkpoints.glob("damaged-*"))) == 1


def test_the_only_good_checkpoint_outlives_a_save_that_dies(space, given):
    flip_a_byte(space.run("run").checkpoint(6) / "__0_0.distcp")
    given = [*given, "train.keep_checkpoints=1"]
    assert job(space, "run", *given, hook=mishaps.kill_at_file(".partial/.metadata", 1, rank=0)).codes == [-9]
    assert space.run("run").checkpoint_steps() == [4]
    ran = job(space, "run", *given)
    assert "skipping the unfinished checkpoint" in ran.log and ran.attempt.run.checkpoint_steps() == [10]
    assert "continuing from step 4" in ran.log


def test_retention_keeps_the_last_few_and_the_best(space, tmp_path):
    """Its evaluation labels are all wrong, so the earliest evaluation is the best."""
    source = samples.idx_folder(tmp_path / "in", zipped=False)
    (source / "t10k-labels-idx1-ubyte").write_bytes(samples.idx_bytes((samples.pictures(31)[1] + 1) % 4))
    run = job(
        space, "run", f"data.source={source}", *SMALL, "train.eval_steps=2", "train.schedule=constant"
    ).attempt.run
    losses = {row["step"]: row["eval_loss"] for row in run.metric_rows() if "eval_loss" in row}
    assert min(losses, key=losses.get) == 2 and run.checkpoint_steps() == [2, 8, 10]


def test_the_final_checkpoint_stays_the_best_when_more_epochs_do_worse(space, tmp_path):
    source = samples.idx_folder(tmp_path / "in", zipped=False)
    (source / "t10k-labels-idx1-ubyte").write_bytes(samples.idx_bytes((samples.pictures(31)[1] + 1) % 4))
    given = [f"data.source={source}", "model.name=mnist-cnn", "train.schedule=constant", "train.keep_checkpoints=1"]
    first = steps.run(space, "run", *given, "train.epochs=1").result
    longer = steps.run(space, "run", *given, "train.epochs=4")
    assert longer.result.evaluation["loss"] > first.evaluation["loss"]
    assert longer.run.checkpoint_steps() == [first.steps, longer.result.steps]


def _count_readings(attempt, rank):
    rows = RunFolder.metric_rows
    RunFolder.metric_rows = lambda run: print("reading metrics.jsonl", flush=True) or rows(run)


def test_saving_does_not_read_the_metrics_again(space, given):
    ran = job(space, "run", *given, "train.save_steps=1", hook=_count_readings)
    assert ran.outcome.finished and ran.log.count("reading metrics.jsonl") == 1


def test_a_checkpoint_cannot_run_code(space, given, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = space.run("run").checkpoint(6)
    (folder / ".metadata").write_bytes(pickle.dumps(Payload()))
    complete = checkpoints.Complete.load(folder / "complete.json")
    complete.files[".metadata"] = (folder / ".metadata").stat().st_size, xxh128_of(folder / ".metadata")
    complete.save(folder / "complete.json")
    assert "asks for posix.mkdir" in job(space, "run", *given).failure.message and not (tmp_path / "ran").exists()


def lose_the_lease(monitor, attempt):
    lease.revoke(attempt.run)


def test_an_earlier_attempt_can_no_longer_write(space, given):
    run = space.run("run")
    before = run.checkpoint_steps(), [row["step"] for row in run.metric_rows()]
    assert job(space, "run", *given, hook=at_step(7, lose_the_lease)).codes == [1]
    assert (run.checkpoint_steps(), [row["step"] for row in run.metric_rows()]) == before and not run.model.exists()


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ("model.name=resnet8", "model.name: 'mnist-cnn' -> 'resnet8'"),
        ("train.batch_size=4", "the global batch: 8 -> 4"),
        ("train.learning_rate=0.5", "train.learning_rate"),
        ("data.source=other", "the data (data.source is now other)"),
        ("train.max_steps=5", "already reached step 6"),
    ],
)
def test_a_change_that_would_alter_the_result_is_refused_and_shown(space, given, change, shown):
    samples.idx_folder(space.root / "other", seed=9)
    assert shown in steps.run(space, "run", *given, change, code=2).said("error")
    assert space.run("run").checkpoint_steps() == [4, 6]


def test_a_finished_run_is_not_redone_and_may_train_for_longer(space, given):
    first = steps.run(space, "run", *given).result
    assert (first.resumed_from_step, first.steps) == (6, 10)
    assert steps.run(space, "run", *given).result.attempts == first.attempts
    longer = steps.run(space, "run", *given, "train.max_steps=12", "cluster.nodes=2").result
    assert (longer.resumed_from_step, longer.steps, longer.global_batch_size, longer.world_size) == (10, 12, 8, 2)
    assert longer.evaluation["loss"] != first.evaluation["loss"]


def test_two_runs_cannot_write_one_folder(space, given):
    with lock(space.run("run").step_lock):
        assert "already running" in steps.run(space, "run", *given, code=2).said("error")
    assert not space.run("run").result.exists()
