"""`runs`, `logs` and `clean`. Stopping is in test_restarts.py."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import samples, steps
from tests.support.command import trainlane
from trainlane import client
from trainlane.client import cleaning
from trainlane.client.cleaning import clean
from trainlane.errors import InputError
from trainlane.workspace import Workspace
from trainlane.workspace.files import lock

SMALL = ["model.name=mnist-cnn", "train.max_steps=1"]


@pytest.fixture(scope="module")
def used(tmp_path_factory):
    """Three runs, each on data of its own. One is published, and one started from another's weights."""
    folder = tmp_path_factory.mktemp("used")
    space = Workspace.at(folder / "workspace")
    extras = {"served": ["gate.metric=loss"], "old": [], "child": ["model.weights=runs/old/model/model.safetensors"]}
    for seed, (name, extra) in enumerate(extras.items()):
        steps.run(space, name, f"data.source={samples.idx_folder(folder / name, seed=seed)}", *SMALL, *extra)
    return space


@pytest.fixture
def aged(used, space):
    shutil.copytree(used.root, space.root, symlinks=True)
    for path in space.root.rglob("*"):
        os.utime(path, (then := path.lstat().st_mtime - 40 * 86400, then), follow_symlinks=False)
    return space


def dataset_of(space, name):
    return space.datasets / Path(client.Result.load(space.run(name).result).dataset.path).name


def test_clean_shows_first_and_keeps_what_is_published(aged):
    doomed = {path for name in ("old", "child") for path in (aged.run(name).path, dataset_of(aged, name))}
    shown = trainlane("clean", "--workspace", aged.root, stdin=subprocess.DEVNULL).stdout
    assert "--yes" in shown and all(str(path) in shown and path.exists() for path in doomed)
    assert clean(lambda offered: True, days=50, workspace=aged.root) == []
    trainlane("clean", "--workspace", aged.root, "--yes")
    assert not any(path.exists() for path in doomed) and [run.name for run in aged.runs()] == ["served"]
    assert dataset_of(aged, "served").exists() and (aged.models / "quickstart/current/model.safetensors").exists()


def test_clean_keeps_a_live_run_its_data_and_the_run_that_it_started_from(aged):
    with lock(aged.run("child").step_lock):
        assert clean(lambda offered: True, days=0, workspace=aged.root) == []
        assert {run.name: run.status for run in client.runs(workspace=aged.root)}["child"] == "running"


def test_clean_keeps_all_data_while_a_run_has_yet_to_choose_its_own(aged):
    aged.run("served").plan.touch()
    assert {path.name for path in clean(lambda offered: True, workspace=aged.root)} == {"old", "child"}


def test_clean_spares_a_run_that_starts_while_the_user_thinks(aged):
    def confirm(offered):
        assert aged.run("child").path in offered
        aged.run("child").plan.touch()
        return True

    assert clean(confirm, workspace=aged.root) == []


def test_clean_removes_only_what_trainlane_wrote(aged, tmp_path):
    old, dataset = aged.run("old"), dataset_of(aged, "old")
    samples.class_folders(aged.datasets / "photos", {"cat": 2})
    shutil.copytree(dataset, aged.datasets / "backup")
    (aged.datasets / ("a" * 20)).symlink_to(shutil.copytree(dataset, tmp_path / "linked"))
    places = [old.path, old.model, old.logs, old.logs / "train-1", old.checkpoints, dataset, aged.datasets]
    for folder in (*places, aged.datasets / ("b" * 20), aged.root / "runs/mine", aged.downloads / "mine"):
        samples.write(folder, {"notes.txt": "mine"})
    ours = {name for name in samples.files_of(aged.root) if name.startswith(("runs/old/", f"datasets/{dataset.name}"))}
    theirs = {name for name in samples.files_of(aged.root) if re.search("notes|photos|backup", name)}

    assert {old.path, dataset} <= set(clean(lambda offered: True, days=0, workspace=aged.root))
    left = set(samples.files_of(aged.root))
    assert theirs <= left and not (ours - theirs) & left and (aged.datasets / ("a" * 20) / "manifest.json").exists()
    assert [run.name for run in client.runs(workspace=aged.root)] == ["served"]


def test_clean_spares_a_run_that_is_continued_while_it_is_at_work(aged, used, monkeypatch):
    """`child` goes first. Whatever is still there by then must be whole, and what is not must be made again."""
    given = [f"data.source={used.root.parent / 'old'}", *SMALL]
    continued, rmtree = steps.Stepwise(aged, "old", *given), shutil.rmtree

    def slowly(path, *arguments, **options):
        if Path(path).exists() and not continued.last_step:
            continued.through("shard")
        rmtree(path, *arguments, **options)

    monkeypatch.setattr(shutil, "rmtree", slowly)
    assert cleaning.clean(lambda offered: True, workspace=aged.root)
    monkeypatch.undo()
    assert continued.last_step == "shard" and continued.finish().result.status == "succeeded"


