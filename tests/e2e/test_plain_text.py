"""Names from users and their files stay text in KFP, in terminals and in the model card."""

import json
import re

import pytest
import yaml

from tests.support import samples, steps
from tests.support.command import result, trainlane
from trainlane import client
from trainlane.settings import load

PLACEHOLDERS = "{{$.pipeline_task_name}}{{$.x}}[[RunUUID]]$(HOME)"
CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]")
ODD = "a\x1b]0;title\x07\tb\nerror: c\u202e"
SPELT = r"a\x1b]0;title\x07\tb\nerror: c\u202e"


def test_kfp_expands_nothing_in_a_name_or_a_path(space, tmp_path):
    source = samples.idx_folder(tmp_path / "kfp-workspace" / PLACEHOLDERS)
    name, given = f"a{PLACEHOLDERS}", [f"data.source={source}", "model.name=mnist-cnn", "train.max_steps=1"]
    trainlane("run", "quickstart", *given, "cluster.nodes=1", "--name", name, "--workspace", space.root)
    assert [run.name for run in space.runs()] == [name] and result(space.run(name))["status"] == "succeeded"
    assert yaml.safe_load(space.run(name).settings.read_text())["data"]["source"] == str(source)


def test_a_server_is_sent_nothing_that_it_would_expand(kfp_server):
    given = {"data.source": f"in/{PLACEHOLDERS}", "cluster.env": {"A": f"x\n{PLACEHOLDERS}" * 9, "B": "{{{ \\{{"}}
    client.Server(kfp_server.url).submit("quickstart", given, image="image", name=PLACEHOLDERS)
    sent = kfp_server.only("runs")["runtime_config"]["parameters"]
    assert not re.search(r"\{\{|\[\[|\$\(", json.dumps(sent))
    settings = load(sent["recipe"])
    assert (settings.data.source, settings.cluster.env) == (given["data.source"], given["cluster.env"])


@pytest.mark.parametrize("name", [f"cat/{ODD}.png", f"{ODD}.txt"])
def test_a_file_name_is_one_line_of_an_error_or_a_warning(space, tmp_path, name):
    photos = samples.write(samples.class_folders(tmp_path / "in", {"cat": 3, "dog": 3}), {f"cat/{name}": "no image"})
    shown = trainlane("prepare", "quickstart", f"data.source={photos}", "--workspace", space.root, code=None).stderr
    assert SPELT in shown and not CONTROL.search(shown) and "\nerror: c" not in shown


def test_a_class_name_stays_in_its_column_and_its_cell(space, tmp_path):
    photos = samples.class_folders(tmp_path / "in", {ODD: 4, f"{ODD}2": 4})
    given = [f"data.source={photos}", "model.name=mnist-cnn", "train.max_steps=1", "gate.metric=loss"]
    steps.run(space, "run", *given)
    card = (space.models / "quickstart/current/README.md").read_text()
    assert f"`{SPELT}`" in card and not CONTROL.search(card)
    file = photos / ODD / "0.png"
    (line,) = trainlane("predict", "quickstart", file, "--workspace", space.root).stdout.splitlines()
    shown, answer, _ = line.split("\t")
    assert shown == str(file).replace(ODD, SPELT) and answer.rstrip("2") == SPELT
    assert samples.manifest(next(space.datasets.glob("[!.]*"))).classes == [ODD, f"{ODD}2"]
