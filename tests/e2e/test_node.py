"""The real node command with two ranks: what they cost the shared volume, what reaches them, and how they end."""

import collections
import os
import signal
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from tests.support import ranks, samples
from tests.support.command import processes, wait_for
from trainlane import host
from trainlane.launch import lease
from trainlane.settings import load
from trainlane.workspace import AttemptFolder
from trainlane.workspace.layout import SHARED_HOST
from trainlane.workspace.records import STOPPED_EARLY, Failure, Heartbeat, Outcome

# Each process notes every call that names a path in the workspace. Python has no audit event for `stat`.
_COUNTING = """
import os, sys, time

notes = os.open(os.environ["NOTES"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
who, watched, stat = os.environ.get("RANK", "node"), os.environ["WATCHED"], os.stat

def note(path):
    if str(path).startswith(watched):
        os.write(notes, f"{time.time()} {who} {os.path.basename(path)}\\n".encode())

def noting_stat(path, **options):
    note(path)
    return stat(path, **options)

EVENTS = ("open", "os.listdir", "os.scandir", "os.rename", "os.remove", "os.utime")
sys.addaudithook(lambda event, given: event in EVENTS and note(given[0]))
os.stat = noting_stat
"""
_POLLED = {"lease.json", "save-and-stop", "dump-stacks"}


@dataclass
class Node:
    attempt: AttemptFolder
    process: subprocess.Popen
    notes: Path

    def ranks(self):
        """Both, once they listen."""
        wait_for(lambda: self.attempt.stack(0).exists() and self.attempt.stack(1).exists())
        return processes(self.attempt.run.workspace, "trainlane.training", LOCAL_WORLD_SIZE=2)

    def await_training(self):
        wait_for(lambda: (heartbeat := Heartbeat.peek(self.attempt.heartbeat(0))) and heartbeat.step > 2)

    def operations(self, since):
        """How often each process has named each file."""
        rows = (line.split() for line in self.notes.read_text().rpartition("\n")[0].splitlines())
        return collections.Counter((who, name) for when, who, name in rows if float(when) > since)

    def watch(self, polls):
        """The operations during this many polls of the lease, and the seconds that they took."""
        began = time.time()
        wait_for(lambda: self.operations(began)["node", "lease.json"] >= polls)
        return self.operations(began), time.time() - began


@pytest.fixture
def start(space, digits, tmp_path):
    started = []

    def start(*overrides, **exported):
        given = [f"data.source={digits}", "model.name=mnist-cnn", "train.max_steps=1000000", "train.log_steps=1000000"]
        given += ["train.save_epochs=0", "train.eval_epochs=0", "cluster.accelerator=cpu", "cluster.nodes=1"]
        attempt = ranks.new_attempt(space, "run", load("quickstart", [*given, "cluster.procs_per_node=2", *overrides]))
        site = samples.write(tmp_path / "site", {"sitecustomize.py": _COUNTING})
        variables = {name: value for name, value in os.environ.items() if name != "OMP_WAIT_POLICY"} | {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")])),
            "NOTES": str(tmp_path / "notes"),
            "WATCHED": str(attempt.run.path),
            "TMPDIR": str(tmp_path),  # a node that is killed cannot clear it
            "PET_NPROC_PER_NODE": "2",
            "PET_MASTER_ADDR": "127.0.0.1",
            "PET_MASTER_PORT": str(host.free_port()),
            "GLOO_SOCKET_IFNAME": "lo",
            SHARED_HOST: str(attempt.path),
            **exported,
        }
        command = host.python("trainlane.node", attempt.path)
        started.append(subprocess.Popen(command, env=variables, stdin=subprocess.PIPE))
        return Node(attempt, started[-1], tmp_path / "notes")

    yield start
    host.send(processes(space))
    for process in started:
        process.communicate()


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_only_the_supervisor_polls_and_it_passes_on_a_request_to_save(start):
    node = start()
    node.await_training()
    counts, seconds = node.watch(polls=8)
    assert [name for who, name in counts if who == "1" and not name.endswith(".tmp")] == []  # it only writes
    assert counts["0", "save-and-stop"] == counts["0", "dump-stacks"] == 0
    assert counts["0", "lease.json"] <= counts["0", "metrics.jsonl"] + 1  # it checks before it writes
    # A busy machine makes fewer polls in a second, never more.
    assert sum(counts["node", name] for name in _POLLED) <= 3 * (2 * seconds + 2)
    counts, seconds = node.watch(polls=20)
    del counts["node", "node-0.log"]  # rank 0's progress, which no other node has to write
    rate = 128 * sum(count for (who, _), count in counts.items() if who == "node") / seconds
    print(f"128 nodes would make {rate:.0f} file operations a second")
    assert rate < 1000

    node.attempt.save_request.touch()
    assert node.process.wait(120) == STOPPED_EARLY
    outcome = Outcome.load(node.attempt.outcome)
    assert not outcome.finished and node.attempt.run.checkpoint_steps() == [outcome.step]


