"""The components that stand alone. The sweep runs on KFP's local runner, and the rest in this process."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.support import samples, steps
from trainlane import client
from trainlane.components import standalone as components
from trainlane.stages import standalone
from trainlane.workspace.layout import VARIABLE

SMALL = "model.name=mnist-cnn train.batch_size=8 train.epochs=1 cluster.nodes=1"
_SWEEP = """
import json, sys
from kfp import local
from trainlane.pipelines.sweep import sweep
local.init(local.SubprocessRunner(use_venv=False))
print(sweep(**json.loads(sys.argv[1])).output)
"""


def test_the_sweep_shards_once_and_publishes_the_best(space, digits, tmp_path):
    overrides = f"data.source={digits} {SMALL} gate.metric=loss"
    trials = ["train.learning_rate=1e-6", "train.learning_rate=3e-3"]
    command = [sys.executable, "-c", _SWEEP, json.dumps({"image": "unused", "overrides": overrides, "trials": trials})]
    variables = os.environ | {VARIABLE: str(space.root)}
    done = subprocess.run(command, env=variables, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.endswith("models/quickstart/v0001\n"), done.stdout + done.stderr
    assert (done.stdout.count("] wrote 103 training"), done.stdout.count("] reusing 103 training")) == (1, 2)
    runs, (model,) = client.runs(workspace=space.root), client.models(workspace=space.root)
    assert [run.status for run in runs] == ["succeeded"] * 2
    assert model.run == min(runs, key=lambda run: run.evaluation["loss"]).name
    copies = {file.read_bytes() for file in tmp_path.glob("local_outputs/**/model.safetensors")}
    assert copies == {(run.model / "model.safetensors").read_bytes() for run in space.runs()}


@pytest.mark.parametrize("name", ["prepare", "train", "evaluate", "publish"])
def test_every_argument_is_described(name):
    spec = getattr(components, name).component_spec
    assert spec.description and all(argument.description for argument in spec.inputs.values())


@pytest.fixture
def artifact(space, tmp_path, monkeypatch):
    monkeypatch.setenv(VARIABLE, str(space.root))
    with steps.forked():
        yield lambda name: SimpleNamespace(path=str(tmp_path / "artifacts" / name), metadata={})


def test_other_tasks_data_is_trained_and_scored_and_a_retry_is_the_same_run(space, artifact, tmp_path):
    for name, seed in (("raw", 0), ("new", 1)):
        samples.idx_folder(tmp_path / "artifacts" / name, test=31 + seed, seed=seed)
    for _ in range(2):
        model, report = artifact("model"), artifact("report")
        scores = standalone.train("quickstart", SMALL, "", artifact("raw"), model, report, copy=False)
    (run,) = space.runs()
    assert len(run.state().attempts) == 1 and model.metadata["accuracy"] == scores.scalars["accuracy"]
    assert standalone.score(model, "", None, report).scalars == scores.scalars
    assert standalone.score(model, "", artifact("new"), report).scalars["samples"] == 32


def test_what_would_make_models_incomparable_is_refused(space, artifact, digits, capsys):
    def refusal(function, *arguments, **options):
        with pytest.raises(SystemExit, match="2"):
            function(*arguments, **options)
        return capsys.readouterr().out

    data, outputs = artifact("data"), (artifact("one"), artifact("report"))
    standalone.prepare("quickstart", f"data.source={digits} {SMALL}", None, data)
    said = refusal(standalone.train, "", "data.max_samples=20", "", data, *outputs, copy=False)
    assert "data.max_samples would change the dataset" in said
    standalone.train("", "", "", data, *outputs, copy=False)
    other = f"data.source={digits} {SMALL} data.max_eval_samples=20"
    standalone.train("quickstart", other, "", None, artifact("two"), outputs[1], copy=False)
    assert "Nothing says which model is best" in refusal(standalone.publish, [outputs[0]], "")
    assert "different datasets" in refusal(standalone.publish, [outputs[0], artifact("two")], "gate.metric=loss")
    assert "not from Trainlane's train component" in refusal(standalone.score, data, "", None, outputs[1])
