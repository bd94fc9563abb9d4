"""The training job evaluates its export and the published model. Whatever ends it then, nothing is trained again."""

from functools import partial

import pytest

from tests.support import mishaps, samples, steps
from trainlane.launch import restarts
from trainlane.workspace.records import Outcome

GATE = ("gate.metric=loss", "gate.tolerance=100")


def _when_scoring(is_published, action, attempts, attempt, rank):
    from trainlane.training.scoring import Scoring

    run = Scoring.run

    def running(self):
        if bool(self._stages.spec.model) == is_published and attempt.name in attempts:
            action(self._stages.monitor, attempt)
        return run(self)

    Scoring.run = running


def when_scoring(action, *attempts, published=False):
    return partial(_when_scoring, published, action, attempts)


def preempt_and_die(monitor, attempt):
    """As the node command ends a rank that has nothing to save."""
    mishaps.preempt(monitor, attempt)
    mishaps.kill()


@pytest.fixture
def given(digits, monkeypatch):
    monkeypatch.setattr(restarts, "_back_off", lambda run, seconds: None)
    return [f"data.source={digits}", "model.name=mnist-cnn", "train.max_steps=2", "train.eval_epochs=0"]


def history(ran):
    return [(attempt.name, attempt.cause) for attempt in ran.result.attempts]


def test_one_job_gives_the_scores_of_a_job_that_only_evaluates(space, given):
    straight = steps.run(space, "straight", *given)
    assert history(straight) == [("train-1", "finished")]
    (only,) = straight.result.attempts
    assert 0 < only.evaluation_seconds < only.ended - only.started

    ran = steps.run(space, "run", *given, hook=when_scoring(preempt_and_die, "train-1"))
    assert [attempt.name for attempt in ran.result.attempts] == ["train-1", "evaluate-1"]
    assert (ran.result.evaluation, ran.result.steps) == (straight.result.evaluation, 2)
    assert ran.run.predictions.read_bytes() == straight.run.predictions.read_bytes()


def test_an_evaluation_that_fails_for_good_leaves_the_model_trained(space, given):
    ran = steps.run(space, "run", *given, hook=when_scoring(mishaps.crash, "train-1", "evaluate-1"), code=1)
    assert history(ran) == [("train-1", "error"), ("evaluate-1", "error")] and "in step" not in ran.said("warning")
    assert ran.result.exported_step == 2 and "only its evaluation is left" in ran.said("note")
    exported = (ran.run.model / "model.safetensors").stat().st_mtime_ns
    again = steps.run(space, "run", *given)
    assert "already trained" in again.said("note") and history(again)[2:] == [("evaluate-2", "finished")]
    assert (ran.run.model / "model.safetensors").stat().st_mtime_ns == exported


def test_a_step_that_died_during_the_evaluation_is_followed_by_no_training(space, given):
    ran = steps.Stepwise(space, "run", *given).through("train")
    state = ran.run.state()  # as a cluster's job leaves it, whose step has not seen its end
    state.attempts[0].cause, state.attempts[0].launcher = "running", "pytorchjob"
    ran.run.save_state(state.model_copy(update={"trained_steps": None, "model_files": None, "evaluated_by": None}))
    assert history(steps.run(space, "run", *given)) == [("train-1", "lost"), ("evaluate-1", "finished")]


def test_the_gate_starts_a_job_only_if_the_runs_own_could_not_score_the_published_model(space, given, tmp_path):
    steps.run(space, "first", *given, *GATE)
    given = [*given, f"data.source={samples.idx_folder(tmp_path / 'new', test=40, seed=5)}", *GATE]
    held = steps.Stepwise(space, "held", *given, "train.seed=1").through("evaluate")
    failed = steps.run(space, "failed", *given, hook=when_scoring(mishaps.crash, "train-1", published=True))
    assert history(failed) == [("train-1", "error"), ("evaluate-1", "finished")]
    in_advance, by_job = (
        Outcome.load(run.attempt(name).outcome) for run, name in ((held.run, "train-1"), (failed.run, "evaluate-1"))
    )
    assert in_advance.published_evaluation == by_job.evaluation

    # It has scored v0001, but v0002 is current by now.
    verdict = held.finish().result.gate
    assert verdict.compared_with == "v0002" and verdict.compared_value != failed.result.gate.compared_value
