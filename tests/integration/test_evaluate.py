"""`trainlane evaluate`, with forked ranks."""

import json
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image
from typer.testing import CliRunner

from tests.support import samples, steps, tiny_models
from tests.support.command import ROOT, wait_for
from tests.support.release import fake_commands
from trainlane import client, host
from trainlane.cli.main import app
from trainlane.client.cleaning import clean
from trainlane.errors import Detached, InputError, Interrupted
from trainlane.evaluation import predictions
from trainlane.training.scoring import Scoring
from trainlane.workspace import Workspace

NAMES = ["a", "b", "c", "d"]
DIGITS = ["data.source=digits", "data.classes=[a,b,c,d]", "train.epochs=4", "train.batch_size=8", "train.eval_epochs=0"]
DIGITS += ["data.max_eval_samples=20", "data.format=idx", "gate.metric=accuracy"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    space = Workspace.at(tmp_path_factory.mktemp("trained"))
    samples.idx_folder(space.root / "digits")
    shutil.copytree(ROOT / "examples", space.root / "mine")
    steps.run(space, "cnn", *DIGITS, "model.name=mnist-cnn", "gate.name=served", "cluster.nodes=2")
    steps.run(space, "own", *DIGITS, "task=own_task:Perceptron", "train.code=mine", "gate.name=perceptron")
    return space


@pytest.fixture
def space(trained, tmp_path):
    """A copy, so that every model has also been moved."""
    return Workspace.at(shutil.copytree(trained.root, tmp_path / "workspace", symlinks=True))


def evaluate(space, model, *overrides, hook=None):
    with steps.forked(hook):
        return client.evaluate(model, overrides, workspace=space.root)


def of_run(space, name):
    return json.loads(space.run(name).result.read_text())["evaluation"]


def rows_of(space, result):
    return predictions.read(space.root / "evaluations" / result.name / "predictions.jsonl")


def photos(folder, names, count=40, seed=7, side=12, mode="L"):
    """Pictures like the digits, in a folder for each class that `names` has a name for."""
    for number, (pixels, label) in enumerate(zip(*samples.pictures(count, seed=seed), strict=True)):
        if name := names.get(NAMES[label]):
            (folder / name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).resize((side, side)).convert(mode).save(folder / name / f"{number}.png")
    return f"data.source={folder}"


def test_a_run_gets_its_own_figures_as_json_and_nothing_of_it_changes(space):
    shutil.rmtree(space.root / "digits")
    before = [samples.files_of(space.root / name) for name in ("runs", "models", "datasets")]
    with steps.forked():
        shown = CliRunner().invoke(app, ["evaluate", "cnn", "--json", "--workspace", str(space.root)])
    (kept,) = space.evaluations()
    assert json.loads(shown.stdout) == of_run(space, "cnn") == json.loads(kept.result.read_text())["evaluation"]
    assert kept.predictions.read_bytes() == space.run("cnn").predictions.read_bytes()
    assert str(kept.path) in shown.stderr and "warning" not in shown.stderr
    assert [samples.files_of(space.root / name) for name in ("runs", "models", "datasets")] == before

    assert [run.name for run in client.runs(workspace=space.root)] == ["cnn", "own"]
    assert "Nothing was trained" in client.report(kept.name, workspace=space.root).text
    assert "--- evaluate-1, node 1 ---" in client.logs(kept.name, node=1, workspace=space.root)
    with pytest.raises(InputError, match="is an evaluation, and has no model"):
        evaluate(space, kept.name)
    assert kept.path in clean(lambda _: True, days=0, workspace=space.root) and not kept.path.exists()


@pytest.mark.parametrize("model", ["served", "perceptron/v0001"])
def test_other_data_may_have_fewer_classes_and_another_size(space, tmp_path, model):
    """The training source's format and its limit on samples would spoil this, as would today's code."""
    (space.root / "mine/own_task.py").write_text("raise RuntimeError")
    shutil.rmtree(space.root / "runs")
    source = photos(tmp_path / "new", {"b": "b", "d": "d"}, count=60, side=20, mode="RGB")
    result = evaluate(space, model, source, "cluster.nodes=3")
    assert (result.evaluation["samples"], result.attempts[0].world_size, len(rows_of(space, result))) == (30, 3, 30)
    assert result.evaluation["accuracy"] > 0.9


def test_classes_go_by_name(space, tmp_path, capsys):
    result = evaluate(space, "cnn", photos(tmp_path / "added", {"a": "new", "b": "c", "c": "b", "d": "d"}))
    assert "the model does not know new (10 samples of 40)" in capsys.readouterr().err
    found = {(row["label"], row["prediction"]) for row in rows_of(space, result)}
    assert found == {("new", "a"), ("c", "b"), ("b", "c"), ("d", "d")} and result.evaluation["accuracy"] == 0.25
    json.dumps(result.evaluation, allow_nan=False)

    with pytest.raises(InputError, match="has no label for them"):
        evaluate(space, "own", f"data.eval_source={tmp_path / 'added'}")
    with pytest.raises(InputError, match=r"knows none of the classes(.|\n)*has cat, dog\. The model has a, b, c, d"):
        evaluate(space, "cnn", photos(tmp_path / "pets", {"a": "cat", "b": "dog"}))
    assert len(space.evaluations()) == 1


def test_training_samples_and_bare_numbers_are_warned_of(space, tmp_path, capsys):
    source = samples.idx_folder(tmp_path / "seen", test=0)
    result = evaluate(space, "served", f"data.source={source}")
    said = capsys.readouterr().err
    assert "trained on 103 of these 103 samples" in said and "taken to be numbered as in training" in said
    assert result.evaluation["samples"] == result.evaluation["trained_on"] == 103
    assert result.evaluation["accuracy"] > 0.9
    assert "trained on 103 of these samples" in client.report(result.name, workspace=space.root).text


def test_a_model_from_a_cluster_is_scored_here_even_after_its_dataset_is_gone(space, capsys):
    record = json.loads((path := space.models / "served/v0001/provenance.json").read_text())
    record["settings"]["cluster"] |= {"launcher": "slurm", "nodes": 64, "accelerator": "amd", "image": "lumi.sif"}
    path.write_text(json.dumps(record))
    shutil.rmtree(space.datasets)
    result = evaluate(space, "served")
    assert [(attempt.launcher, attempt.world_size) for attempt in result.attempts] == [("local", 1)]
    own = of_run(space, "cnn")
    assert result.evaluation == own | {"loss": pytest.approx(own["loss"], abs=1e-5)}
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.epochs=3", "train.epochs does not apply to `trainlane evaluate`: it trains nothing"),
        ("train={learning_rate: 1}", "train.learning_rate does not apply"),
        ("model.name=resnet8", "model.name does not apply .* scored as it was trained"),
        ("data.image_size=64", "data.image_size does not apply"),
        ("gate.min=0.5", "it publishes nothing"),
        ("data.max_samples=5", "data.max_eval_samples"),
        ("eval.metrics=exact_match", "eval.metrics applies to causal-lm"),
        ("data.sorce=x", "Did you mean 'data.source'"),
        ("data.source=", "data.source is empty"),
        ("data.source=nowhere", "data.source: .*nowhere"),
    ],
)
def test_what_makes_no_sense_is_refused_and_leaves_nothing(trained, override, message):
    with pytest.raises(InputError, match=message):
        evaluate(trained, "cnn", override)
    assert not (trained.root / "evaluations").exists()