def test_a_scripts_ranks_wait_for_the_first_without_polling(start, tmp_path):
    script = f"""
import os, pathlib, time
pathlib.Path("{tmp_path}", "began-" + os.environ["RANK"]).touch()
while os.environ["RANK"] == "0" and not pathlib.Path("{tmp_path}/go").exists():
    time.sleep(0.05)
"""
    samples.write(tmp_path / "code", {"main.py": script})
    node = start(f"train.script={tmp_path}/code/main.py")
    samples.write(node.attempt.run.code, {"main.py": script})
    wait_for(lambda: len(list(tmp_path.glob("began-*"))) == 2)
    counts, _ = node.watch(polls=8)
    assert sum(count for (who, _), count in counts.items() if who == "1") <= 1  # as it ends, it looks for a stop
    (tmp_path / "go").touch()
    assert node.process.wait(120) == 0 and Outcome.load(node.attempt.outcome).finished


def test_ranks_end_when_their_supervisor_is_killed_though_the_lease_stands(start):
    node = start()
    both = node.ranks()
    node.process.kill()
    assert len(both) == 2 and wait_for(lambda: all(map(has_ended, both)), 30)
    assert not node.attempt.failures()  # it was not a broken pipe that ended them


def test_ranks_obey_the_lease_themselves_when_their_supervisor_is_frozen(start):
    node = start()
    both = node.ranks()
    node.process.send_signal(signal.SIGSTOP)
    lease.revoke(node.attempt.run)
    assert len(both) == 2 and wait_for(lambda: all(map(has_ended, both)), 60)


def test_a_node_that_must_stop_does_not_wait_for_a_frozen_rank_to_save(start):
    node = start("cluster.grace_seconds=3600")
    node.await_training()
    both = node.ranks()
    both[1].send_signal(signal.SIGSTOP)
    node.process.terminate()
    assert node.process.wait(120) == 1 and wait_for(lambda: all(map(has_ended, both)), 30)
    assert "frozen" in Failure.load(node.attempt.node_failure(0)).message


def test_sharded_ranks_on_a_cpu_give_large_buffers_back(start):
    assert {rank.environ()["MALLOC_MMAP_THRESHOLD_"] for rank in start("train.parallelism=fsdp").ranks()} == {"1048576"}


def test_a_revoked_lease_ends_the_node_and_the_signal_after_it_is_no_preemption(start):
    node = start()
    both = node.ranks()
    lease.revoke(node.attempt.run)
    node.process.terminate()
    assert node.process.wait(60) == 1 and wait_for(lambda: all(map(has_ended, both)), 30)
    assert not node.attempt.save_request.exists()


@pytest.mark.parametrize(
    ("overrides", "exported", "policy"),
    [
        ([], {}, "PASSIVE"),
        ([], {"OMP_WAIT_POLICY": "ACTIVE"}, "ACTIVE"),
        (["cluster.env.OMP_WAIT_POLICY=ACTIVE"], {}, "ACTIVE"),
    ],
)
def test_idle_threads_of_a_rank_sleep_unless_the_user_says_otherwise(start, overrides, exported, policy):
    both = start(*overrides, **exported).ranks()
    assert [rank.environ().get("OMP_WAIT_POLICY") for rank in both] == [policy, policy]
