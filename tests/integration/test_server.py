"""Submitting and scheduling, with the real KFP client and command against a fake server."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support.command import trainlane
from tests.support.kfp_server import KfpServer
from trainlane import client, host
from trainlane.client import InputError, Server, TrainlaneError, connection
from trainlane.client.cron import for_kfp
from trainlane.pipelines import COMPILED
from trainlane.stages import plan
from trainlane.workspace.layout import VARIABLE
from trainlane.workspace.records import Plan

IMAGE = {"image": "team/trainlane:1"}


def kfp(server, *arguments):
    command = [Path(sys.executable).parent / "kfp", "--endpoint", server.url, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def planned(sent, space, monkeypatch):
    """The name and settings that the first step makes of what the server got."""
    definitions = sent["pipeline_spec"]["pipeline_spec"]["root"]["inputDefinitions"]["parameters"]
    given = {name: item["defaultValue"] for name, item in definitions.items()} | sent["runtime_config"]["parameters"]
    monkeypatch.setenv(VARIABLE, str(space.root))
    ticket = plan.plan(given["recipe"], given["overrides"], given["name"], {key: given[key] for key in plan.FORM})
    name = json.loads(ticket)["name"]
    return name, Plan.load(space.run(name).plan).settings


def test_the_committed_file_runs_by_kfp_run_submit(kfp_server, space, monkeypatch):
    given = ["image=team/trainlane:1", "volume=shared", "nodes=3", "learning_rate=0.5", "overrides=train.seed=7"]
    kfp(kfp_server, "run", "submit", "-e", "trials", "-f", COMPILED, *given)
    _, settings = planned(kfp_server.only("runs"), space, monkeypatch)
    assert (settings["cluster"]["nodes"], settings["train"]["learning_rate"], settings["train"]["seed"]) == (3, 0.5, 7)


def test_kfp_recurring_run_create_needs_only_strings_and_each_run_has_its_folder(kfp_server, space, monkeypatch):
    when = ["--experiment-name", "trials", "--job-name", "nightly", "--cron-expression", "0 0 2 * * *", "--enabled"]
    given = ["image=team/trainlane:1", "name=nightly-*", "overrides=cluster.nodes=3 train.epochs=2"]
    kfp(kfp_server, "recurring-run", "create", *when, "--pipeline-package-path", COMPILED, *given)
    (first, settings), (second, _) = (planned(kfp_server.only("recurringruns"), space, monkeypatch) for _ in range(2))
    assert first != second and first.startswith("nightly-") and settings["cluster"]["nodes"] == 3


def test_a_compiled_file_needs_no_arguments_and_has_nothing_that_old_servers_refuse(
    kfp_server, tmp_path, space, monkeypatch
):
    file = client.compile("quickstart", {"train.seed": 5}, **IMAGE, volume="shared", output=tmp_path / "p.yaml")
    kfp(kfp_server, "run", "create", "-e", "trials", "-f", file)
    sent = kfp_server.only("runs")
    sent["runtime_config"].setdefault("parameters", {})
    assert planned(sent, space, monkeypatch)[1]["train"]["seed"] == 5
    pipeline, platform = yaml.safe_load_all(file.read_text())
    assert "\n" not in pipeline["root"]["inputDefinitions"]["parameters"]["recipe"]["defaultValue"]  # for a run's form
    assert {e["container"]["image"] for e in pipeline["deploymentSpec"]["executors"].values()} == {IMAGE["image"]}
    for executor in pipeline["deploymentSpec"]["executors"].values():
        assert executor["container"]["resources"] == {"cpuRequest": 0.25, "memoryRequest": 0.25}
    for executor in platform["platforms"]["kubernetes"]["deploymentSpec"]["executors"].values():
        assert executor["pvcMount"] == [{"constant": "shared", "mountPath": "/workspace"}]


def test_submit_prints_the_url_and_imports_no_torch(kfp_server, space, monkeypatch):
    arguments = ["quickstart", "train.epochs=7", "gate.metric=accuracy", "--image", "x", "--endpoint", kfp_server.url]
    done = trainlane("submit", *arguments, "--wait", env={"PYTHONPROFILEIMPORTTIME": "1"})
    sent = kfp_server.only("runs")
    name, settings = planned(sent, space, monkeypatch)
    url = f"{kfp_server.url}/#/runs/details/{sent['run_id']}"
    assert done.stdout.splitlines() == [f"submitted {name}", url, f"{name} succeeded"]
    assert settings["train"]["epochs"] == 7 and settings["gate"]["name"] == "quickstart"
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "kfp" in imported and "torch" not in imported and "  running train" in done.stderr


def test_waiting_exits_with_1_and_names_the_step_that_failed(kfp_server):
    kfp_server.course = ["RUNNING", 503, 429, "FAILED"]
    arguments = ["quickstart", "--name", "a", "--image", "x", "--endpoint", kfp_server.url, "--wait"]
    assert "The run a failed in its train step" in trainlane("submit", *arguments, code=1).stderr
    assert len(kfp_server.kept["runs"]) == 1


def test_waiting_ends_when_a_run_is_cancelled(kfp_server):
    kfp_server.course = ["CANCELING", "CANCELED"]
    run = Server(kfp_server.url).submit("quickstart", **IMAGE)
    assert run.state() == "canceling"
    with pytest.raises(TrainlaneError, match="was canceled"):
        run.wait()


@pytest.mark.parametrize(
    ("overrides", "options", "message"),
    [
        (["train.epoch=2"], IMAGE, "Did you mean"),
        ([], {}, "No image is named"),
        ([], IMAGE | {"volume": "team.data"}, "KFP cannot mount"),
        ([], IMAGE | {"name": "../up"}, "cannot name a run"),
        (["data.source=http://127.0.0.1/a.tgz?Signature=s3cret"], IMAGE, "with a signature"),
        (["cluster.env.HF_TOKEN=s3cret"], IMAGE, "looks like a credential"),
        (["gate.metric=acuracy"], IMAGE, "Did you mean"),
    ],
)
def test_bad_input_never_reaches_the_server(kfp_server, overrides, options, message):
    with pytest.raises(InputError, match=message) as caught:
        Server(kfp_server.url).submit("quickstart", overrides, **options)
    assert not kfp_server.tokens_seen and "s3cret" not in str(caught.value)


def test_a_schedule_from_creation_to_deletion(kfp_server, space, monkeypatch):
    server, where = Server(kfp_server.url), ["--endpoint", kfp_server.url]
    trainlane(
        "schedule",
        "create",
        "quickstart",
        "train.seed=7",
        "--cron",
        "30 2 * * 1",
        "--name",
        "weekly",
        "--image",
        "x",
        *where,
    )
    sent = kfp_server.only("recurringruns")
    assert sent["trigger"] == {"cron_schedule": {"cron": "0 30 2 * * 1"}} and sent["mode"] == "ENABLE"
    assert sent["no_catchup"] and sent["max_concurrency"] == 1
    assert sent["runtime_config"]["parameters"]["name"] == "weekly-*" and sent["pipeline_version_reference"]
    name, settings = planned(
        sent | {"runtime_config": {"parameters": {}}}, space, monkeypatch
    )  # some servers drop them
    assert name.startswith("weekly-") and settings["train"]["seed"] == 7
    with pytest.raises(InputError, match="already a schedule"):
        server.schedule("quickstart", cron="@daily", name="weekly", **IMAGE)
    for name in ("b", "c"):
        server.schedule("quickstart", cron="@daily", name=name, **IMAGE)
    trainlane("schedule", "pause", "c", *where)
    listed = trainlane("schedule", "list", *where).stdout.splitlines()
    assert [line.split()[::7] for line in listed[1:]] == [["weekly", "enabled"], ["b", "enabled"], ["c", "paused"]]
    server.resume("c")
    server.delete(sent["recurring_run_id"])
    assert [(item.name, item.enabled) for item in server.schedules()] == [("b", True), ("c", True)]
    assert len(kfp_server.kept["experiments"]) == 1
    with pytest.raises(InputError, match="no schedule 'weekly'"):
        server.pause("weekly")


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        ("*/15 1-3,22 * JAN mon-fri", "0 */15 1-3,22 * JAN mon-fri"),
        ("5 0 2 * * ?", "5 0 2 * * ?"),
        ("0 0 * * 5-7", "0 0 0 * * 5,6,0"),
        ("@weekly", "0 0 0 * * 0"),
    ],
)
def test_cron(given, sent):
    assert for_kfp(given) == sent


@pytest.mark.parametrize("cron", ["", "nightly", "0 24 * * *", "0 2 0 * *", "*/0 * * * *", "5-1 * * * *", "0 2 * * x"])
def test_a_wrong_cron_is_refused(cron):
    with pytest.raises(InputError, match="The schedule"):
        for_kfp(cron)


def test_a_private_certificate_and_a_token(tmp_path):
    pem = tmp_path / "server.pem"
    names = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes", "-keyout", pem]
    subprocess.run(["openssl", "req", "-x509", *key, *names, "-out", pem], check=True, capture_output=True)
    with KfpServer(pem) as secure:
        secure.token = "right"
        with pytest.raises(InputError, match="--ca-bundle"):
            Server(secure.url, token="right").schedules()
        with pytest.raises(InputError, match=r"403.*TRAINLANE_TOKEN"):
            Server(secure.url, token="wrong", ca_bundle=pem).schedules()
        assert Server(secure.url.removeprefix("https://"), token="right", ca_bundle=pem).schedules() == []


def test_a_workbench_needs_no_arguments_and_keeps_its_token_from_other_servers(kfp_server, tmp_path, monkeypatch):
    dashboard = "https://dashboard.example/external/elyra/team"
    runtime = {"metadata": {"api_endpoint": kfp_server.url, "public_api_endpoint": dashboard}}
    for name, text in {"runtime.json": json.dumps(runtime), "token": "first\n", "namespace": "team"}.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(connection, "_RUNTIME", tmp_path / "runtime.json")
    monkeypatch.setattr(connection, "SERVICE_ACCOUNT", tmp_path)
    kfp_server.token = "first"
    run = Server().submit("quickstart", **IMAGE)
    assert run.url == f"{dashboard}/runs/{run.id}" and kfp_server.only("experiments")["namespace"] == "team"
    kfp_server.token = "rotated"
    (tmp_path / "token").write_text("rotated")
    assert run.state() == "pending"
    with KfpServer() as other:
        Server(other.url).schedules()
        assert other.tokens_seen == [None]


def test_a_refusal_is_one_message_in_kubeflows_own_namespace_too(kfp_server):
    kfp_server.token = "right"
    with pytest.raises(InputError, match=r"403.*now kubeflow"):
        Server(kfp_server.url, namespace="kubeflow").schedules()
    assert len(kfp_server.tokens_seen) == 1


def test_no_server_is_one_message():
    with pytest.raises(InputError, match="--endpoint"):
        Server()
    with pytest.raises(TrainlaneError, match=r"cannot be reached.*refused"):
        Server(f"http://127.0.0.1:{host.free_port()}").schedules()
