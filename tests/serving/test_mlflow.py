"""Tracking and registering, against a real MLflow server."""

import contextlib
import functools
import json
import secrets
import socket
import threading
import time

import pytest
from mlflow import MlflowClient

from tests.serving import servers
from tests.support import mishaps, steps
from tests.support.command import wait_for
from tests.support.mishaps import at_step, together
from trainlane import client

SMALL = ["model.name=mnist-cnn", "train.batch_size=4", "train.max_steps=12", "train.log_steps=1", "train.eval_epochs=0"]
SMALL += ["train.save_steps=5", "train.save_epochs=0"]
GATE = ["gate.metric=loss", "gate.no_worse=false", "mlflow.register=true"]


class Relay:
    """Stands before the server, and hangs up on everybody while it is down."""

    def __init__(self, port):
        self._listener, self._port, self.is_down = socket.create_server(("127.0.0.1", 0)), port, False
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        while True:
            ends = self._listener.accept()[0], socket.create_connection(("127.0.0.1", self._port))
            for pair in (ends, ends[::-1]):
                threading.Thread(target=self._pass_on, args=pair, daemon=True).start()

    def _pass_on(self, source, sink):
        with contextlib.suppress(OSError):
            while (data := source.recv(1 << 16)) and not self.is_down:
                sink.sendall(data)
        for end in (source, sink):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with servers.mlflow(tmp_path_factory.mktemp("mlflow")) as server:
        yield server


@pytest.fixture
def mlflow(server, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.url)  # for its artifacts
    made = MlflowClient(server.url, server.url)
    made.name, made.relay = f"test-{secrets.token_hex(3)}", Relay(server.port)
    made.settings = [f"mlflow.uri={made.relay.url}", f"mlflow.experiment={made.name}"]
    return made


def runs_of(mlflow):
    experiment = mlflow.get_experiment_by_name(mlflow.name)
    return mlflow.search_runs([experiment.experiment_id]) if experiment else []


def steps_of(mlflow, run, key="train/loss"):
    return sorted(point.step for point in mlflow.get_metric_history(run.info.run_id, key))


def wait_for_file(name, monitor, attempt):
    while not (attempt.run.workspace.root / name).exists():
        time.sleep(0.1)


def test_a_killed_and_continued_run_is_one_run_whose_history_outlasts_an_outage(space, digits, mlflow):
    def disturb():
        wait_for(lambda: any(len(steps_of(mlflow, run)) >= 7 for run in runs_of(mlflow)))  # beyond the checkpoint
        mlflow.relay.is_down = True
        (space.root / "down").touch()
        wait_for(lambda: space.run("run").last_logged_step() >= 10)
        assert max(steps_of(mlflow, *runs_of(mlflow))) < 10
        mlflow.relay.is_down = False
        wait_for(lambda: 10 in steps_of(mlflow, *runs_of(mlflow)))
        (space.root / "up").touch()

    hook = together(
        at_step(9, mishaps.kill_once_saved, attempts=["train-1"]),
        at_step(8, functools.partial(wait_for_file, "down"), attempts=["train-1"]),
        at_step(11, functools.partial(wait_for_file, "up")),
    )
    threading.Thread(target=disturb, daemon=True).start()
    given = [f"data.source={digits}", *SMALL, *mlflow.settings]
    first = steps.run(space, "run", *given, hook=hook)
    assert first.result.resumed_from_step == 5 and "MLflow" not in first.said("warning")
    (run,) = runs_of(mlflow)
    assert steps_of(mlflow, run) == list(range(1, 13)) and run.info.status == "FINISHED"

    second = steps.run(space, "run", *given, "train.max_steps=14")
    (run,) = runs_of(mlflow)
    losses = {point.step: point.value for point in mlflow.get_metric_history(run.info.run_id, "train/loss")}
    assert steps_of(mlflow, run) == list(range(1, 15)) and steps_of(mlflow, run, "eval/accuracy") == [12, 14]
    assert losses == pytest.approx({row["step"]: row["loss"] for row in second.run.metric_rows() if "loss" in row})
    assert run.data.metrics["result/accuracy"] == second.result.evaluation["accuracy"]
    assert (run.info.run_name, run.data.params["model.name"], run.data.tags["train.max_steps"]) == (
        "run",
        "mnist-cnn",
        "14",
    )
    assert {item.path for item in mlflow.list_artifacts(run.info.run_id)} == {
        "report.html",
        "result.json",
        "settings.yaml",
    }


def test_what_ended_in_an_outage_is_caught_up_and_registered_once_and_a_rollback_shows(space, digits, mlflow):
    given = [f"data.source={digits}", *SMALL, *mlflow.settings, *GATE, f"gate.name={mlflow.name}"]
    mlflow.relay.is_down = True
    first = steps.run(space, "first", *given)
    assert first.result.status == "succeeded" and "does not yet have this run and its model" in first.said("warning")
    mlflow.relay.is_down = False
    for _ in range(2):
        second = steps.run(space, "second", *given, "train.seed=1")
    runs = {run.info.run_name: run for run in runs_of(mlflow)}
    assert len(runs_of(mlflow)) == 2 and all(steps_of(mlflow, run) == list(range(1, 13)) for run in runs.values())
    versions = {version.tags["version"]: version for version in mlflow.search_model_versions(f"name = '{mlflow.name}'")}
    assert [(name, str(versions[name].version)) for name in sorted(versions)] == [("v0001", "1"), ("v0002", "2")]
    assert [versions[name].run_id for name in sorted(versions)] == [
        runs[name].info.run_id for name in ("first", "second")
    ]
    current = mlflow.get_model_version_by_alias(mlflow.name, "current")
    assert current.tags["data_digest"] == second.result.dataset.digest and current.tags["run"] == "second"
    assert float(current.tags["loss"]) == pytest.approx(second.result.evaluation["loss"], rel=1e-5)
    copy = mlflow.download_artifacts(current.run_id, "models/v0002/provenance.json", str(space.root))
    assert json.loads((space.root / copy).read_text())["run"] == "second"

    client.rollback(mlflow.name, workspace=space.root)
    assert mlflow.get_model_version_by_alias(mlflow.name, "current").tags["version"] == "v0001"
    assert len(mlflow.search_model_versions(f"name = '{mlflow.name}'")) == 2


def test_the_platforms_run_is_joined_and_left_open(space, digits, mlflow, monkeypatch):
    provided = mlflow.create_run(mlflow.create_experiment(mlflow.name))
    monkeypatch.setenv("MLFLOW_RUN_ID", provided.info.run_id)
    ran = steps.Stepwise(space, "run", f"data.source={digits}", *SMALL).through("train")
    monkeypatch.setenv("MLFLOW_RUN_ID", mlflow.create_run("0").info.run_id)  # each step is given another
    ran.finish()
    (run,) = runs_of(mlflow)
    assert steps_of(mlflow, run) == list(range(1, 13))
    assert (run.info.status, run.data.tags["trainlane.status"]) == ("RUNNING", "succeeded")


def test_a_failure_is_recorded_and_other_settings_begin_another_run(space, digits, mlflow):
    given = [f"data.source={digits}", *SMALL, *mlflow.settings, "cluster.max_restarts=0"]
    steps.run(space, "run", *given, hook=at_step(2, mishaps.crash), code=1)
    steps.run(space, "run", *given, "train.learning_rate=0.002")
    ends = {run.info.status: run.data for run in runs_of(mlflow)}
    assert ends["FAILED"].tags["trainlane.error"] and ends["FINISHED"].params["train.learning_rate"] == "0.002"