def test_clean_keeps_a_dataset_that_prepare_has_reused(aged, used):
    dataset = samples.prepared(used.root.parent / "old", aged)
    assert dataset == dataset_of(aged, "old")
    assert dataset not in clean(lambda offered: True, workspace=aged.root) and dataset.exists()


def test_clean_keeps_the_weights_that_a_scripts_option_names(aged, tmp_path):
    main = samples.write(tmp_path / "code", {"main.py": ""}) / "main.py"
    option = f"--init={aged.run('child').model}/model.safetensors"
    steps.Stepwise(aged, "script", f"train.script={main} {option}", recipe="{}").through("plan")
    assert clean(lambda offered: True, days=0, workspace=aged.root) == []


def test_a_live_run_with_damaged_records_keeps_its_data(aged, used):
    live = steps.Stepwise(aged, "old", f"data.source={used.root.parent / 'old'}", "model.name=mnist-cnn")
    live.through("train")
    for record in (*live.run.logs.glob("*/job.json"), live.run.path / ".state/run.json"):
        record.write_text("")
    assert [path.name for path in clean(lambda offered: True, days=0, workspace=aged.root)] == ["child"]


@pytest.mark.parametrize("content", ["", "[]", '{"version": 99}'])
def test_one_bad_record_of_a_run_leaves_the_others_listed(aged, content):
    for name in ("result.json", ".state/run.json", "metrics.jsonl"):
        (aged.run("old").path / name).write_text(content)
    statuses = {run.name: run.status for run in client.runs(workspace=aged.root)}
    assert statuses == {"served": "succeeded", "old": "damaged", "child": "succeeded"}
    assert aged.run("child").path in clean(lambda offered: True, workspace=aged.root)


def test_listing_parses_no_confusion_matrix_and_few_rows_of_metrics(aged, monkeypatch):
    ended = client.Result.load(aged.run("old").result)
    ended.evaluation["confusion_matrix"] = [[7] * 300] * 300
    ended.save(aged.run("old").result)
    aged.run("child").result.unlink()
    aged.run("child").metrics.write_text("".join(json.dumps({"step": step}) + "\n" for step in range(50_001)))
    parsed, loads = [], json.loads
    monkeypatch.setattr(json, "loads", lambda text, **options: parsed.append(len(text)) or loads(text, **options))
    listed = {run.name: run for run in client.runs(workspace=aged.root)}
    clean(lambda offered: False, workspace=aged.root)
    assert listed["old"].evaluation["accuracy"] == ended.evaluation["accuracy"] and listed["child"].step == 50_000
    assert sum(parsed) < 150_000


def test_a_run_without_a_result_waits_for_its_next_step_and_then_counts_as_unfinished(aged):
    run = aged.run("old")
    run.result.unlink()
    (aged.run("child").path / ".state/run.json").write_text("{")
    aged.run("child").result.unlink()
    statuses = {item.name: (item.status, item.step) for item in client.runs(workspace=aged.root)}
    assert statuses == {"served": ("succeeded", 1), "old": ("unfinished", 1), "child": ("damaged", 1)}
    with pytest.raises(InputError, match="is not running"):
        client.stop("old", workspace=aged.root)
    run.plan.touch()
    assert client.runs(workspace=aged.root)[-1].status == "waiting"


def test_logs(used):
    lines = list(client.logs("old", follow=True, workspace=used.root))
    assert [line for line in lines if line.startswith("---")] == ["--- train-1, node 0 ---"]
    assert any("training 1/1" in line for line in lines)
    with pytest.raises(InputError, match="no log of a node 3"):
        list(client.logs("old", node=3, workspace=used.root))
    with pytest.raises(InputError, match="Did you mean"):
        list(client.logs("olt", workspace=used.root))


def test_the_commands_that_list(used):
    def shown(*arguments):
        return trainlane(*arguments, "--workspace", used.root).stdout

    runs, (model,) = json.loads(shown("runs", "--json")), json.loads(shown("models", "--json"))
    assert {run["name"]: run["status"] for run in runs} == dict.fromkeys(["served", "old", "child"], "succeeded")
    assert (model["name"], model["version"], model["current"], model["run"]) == ("quickstart", "v0001", True, "served")
    assert shown("logs", "old").splitlines() == list(client.logs("old", workspace=used.root))
