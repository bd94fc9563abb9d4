"""All that a user of a release may have keeps working. `tests/support/release.py` makes the fixtures."""

import contextlib
import json
import os
import subprocess
import sys
import tarfile
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.support import samples, steps
from tests.support.command import ROOT, trainlane
from tests.support.ranks import largest_difference, without_dropout
from tests.support.release import fake_commands
from trainlane import client, host
from trainlane.workspace import Workspace

_KFP_LOCAL = """
import json, sys
from kfp import components, local
local.init(local.SubprocessRunner(use_venv=False), "artifacts", "kfp-workspace")
components.load_component_from_file("train.yaml")(**json.loads(sys.argv[1]))
"""


@dataclass
class Release:
    folder: Path
    space: Workspace
    facts: dict

    def run(self, name, *more, like=None, **options):
        recipe, *overrides = self.facts["runs"][like or name]
        return steps.run(self.space, name, *overrides, *more, recipe=recipe, hook=without_dropout, **options)

    def ask(self, question):
        words = self.facts["questions"][question]
        return json.loads(trainlane(*words, "--json", "--workspace", ".", cwd=self.space.root).stdout)

    def names(self, folder):
        return sorted(path.name for path in (self.space.root / folder).glob("[!.]*"))


@pytest.fixture(params=sorted(path.name for path in (ROOT / "tests/fixtures").glob("release-*.tar.xz")))
def release(request, tmp_path, monkeypatch):
    with tarfile.open(ROOT / "tests/fixtures" / request.param) as archive:
        age = time.time() - max(member.mtime for member in archive)
        for member in archive:  # as if just made, since a run's status depends on its age
            member.mtime += age
        samples.extract(archive, tmp_path)
    commands = fake_commands(
        tmp_path / "bin",
        squeue="exit 0",
        sbatch=f'cat >/dev/null; [[ $* == *--test-only* ]] || {{ echo "$*" >>{tmp_path}/submitted; exit 1; }}',
        scancel="exit 1",
        scontrol="echo 127.0.0.1",
        srun='while [[ $1 == --* ]]; do shift; done; SLURM_PROCID=0 exec "$@"',
    )
    monkeypatch.setenv("PATH", commands)
    return Release(tmp_path, Workspace.at(tmp_path / "workspace"), json.loads((tmp_path / "release.json").read_text()))


def assert_holds(now, then, where="", ignoring=()):
    """Every field of the release's JSON is still there, with its value. There may be more."""
    if isinstance(then, dict):
        for key, value in then.items():
            assert key in now, f"{where}.{key} is gone"
            if key not in ignoring:
                assert_holds(now[key], value, f"{where}.{key}", ignoring)
    elif isinstance(then, list):
        assert len(now) == len(then), where
        for index, pair in enumerate(zip(now, then, strict=True)):
            assert_holds(*pair, f"{where}[{index}]", ignoring)
    else:
        assert now == (pytest.approx(then, rel=1e-3) if isinstance(then, float) else then), where


def weights(folder):
    (file,) = folder.glob("*.safetensors")
    return load_file(file)


def test_its_runs_and_models_are_listed_as_the_release_listed_them(release):
    def by_name(rows):
        return {f"{row['name']} {row.get('version', '')}": row for row in rows}

    for question in ("runs", "models"):
        now, then = by_name(release.ask(question)), by_name(release.facts["answers"][question])
        assert now.keys() == then.keys()
        assert_holds(now, then, question, ignoring=("changed", "path"))


def test_each_of_its_runs_has_a_report_and_a_log(release):
    root = release.space.root
    for name in release.facts["runs"]:
        assert name in client.report(name, workspace=root).html
    assert "accuracy" in client.compare(["first", "second"], workspace=root).text
    assert "--- train-1, node 1 ---" in client.logs("fsdp", node=1, workspace=root)


@pytest.mark.parametrize("question", ["image", "prompt"])
def test_its_published_models_answer_as_they_did(release, question):
    assert_holds(release.ask(question), release.facts["answers"][question], question)


def test_its_model_rolls_back_and_is_what_a_new_one_must_beat(release):
    root = release.space.root
    assert client.rollback("digits", workspace=root).run == "first"
    assert [m.version for m in client.models(workspace=root) if m.name == "digits" and m.current] == ["v0001"]
    datasets, downloads = release.names("datasets"), release.names("downloads")
    result = release.run("third", like="second").result
    assert (result.gate.compared_with, result.gate.published) == ("v0001", "models/digits/v0003")
    assert result.dataset.reused and (release.names("datasets"), release.names("downloads")) == (datasets, downloads)

    # The same settings give the same model, so the release's files show which fields ours must have.
    for then, now in (
        ("runs/second/result.json", "runs/third/result.json"),
        ("models/digits/v0002/config.json", "models/digits/v0003/config.json"),
    ):
        ours, theirs = (json.loads((root / path).read_text()) for path in (now, then))
        assert_holds(ours, theirs, now, ignoring=("name", "model", "path", "gate", "attempts", "useful_time_share"))
    ours, theirs = ({key for row in release.space.run(n).metric_rows() for key in row} for n in ("third", "second"))
    assert ours >= theirs


@pytest.mark.parametrize(("name", "total"), [("ddp", 21), ("fsdp", 15)])
def test_its_unfinished_runs_continue_to_the_weights_that_it_reaches(release, name, total):
    """Without dropout, so that torch's generator does not matter."""
    datasets = release.names("datasets")
    ran = release.run(name)
    assert (ran.result.resumed_from_step, ran.result.steps, ran.result.world_size) == (5, total, 2)
    assert ran.result.dataset.reused and release.names("datasets") == datasets
    assert largest_difference(weights(ran.run.model), weights(release.folder / "continued" / name)) < 1e-4


