"""Exporting the best step, and stopping early."""

import json
import os
import shutil
import time

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from tests.support import mishaps, samples, steps, tiny_models
from tests.support.mishaps import at_step, together
from tests.support.ranks import job, largest_difference, without_dropout
from trainlane.workspace import Workspace
from trainlane.workspace.models import PROVENANCE, Provenance

BEST, PATIENT = "train.export=best", "train.early_stopping_patience=2"


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    """A quarter of the evaluation labels are wrong, so the loss falls, and rises as the model grows sure."""
    source = samples.idx_folder(tmp_path_factory.mktemp("noisy"), zipped=False)
    labels = samples.pictures(31)[1]
    labels[:8] = (labels[:8] + 1) % 4
    (source / "t10k-labels-idx1-ubyte").write_bytes(samples.idx_bytes(labels))
    return [
        *(f"data.source={source}", "model.name=mnist-cnn", "data.augment=none", "train.global_batch_size=8"),
        *("train.max_steps=20", "train.eval_steps=2", "train.eval_epochs=0", "train.save_epochs=0"),
        *("train.schedule=constant", "train.warmup=0", "train.keep_checkpoints=1", "train.learning_rate=1e-3"),
    ]


def losses(run):
    found = [(row["step"], row["eval_loss"]) for row in run.metric_rows() if "eval_loss" in row]
    assert [step for step, _ in found] == sorted(dict(found))
    return dict(found)


def best_of(run):
    return min(losses(run).items(), key=lambda item: item[1])[0]


def training_log(run):
    return max(run.logs.glob("train-*/node-0.log")).read_text()


def weights(run):
    (file,) = run.model.glob("*.safetensors")
    return {name: tensor.clone() for name, tensor in load_file(file).items()}


def assert_exports(run, checkpoint, scratch):
    dcp_to_torch_save(checkpoint, scratch / "whole.pt")
    saved = torch.load(scratch / "whole.pt")
    assert largest_difference(weights(run), {name: saved[f"model/{name}"] for name in weights(run)}) == 0


@pytest.fixture(scope="module")
def overfit(tmp_path_factory, given):
    """A finished run with the defaults, which export the last step."""
    return steps.run(Workspace.at(tmp_path_factory.mktemp("overfit")), "run", *given)


@pytest.fixture
def run(overfit, space):
    shutil.copytree(overfit.run.workspace.root, space.root)
    return space.run("run")


def test_an_overfitting_run_exports_its_best_step_also_when_killed_after_it(space, given, overfit, tmp_path):
    best = best_of(overfit.run)
    assert 2 < best < 16 and losses(overfit.run)[20] > 1.5 * losses(overfit.run)[best]
    # By then the save after the best step's has begun, which waits for that one.
    assert job(space, "run", *given, BEST, hook=at_step(best + 3, mishaps.kill)).codes == [-9]
    ran = steps.run(space, "run", *given, BEST, "gate.metric=loss")
    result = ran.result
    assert (result.steps, result.exported_step) == (20, best) and result.resumed_from_step >= best
    assert result.evaluation["loss"] == pytest.approx(losses(overfit.run)[best])
    assert losses(ran.run) == pytest.approx(losses(overfit.run))
    assert f"exporting step {best} " in training_log(ran.run) and "clearly worse" not in ran.said("warning")
    assert Provenance.load(space.root / result.gate.published / PROVENANCE).steps == best
    assert_exports(ran.run, overfit.run.checkpoint(best), tmp_path)


