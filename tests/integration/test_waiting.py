"""Waiting for a run, on the replies of a real KFP 2.17 server."""

import copy
import json

import pytest

from tests.support.command import ROOT
from trainlane.client import InputError, Rejected, TrainlaneError, waiting
from trainlane.client.connection import Connection
from trainlane.client.server import PipelineRun

PLAN, TRAIN = "trainlane-8xsdw-2013806350", "trainlane-bm5p7-240541929"
PROMOTE, LORA = "trainlane-njhcp-1843438452", "trainlane-m5v5n-3760639226"


def reply(name):
    return json.loads((ROOT / f"tests/fixtures/kfp-replies/{name}.json").read_text())


def unterminated(ended):
    return ended | {"state_history": [item for item in ended["state_history"] if item.get("state") != "CANCELING"]}


def earlier(ended, pod="RUNNING"):
    """The same run while the step that failed was under way."""
    run = unterminated(copy.deepcopy(ended)) | {"state": "RUNNING"}
    for task in run["run_details"]["task_details"]:
        if task.get("state") == "FAILED":
            task["state"] = pod if task["display_name"].startswith("executor(") else "RUNNING"
    return run


@pytest.fixture
def wait(kfp_server, monkeypatch):
    monkeypatch.setattr(waiting, "_LONGEST_PAUSE", 0)

    def wait(*course):
        kfp_server.kept["runs"]["7"], kfp_server.course = {}, list(course)
        PipelineRun("7", "mine", "the-link", Connection(kfp_server.url, "", "", "")).wait()

    return wait


def failure(wait, *course):
    with pytest.raises(TrainlaneError) as caught:
        wait(*course)
    return caught.value


def test_a_success_shows_what_the_steps_said(wait, kfp_server, capsys):
    lines = ["[KFP Executor] noise", "[trainlane step] train", *(f"[trainlane progress] training {n}/3" for n in "123")]
    kfp_server.logs[LORA] = "\n".join([*lines, "[trainlane warning] careful"])
    wait(reply("succeeded"))
    assert capsys.readouterr().err.splitlines()[-3:] == ["train", "  training 3/3", "  warning: careful"]


def test_a_refused_model_is_told_with_the_gates_own_words(wait, kfp_server):
    kfp_server.logs[PROMOTE] = "[trainlane step] promote\n[trainlane error 3] The accuracy fell.\n"
    error = failure(wait, reply("refused-by-gate"))
    assert isinstance(error, Rejected) and error.exit_code == 3 and not kfp_server.retried
    assert error.args == ("The run mine failed in its promote step:", "The accuracy fell.", "See the-link")


def test_without_the_logs_it_says_so_and_gives_the_link(wait, kfp_server, capsys):
    error = failure(wait, reply("refused-by-gate"))
    assert "the gate refused" in str(error) and "cannot read the step's log. See the-link" in str(error)
    assert capsys.readouterr().err.count("does not give us the steps' logs") == 1 and not kfp_server.retried
    kfp_server.nodes[PROMOTE] = {"phase": "Failed", "message": "main: Error (exit code 3)"}
    assert isinstance(failure(wait, reply("refused-by-gate")), Rejected)


@pytest.mark.parametrize(("name", "step"), [("evicted-thrice", "train"), ("missing-claim", "plan")])
def test_a_terminated_run_has_not_failed_and_is_not_retried(wait, kfp_server, name, step):
    kfp_server.nodes[TRAIN] = {"phase": "Failed", "message": "main: Error (exit code 143)"}
    error = failure(wait, reply(f"{name}-then-terminated"))
    assert error.args[0] == f"The run mine was terminated in its {step} step." and not kfp_server.retried


def test_a_wrong_input_keeps_its_exit_code_and_a_live_log_is_shown_once(wait, kfp_server, capsys):
    ended = unterminated(reply("missing-claim-then-terminated"))
    live = "trainlane-8xsdw-system-container-impl-2013806350"
    kfp_server.logs[live] = "[trainlane note] looking\n[trainlane error 2] There is no such source."
    error = failure(wait, earlier(ended), earlier(ended), ended)
    assert isinstance(error, InputError) and "There is no such source." in error.args
    assert capsys.readouterr().err.count("looking") == 1


def test_why_a_steps_pod_waits_is_said_once(wait, kfp_server, capsys):
    ended = reply("missing-claim-then-terminated")
    why = 'Unschedulable: 0/1 nodes are available: persistentvolumeclaim "nope" not found. preemption: 0/1 nodes.'
    kfp_server.nodes[PLAN] = {"phase": "Pending", "message": why}
    failure(wait, *[earlier(ended, "PENDING")] * 3, ended)
    assert capsys.readouterr().err.count('"nope" not found. Create the PVC with `trainlane setup`') == 1


@pytest.mark.parametrize("message", ["pod deleted", "main: Error (exit code 143)", ""])
def test_a_run_whose_step_was_evicted_is_retried(wait, kfp_server, message):
    kfp_server.nodes[TRAIN] = {"phase": "Error", "message": message}
    kfp_server.logs[TRAIN] = "[trainlane progress] training 5/9\n"
    kfp_server.after_retry = [reply("succeeded")]
    wait(unterminated(reply("evicted-thrice-then-terminated")))
    assert kfp_server.retried == 1


def test_retries_end_and_a_step_that_ran_out_of_memory_gets_none(wait, kfp_server):
    evicted = unterminated(reply("evicted-thrice-then-terminated"))
    kfp_server.nodes[TRAIN] = {"phase": "Failed", "message": "main: OOMKilled (exit code 137)"}
    assert "OOMKilled" in str(failure(wait, evicted)) and not kfp_server.retried
    kfp_server.nodes[TRAIN]["message"], kfp_server.after_retry = "pod deleted", [earlier(evicted), evicted]
    assert "pod deleted" in str(failure(wait, evicted)) and kfp_server.retried == 5
