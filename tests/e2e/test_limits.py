"""Settings past their limits, and mishaps that once ended in a traceback."""

import os
import resource
import shutil
import signal
import stat
import subprocess

import pytest

from tests.support import samples, steps
from tests.support.command import TRAINLANE, trainlane
from trainlane import client
from trainlane.data.images import sharding
from trainlane.errors import InputError, TrainlaneError
from trainlane.settings import load

SMALL = ["model.name=mnist-cnn", "train.max_steps=2"]


@pytest.mark.parametrize(
    ("recipe", "overrides"),
    [
        ("quickstart", "train.batch_size=100000000"),
        ("quickstart", "train.batch_size=100000000 train.global_batch_size=8"),
        ("quickstart", "train.global_batch_size=100000000"),
        ("quickstart", "train.accumulation_steps=100000000"),
        ("quickstart", "train.workers=100000"),
        ("quickstart", "data.image_size=1000000"),
        ("quickstart", "data.source=synthetic data.max_samples=1000000000"),
        ("lora", "lora.rank=100000000"),
        ("lora", "data.max_seq_length=10000000000"),
    ],
)
def test_a_setting_past_its_limit_is_refused(recipe, overrides):
    with pytest.raises(InputError, match="the limit is"):
        load(recipe, overrides.split())


@pytest.mark.parametrize("overrides", [["cluster.nodes=4096"], ["cluster.nodes=16", "cluster.procs_per_node=256"]])
def test_more_processes_than_this_machine_can_run_are_refused_in_planning(space, overrides):
    planned = steps.Stepwise(space, "run", *overrides)
    planned.step()
    assert planned.code == 2 and "cannot run 4,096 processes" in planned.said("error")
    assert "replicas: 4095" in client.render("quickstart", ["cluster.nodes=4096"])


def _cap_memory(attempt, rank):
    size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()  # noqa: SIM115, PTH123
    resource.setrlimit(resource.RLIMIT_AS, (size + 2 * 10**9, resource.RLIM_INFINITY))


def test_the_largest_allowed_batch_trains_on_a_few_samples(space, digits):
    ran = steps.run(space, "run", f"data.source={digits}", *SMALL, f"train.batch_size={1 << 22}", hook=_cap_memory)
    assert ran.result.evaluation["samples"] == 31


def _remove_workspace(attempt, rank):
    shutil.rmtree(attempt.run.workspace.root)


def test_a_workspace_that_vanishes_is_named(space, digits):
    during = steps.run(space, "run", f"data.source={digits}", *SMALL, hook=_remove_workspace, code=1)
    between = steps.Stepwise(space, "other", f"data.source={digits}", *SMALL).through("shard")
    shutil.rmtree(space.root)
    assert "has vanished" in during.said("error") and "has vanished" in between.finish(1).said("error")


def _killed(chunk):
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_sharding_worker_is_one_message(space, tmp_path, monkeypatch):
    monkeypatch.setattr(sharding, "_pack", _killed)
    with pytest.raises(TrainlaneError, match="A worker process was killed"):
        samples.prepared(samples.class_folders(tmp_path / "in", {"cat": 400, "dog": 400}), space)
    assert not list(space.datasets.glob("[!.]*"))


def test_prepare_finishes_when_its_reader_has_gone(space, digits):
    reader, writer = os.pipe()
    os.close(reader)
    command = [TRAINLANE, "prepare", "quickstart", f"data.source={digits}", "--workspace", space.root]
    subprocess.run(command, stdout=writer, stderr=writer, check=False)
    os.close(writer)
    assert list(space.datasets.glob("*/manifest.json"))


def test_under_the_usual_umask_the_group_can_write_all_that_the_commands_make(space, tmp_path, digits):
    (archive := tmp_path / "digits.tgz").write_bytes(samples.tar_bytes(samples.files_of(digits)))
    given = ["quickstart", f"data.source={archive}", *SMALL, "cluster.nodes=1", "gate.metric=loss"]
    for words in (["prepare", *given], ["run", *given, "--name=x"], ["report", "x"], ["rollback", "quickstart", "1"]):
        trainlane(*words, "--workspace", space.root, umask=0o022)
    assert [path for path in (space.root, *space.root.rglob("*")) if not path.stat().st_mode & stat.S_IWGRP] == []
