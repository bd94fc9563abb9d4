"""A few faults of the campaign in benchmarks/faults, and the other ways to end the real command's nodes."""

import re
import signal

import pytest

from benchmarks.faults.actions import Fault
from benchmarks.faults.trial import Trial
from tests.support import samples
from tests.support.command import ROOT, finish, processes, result, start, trainlane, wait_for
from trainlane import host
from trainlane.node.torchrun import without_barrier_trace


@pytest.fixture
def source(web, digits):
    return web.put("/digits.tgz", samples.tar_bytes(samples.files_of(digits)))


def test_a_frozen_rank_is_named_and_replaced_and_a_killed_step_is_continued(source, tmp_path):
    frozen = Trial(tmp_path / "frozen", source, Fault("train", 8, "freeze a rank", node=1))
    ending = frozen.run()
    first, second = ending.attempts[:2]
    assert ending.codes == [0] and first["message"].startswith("Rank 1 on node 1") and "frozen" in first["message"]
    assert second["first_step"] > 0 and len(list(frozen.space.run("run").logs.glob("train-1/*.stack.txt"))) == 2

    killed = Trial(tmp_path / "killed", source, Fault("save", 30, "kill the step")).run()
    assert killed.codes == [1, 0] and "may have been killed" in killed.error
    assert killed.weights == ending.weights


def in_ranks(folder, code):
    """The setting that runs this code in each rank before it starts."""
    (folder / "site").mkdir()
    lines = ["import os, sys, time", "if 'LOCAL_RANK' in os.environ:", *(f"    {line}" for line in code.splitlines())]
    (folder / "site/sitecustomize.py").write_text("\n".join(lines))
    return f"cluster.env.PYTHONPATH={folder / 'site'}:{ROOT / 'src'}"


@pytest.fixture
def long_run(space, digits):
    settings = [f"data.source={digits}", "model.name=mnist-cnn", "train.max_steps=1000000", "train.log_steps=1"]
    settings += ["train.save_epochs=0", "train.eval_epochs=0", "--workspace", space.root, "--name", "run"]
    yield lambda *overrides: start("run", "quickstart", *overrides, *settings)
    host.send(processes(space))  # it would go on for days after a failed test


def test_a_slow_save_gets_the_whole_grace_period_and_stop_saves_too(space, long_run, tmp_path):
    slow = """
def slow(event, given):
    if event == "os.rename" and str(given[0]).endswith("train-1.partial"):
        time.sleep(45)
sys.addaudithook(slow)"""
    run = space.run("run")
    command = long_run(in_ranks(tmp_path, slow), "cluster.grace_seconds=120", "cluster.max_restarts=0")
    wait_for(run.metric_rows)
    processes(space, "trainlane.node", PET_NODE_RANK=1)[0].send_signal(signal.SIGTERM)
    saved = wait_for(run.checkpoint_steps)[0]
    assert {path.name for path in run.checkpoint(saved).glob("*.distcp")} == {"__0_0.distcp", "__1_0.distcp"}
    wait_for(lambda: run.metric_rows()[-1]["step"] > saved)
    stopped = trainlane("stop", "run", "--workspace", space.root).stdout
    assert "Stopped by `trainlane stop`" in finish(command, 1).stderr and not processes(space)
    first, second = result(run)["attempts"]
    assert (first["cause"], first["last_step"], first["steps_lost"]) == ("preempted", saved, 0)
    assert (second["cause"], second["first_step"], second["steps_lost"]) == ("stopped", saved, 0)
    assert f"step {second['last_step']:,} is saved" in stopped


def test_a_rank_that_is_stuck_in_its_own_code_is_named_with_its_stack(space, long_run, tmp_path):
    stuck = """
from trainlane.training.monitor import RankMonitor
enter = RankMonitor.enter
def stuck_in_a_driver(self, phase, **options):
    enter(self, phase, **options)
    while (os.environ["RANK"], phase, self.heartbeat.step) == ("1", "loading", 3):
        time.sleep(1)
RankMonitor.enter = stuck_in_a_driver"""
    command = long_run(in_ranks(tmp_path, stuck), "cluster.hang_seconds=6", "cluster.max_restarts=0")
    error = finish(command, 1).stderr
    assert "Rank 1 on node 1 stalled while loading in step 4" in error and not processes(space)
    assert "stuck_in_a_driver" in space.run("run").attempt("train-1").stack(1).read_text()


def test_a_rank_that_dies_without_a_word_is_named_with_its_signal(space, long_run):
    command = long_run("cluster.max_restarts=0", "cluster.nodes=1")
    wait_for(space.run("run").metric_rows)
    processes(space, "trainlane.training", RANK=0)[0].kill()
    assert re.search("Rank 0 on node 0.* was killed by SIGKILL", finish(command, 1).stderr) and not processes(space)


def test_stop_reaches_a_download(space, web, digits):
    web.delay = 60
    source = web.put("/digits.tgz", samples.tar_bytes(samples.files_of(digits)))
    command = start("run", "quickstart", f"data.source={source}", "--workspace", space.root, "--name", "run")
    wait_for(lambda: web.transfers)
    trainlane("stop", "run", "--workspace", space.root)
    assert "Stopped by `trainlane stop`" in finish(command, 1).stderr


def test_only_the_traceback_of_torchruns_exit_barrier_is_left_out():
    barrier, other = (b"E0101 12:00:00.%d 7 torch/distributed/elastic/agent/server/api.py:9] " % n for n in (1, 2))
    trace = b"Traceback (most recent call last):\n"
    kept = [trace, barrier + b"Error waiting on exit barrier. Elapsed: 0.01 seconds\n", other + trace, trace]
    assert list(without_barrier_trace([*kept[:2], barrier + trace, barrier + b"  File\n", *kept[2:]])) == kept