def test_a_finished_run_exports_either_step_without_training_and_goes_on_from_the_last(space, given, overfit, run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    best, rows = best_of(run), run.metric_rows()
    assert f"step 20 is clearly worse than step {best}" in overfit.said("warning")
    result = steps.run(space, "run", *given, BEST).result
    assert (result.steps, result.exported_step, result.resumed_from_step) == (20, best, 20)
    assert result.evaluation["loss"] == pytest.approx(losses(run)[best]) and run.metric_rows() == rows
    events = EventAccumulator(str(run.path / "tensorboard")).Reload().Scalars("eval/loss")
    assert [event.step for event in events] == list(losses(run))
    assert steps.run(space, "run", *given, BEST).result.attempts == result.attempts

    assert steps.run(space, "run", *given).result.exported_step == 20 and run.metric_rows() == rows
    assert largest_difference(weights(run), weights(overfit.run)) == 0

    assert job(space, "run", *given, BEST).outcome.exported_step == best
    longer, straight = (job(space, name, *given, "train.max_steps=22").weights for name in ("run", "straight"))
    assert largest_difference(longer, straight) == 0


def test_a_damaged_or_missing_best_checkpoint_is_never_passed_over_in_silence(space, given, overfit, run):
    best = best_of(run)
    os.truncate(run.checkpoint(best) / "__0_0.distcp", 1000)
    said = steps.run(space, "run", *given, BEST, code=2).said("error")
    assert f"{run.checkpoint(best)}, is damaged" in said
    assert largest_difference(weights(run), weights(overfit.run)) == 0
    shutil.rmtree(run.checkpoint(best))
    ran = job(space, "run", *given, BEST)
    assert ran.outcome.exported_step == 20 and f"warning] the best is step {best} " in ran.log


def test_without_checkpoints_another_export_is_refused_and_the_result_stays(space, given, overfit, run):
    shutil.rmtree(run.checkpoints)
    assert "cannot export its best step" in steps.run(space, "run", *given, BEST, code=2).said("error")
    assert run.result.read_bytes() == overfit.run.result.read_bytes()


def test_the_best_step_is_known_without_metrics_jsonl(space, given, overfit, run):
    run.metrics.unlink()
    assert job(space, "run", *given, BEST).outcome.exported_step == best_of(overfit.run)
    assert losses(run) == pytest.approx(losses(overfit.run))


def test_the_last_step_competes_though_no_evaluation_is_due(space, given):
    ran = job(space, "run", *given, BEST, "train.max_steps=3")
    assert ran.outcome.exported_step == 3 and list(losses(ran.attempt.run)) == [2, 3]


def _kill_at_the_next_evaluation(monitor, attempt):
    """Once its step is saved."""
    from trainlane.training import callbacks

    def evaluate(*_, **__):
        while not attempt.run.checkpoint(monitor.heartbeat.step).exists():
            time.sleep(0.02)
        mishaps.kill()

    callbacks.evaluate = evaluate


def _kill_before_the_next_checkpoint(monitor, attempt):
    """Once its step is evaluated."""
    from trainlane.training.checkpoints import Checkpoints

    write, step = Checkpoints._write, monitor.heartbeat.step + 1

    def dying(self, complete, *others):
        if complete.step == step:
            while step not in losses(attempt.run):
                time.sleep(0.02)
            mishaps.kill()
        write(self, complete, *others)

    Checkpoints._write = dying


def test_early_stopping_survives_a_kill_at_each_of_its_moments(space, given, overfit, tmp_path):
    best, given = best_of(overfit.run), [*given, BEST, PATIENT]
    stop = best + 4
    assert job(space, "run", *given, hook=at_step(best - 1, _kill_at_the_next_evaluation)).codes == [-9]
    assert job(space, "run", *given, hook=at_step(best + 1, mishaps.stop)).outcome.step == best + 2
    for kill in (at_step(stop - 1, _kill_before_the_next_checkpoint), mishaps.kill_at_file("/.model.", 1, rank=0)):
        assert job(space, "run", *given, hook=kill).codes == [-9] and not space.run("run").model.exists()
    ran = steps.run(space, "run", *given)
    assert (ran.result.resumed_from_step, ran.result.steps, ran.result.exported_step) == (stop, stop, best)
    assert losses(ran.run) == {step: loss for step, loss in losses(overfit.run).items() if step <= stop}
    assert f"stopping early at step {stop} of 20" in training_log(ran.run)
    assert_exports(ran.run, overfit.run.checkpoint(best), tmp_path)

    again = steps.run(space, "run", *given, "train.max_steps=30")
    assert again.result.attempts == ran.result.attempts and "it stopped early" in again.said("note")
    assert steps.run(space, "run", *given, "train.early_stopping_patience=3").result.steps == stop + 2


def test_other_ranks_and_sharding_stop_at_the_same_step_and_export_the_same(space, given):
    given = [*given, BEST, PATIENT]
    straight = job(space, "straight", *given, hook=without_dropout)
    best, stop = straight.outcome.exported_step, straight.outcome.step
    assert best + 4 == stop < 20
    hook = together(without_dropout, at_step(best + 1, mishaps.stop))
    assert not job(space, "moved", *given, ranks=3, hook=hook).outcome.finished
    moved = job(space, "moved", *given, "train.parallelism=fsdp", ranks=2, hook=without_dropout)
    assert (moved.outcome.exported_step, moved.outcome.step) == (best, stop)
    assert largest_difference(straight.weights, moved.weights) < 1e-4


def test_an_adapter_of_the_best_step_is_that_of_a_run_which_ended_there(space, tmp_path):
    rng = np.random.default_rng(0)
    rows = [json.dumps({"text": " ".join(map(str, rng.integers(0, 999, 6)))}) + "\n" for _ in range(16)]
    samples.write(tmp_path / "rows", {"train.jsonl": "".join(rows[:4]), "validation.jsonl": "".join(rows[4:])})
    given = [f"model.name={tiny_models.make(tmp_path / 'base')}", f"data.source={tmp_path / 'rows'}"]
    given += ["data.max_seq_length=64", "train.learning_rate=3e-2", "train.schedule=constant", "train.warmup=0"]
    given += ["train.parallelism=fsdp", "train.eval_epochs=0", "train.eval_steps=2", "train.save_epochs=0"]
    options = {"recipe": "lora", "ranks": 2}
    choosing = [*given, BEST, PATIENT, "train.best_metric=perplexity", "train.max_steps=60"]
    assert job(space, "run", *choosing, hook=at_step(1, mishaps.stop), **options).outcome.step == 2  # not evaluated
    ran = job(space, "run", *choosing, **options)
    assert min(losses(ran.attempt.run)) == 2
    best = ran.outcome.exported_step
    assert best == best_of(ran.attempt.run) == ran.outcome.step - 4
    ended = job(space, "ended", *given, f"train.max_steps={best}", **options)
    assert largest_difference(ran.weights, ended.weights) == 0


_TASK = """
import torch
from trainlane.api import Task


class Drifting(Task):
    def build(self):
        model = torch.nn.Linear(1, 1)
        torch.nn.init.zeros_(model.bias)
        return model

    def score(self, model, batch):
        count, bias = len(batch["labels"]), model(torch.zeros(1)).sum()  # each step adds 1 to the bias
        error = torch.nan if bias < 3 else (bias.detach() - 7).abs()
        return {"loss": -bias * count, "count": count, "distance_error": error * count}
"""


def test_a_users_metric_chooses_through_nans_and_ties_and_a_misspelt_one_loses_nothing(space, given, tmp_path):
    code = samples.write(tmp_path / "code", {"drifting.py": _TASK})
    given = [*given, "task=drifting:Drifting", f"train.code={code}", "train.optimizer=sgd", "train.momentum=0"]
    given += ["train.learning_rate=1", "train.weight_decay=0", "train.best_metric=distance_error", BEST, PATIENT]
    ran = steps.run(space, "run", *given)
    assert (ran.result.steps, ran.result.exported_step, weights(ran.run)["bias"].item()) == (10, 6, 6)
    said = steps.run(space, "run", *given, "train.best_metric=distant_error", code=2).said("error")
    assert "Did you mean 'distance_error'?" in said and ran.run.checkpoint_steps() == [6, 10]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([BEST, "train.eval_steps=0"], "export=best needs evaluations during training"),
        ([PATIENT, "train.eval_steps=0"], "early_stopping_patience needs evaluations during training"),
        ([BEST, "train.script=train.py"], "export=best applies to our loop"),
        (["train.best_metric=acuracy"], "Did you mean 'accuracy'?"),
    ],
)
def test_settings_that_cannot_work_are_refused_by_plan(space, given, overrides, message):
    ran = steps.run(space, "run", *given, *overrides, code=2)
    assert message in ran.said("error") and not ran.last_step