def never_ending(attempt, rank):
    Scoring.run = lambda self: time.sleep(600)


def test_an_evaluation_is_listed_while_it_runs_and_can_be_stopped(space):
    with ThreadPoolExecutor() as pool:
        going = pool.submit(evaluate, space, "own", "cluster.grace_seconds=1", hook=never_ending)
        (kept,) = wait_for(lambda: [run for run in space.evaluations() if run.lease.exists()])
        assert (kept.name, "running") in [(run.name, run.status) for run in client.runs(workspace=space.root)]
        client.stop(kept.name, workspace=space.root)
        with pytest.raises(Interrupted, match="repeat the command"):
            going.result()
    assert "Stopped" in client.report(kept.name, workspace=space.root).text


def test_the_same_command_attaches_to_its_slurm_job(space, tmp_path, monkeypatch, capsys):
    """Whenever Slurm is asked about the job, the terminal is lost."""
    queued = tmp_path / "queued"
    commands = fake_commands(
        tmp_path / "bin",
        sbatch=f"cat >/dev/null; [[ $* == *--test-only* ]] || echo 7 | tee -a {queued}",
        squeue=f"[ -e {queued} ] || exit 0; echo '7|PENDING|Priority|main normal'; kill -HUP $PPID",
    )
    monkeypatch.setenv("PATH", commands)
    with host.on_signals(lambda _: None, signal.SIGHUP):
        for _ in range(2):
            with pytest.raises(Detached, match=r"job 7, which goes on\. To continue, repeat the command"):
                evaluate(space, "cnn", "cluster.launcher=slurm")
    assert "attaching to Slurm job 7" in capsys.readouterr().err and queued.read_text() == "7\n"
    (kept,) = space.evaluations()
    assert (kept.name, "unattended") in [(run.name, run.status) for run in client.runs(workspace=space.root)]
    assert not {kept.path, space.run("cnn").path} & set(clean(lambda _: True, days=0, workspace=space.root))


def test_the_drop_ins_model_needs_no_training_split(space, tmp_path):
    record = json.loads((path := space.models / "served/v0001/provenance.json").read_text())
    record["settings"]["task"] = "trainlane.tasks.classic:Classic"
    path.write_text(json.dumps(record))
    assert evaluate(space, "served", photos(tmp_path / "new", {"a": "a"})).evaluation["accuracy"] > 0.8


def test_an_adapter_is_scored_with_its_base_and_with_new_metrics(space, tmp_path, monkeypatch):
    tiny_models.make(space.root / "base")
    given = [f"data.source={tiny_models.counting(tmp_path / 'rows', 8)}", "data.max_seq_length=64", "train.max_steps=2"]
    steps.run(space, "lora", *given, "model.name=base", "data.prompt_field=prompt", recipe="lora")
    assert evaluate(space, "lora").evaluation == of_run(space, "lora")

    monkeypatch.chdir(tmp_path)
    tiny_models.write_rows(tmp_path / "new.jsonl", [{"question": f"Say {n}", "answer": "x" * n} for n in (1, 2, 6)])
    (tmp_path / "mine.py").write_text("def length(output, reference):\n    return len(reference.strip())\n")
    scores = evaluate(space, "lora", "data.source=new.jsonl", "eval.metrics=mine:length", "eval.max_new_tokens=2")
    assert [scores.evaluation[name] for name in ("samples", "length", "base_length")] == [3, 3, 3]

    shutil.copyfile(space.run("cnn").model / "model.safetensors", space.root / "base/model.safetensors")
    with pytest.raises(InputError, match="has changed since lora was trained from it"):
        evaluate(space, "lora")
