"""Restarting a job as a group. test_faults.py does the like to the real command and its nodes."""

from unittest import mock

import pytest

from tests.support import mishaps, steps
from tests.support.mishaps import at_step, together
from trainlane import client
from trainlane.launch import restarts
from trainlane.stages import download
from trainlane.stages.pointers import Ticket
from trainlane.workspace.layout import VARIABLE
from trainlane.workspace.records import Plan


@pytest.fixture
def given(digits, monkeypatch):
    pauses = []
    monkeypatch.setattr(restarts, "_back_off", lambda run, seconds: pauses.append(seconds))
    small = ["model.name=mnist-cnn", "train.batch_size=4", "train.max_steps=12", "train.eval_epochs=0"]
    return [f"data.source={digits}", *small, "train.save_steps=5", "train.save_epochs=0"], pauses


def test_the_group_restarts_together_whether_a_worker_or_the_master_is_lost(space, given):
    settings, pauses = [*given[0], "cluster.nodes=3"], given[1]
    worker = at_step(7, mishaps.kill_once_saved, ranks=[2], attempts=["train-1"])
    master = at_step(8, mishaps.kill_once_saved, ranks=[0], attempts=["train-2"])
    ran = steps.run(space, "run", *settings, hook=together(worker, master))
    first, second, third = ran.result.attempts
    assert "Node 2 was killed. Restart 1 of 3" in ran.said("warning") and second.message == "Node 0 was killed."
    assert (first.cause, second.first_step, second.last_step, second.steps_lost) == ("lost", 5, 8, 3)
    assert third.cause == "finished" and ran.result.resumed_from_step == 5 and 0 < ran.result.useful_time_share < 1
    assert pauses == [1, 3]
    assert "Node 0 was killed. Restart 2 of 3" in ran.said("warning")
    weights = [run.model / "model.safetensors" for run in (ran.run, steps.run(space, "straight", *settings).run)]
    assert weights[0].read_bytes() == weights[1].read_bytes()


def test_the_budget_is_the_whole_jobs(space, given):
    ran = steps.run(space, "run", *given[0], "cluster.max_restarts=1", hook=at_step(2, mishaps.kill), code=1)
    assert "cluster.max_restarts=1 is used up" in ran.result.error and len(ran.result.attempts) == 2


def test_a_new_checkpoint_renews_the_budget(space, given):
    kills = (at_step(step, mishaps.kill_once_saved, attempts=[f"train-{n}"]) for n, step in enumerate((6, 11), 1))
    ran = steps.run(space, "run", *given[0], "cluster.max_restarts=1", hook=together(*kills))
    assert [attempt.first_step for attempt in ran.result.attempts] == [0, 5, 10] and given[1] == [1, 1]


def test_a_stop_is_listed_and_obeyed_once_so_that_the_step_can_be_retried(space, given):
    ran = steps.Stepwise(space, "run", *given[0]).through("plan")
    ticket = Ticket(name="run", owner=Plan.load(ran.run.plan).owner).as_parameter()
    ran.run.stop_request.touch()
    assert "Stopped by" in ran.finish(1).result.error and client.runs(workspace=space.root)[0].status == "stopped"
    with mock.patch.dict("os.environ", {VARIABLE: str(space.root)}):
        download.download(ticket)
    assert client.runs(workspace=space.root)[0].status != "stopped"


def test_the_same_exception_at_the_same_step_is_not_tried_a_third_time(space, given):
    ran = steps.run(space, "run", *given[0], "cluster.nodes=2", hook=at_step(2, mishaps.crash, ranks=[1]), code=1)
    assert "Rank 1 on node 1" in ran.result.error and "in step 3: ZeroDivisionError" in ran.result.error
    assert [attempt.cause for attempt in ran.result.attempts] == ["error", "error"]


def test_the_rank_that_ran_out_of_memory_is_named_and_the_timeouts_are_not(space, given):
    hook = together(at_step(1, mishaps.time_out, ranks=[0, 1, 2]), at_step(1, mishaps.run_out_of_memory, ranks=[3]))
    result = steps.run(space, "run", *given[0], "cluster.nodes=4", "train.batch_size=1", hook=hook, code=1).result
    assert result.error.startswith("Rank 3 on node 3") and "ran out of GPU memory" in result.error
    assert "Watchdog" not in result.error and len(result.attempts) == 1


def test_preemption_loses_no_step_and_spends_no_restart(space, given):
    hook = together(*(at_step(step, mishaps.preempt, ranks=[rank]) for step, rank in ((2, 1), (6, 0))))
    attempts = steps.run(
        space, "run", *given[0], "cluster.nodes=2", "cluster.max_restarts=0", hook=hook
    ).result.attempts
    assert [(a.cause, a.first_step, a.steps_lost) for a in attempts[:3]] == [
        ("preempted", 0, 0),
        ("preempted", 3, 0),
        ("finished", 7, 0),
    ]