def test_its_finished_run_exports_the_best_checkpoint_that_it_kept(release):
    run = release.space.run("lora")
    rows = [row | {"eval_loss": 1.0} if row["step"] == 10 and "eval_loss" in row else row for row in run.metric_rows()]
    run.metrics.write_text("".join(json.dumps(row) + "\n" for row in rows))  # as if it had overfit after step 10
    (then,) = (row["eval_perplexity"] for row in rows if row.get("eval_loss") == 1)
    result = release.run("lora", "train.export=best", "gate.no_worse=false").result
    assert (result.resumed_from_step, result.steps, result.exported_step) == (15, 15, 10)
    assert result.evaluation["perplexity"] == pytest.approx(then, 1e-5)
    assert result.gate.published == "models/counting/v0002"


@pytest.mark.parametrize("name", ["lora", "script"])
def test_its_finished_runs_are_not_trained_or_published_again(release, name):
    before = json.loads(release.space.run(name).result.read_text())
    result = release.run(name).result
    assert result.status == "succeeded" and [a.name for a in result.attempts if a.stage == "train"] == ["train-1"]
    assert_holds(result.evaluation, before["evaluation"], "evaluation")
    assert result.dataset.reused and result.dataset.digest == before["dataset"]["digest"]
    assert len(client.models(workspace=release.space.root)) == len(release.facts["answers"]["models"])


def test_its_compiled_pipeline_runs_on_this_code(release):
    """The run is already trained, so each step does its part and no node has to start."""
    recipe, *overrides = release.facts["runs"]["second"]
    form = {"recipe": recipe, "overrides": "\n".join([*overrides, "gate.name=again"]), "name": "second"}
    done = subprocess.run(
        [sys.executable, "-c", _KFP_LOCAL, json.dumps(form | {"nodes": 1, "accelerator": "cpu"})],
        env=os.environ | {"TRAINLANE_WORKSPACE": str(release.space.root), "TMPDIR": str(release.folder)},
        cwd=release.folder,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    (model,) = (model for model in client.models(workspace=release.space.root) if model.name == "again")
    assert (model.run, model.current, model.evaluation["accuracy"]) == ("second", True, 1)


@contextlib.contextmanager
def started_by_slurm(release, folder):
    """Run a queued script, with only the paths of its workspace and its interpreter changed."""
    text = (folder / "job.sh").read_text().replace(release.facts["python"], sys.executable)
    (script := release.folder / "spooled.sh").write_text(
        text.replace(release.facts["workspace"], str(release.space.root))
    )
    allocation = {"SLURM_JOB_ID": "7", "SLURM_CPUS_PER_TASK": "1", "SLURM_JOB_NODELIST": "node"}
    name, ended = json.loads((folder / "submission.json").read_text())["name"], release.folder / "ended"
    listing = f'[[ -e {ended} || $* != *--name={name}* ]] || echo "7|RUNNING|None|small"'
    fake_commands(release.folder / "bin", squeue=listing)
    with (folder / "7.log").open("w") as log:
        command = ["bash", "-c", f"trap 'touch {ended}' EXIT; bash {script}"]
        job = subprocess.Popen(
            command, env=os.environ | allocation | {"GLOO_SOCKET_IFNAME": "lo"}, stdout=log, stderr=log
        )
    try:
        yield job
    finally:
        host.send(host.family(job.pid) if job.poll() is None else [])
        job.wait()


def test_its_queued_training_job_runs_and_the_same_command_attaches_to_it(release):
    run = release.space.run("queued")
    with started_by_slurm(release, run.submission.parent) as job:
        ran = release.run("queued", code=2)  # the fake sbatch refuses the next job, which would evaluate
        assert "attaching to Slurm job 7" in ran.said("note"), ran.said("error")
        assert job.wait(60) == 0
    (submitted,) = (release.folder / "submitted").read_text().splitlines()
    assert "--job-name=queued-evaluate-" in submitted
    result = release.run("queued", "cluster.launcher=local").result
    assert [(a.name, a.launcher) for a in result.attempts] == [("train-1", "slurm"), ("evaluate-1", "local")]
    assert result.steps == 21 and result.evaluation["accuracy"] > 0.9


def test_its_queued_sharding_job_writes_the_dataset_that_the_run_then_finds(release):
    (folder,) = release.space.datasets.glob(".jobs/[!.]*")
    with started_by_slurm(release, folder) as job:
        assert job.wait(300) == 0, (folder / "7.log").read_text()
    recipe, *overrides = release.facts["runs"]["queued-sharding"]
    assert client.prepare(recipe, overrides, workspace=release.space.root).name == folder.name
    assert not (release.folder / "submitted").exists()


def test_its_models_are_evaluated_to_its_figures(release):
    root = release.space.root
    for model, run in (("digits", "second"), ("runs/lora", "lora")):
        with steps.forked():
            scores = client.evaluate(model, workspace=root).evaluation
        then = json.loads(release.space.run(run).result.read_text())["evaluation"]
        assert_holds(scores, then, model, ignoring=("generations",))  # which now show the stop token
    with pytest.raises(client.InputError, match="was trained by a script"):
        client.evaluate("script", workspace=root)
