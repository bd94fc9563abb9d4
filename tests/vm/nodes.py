"""The real node command in the guest, with a fake for its torchrun."""

import os
import subprocess
import sys
import time
from pathlib import Path

from trainlane.settings import load
from trainlane.workspace.records import JobSpec, Lease


def new_attempt(space, stage, *overrides):
    settings = load("quickstart", ["cluster.accelerator=cpu", "monitor.interval=0", *overrides])
    attempt = space.run("run").attempt(f"{stage}-1")
    for folder in (attempt.path, attempt.run.lease.parent):
        folder.mkdir(parents=True)
    settings = settings.replace(cluster={"lease_seconds": 1200})
    JobSpec(stage=stage, settings=settings.model_dump(mode="json"), dataset="").save(attempt.spec)
    Lease(attempt=attempt.name, beat=0).save(attempt.run.lease)
    return attempt


def start(attempt, signals, node=0, **variables):
    path = os.pathsep.join([str(Path(__file__).with_name("site")), os.environ["PYTHONPATH"]])
    variables |= {"PYTHONPATH": path, "SIGNALS": str(signals), "PET_NODE_RANK": str(node)}
    return subprocess.Popen([sys.executable, "-m", "trainlane.node", attempt.path], env=os.environ | variables)


def until_started(signals, *processes):
    deadline = time.monotonic() + 300
    while len(list(signals.glob("started-*"))) < len(processes):
        assert all(process.poll() is None for process in processes) and time.monotonic() < deadline
        time.sleep(0.2)
