"""The real command, from a folder of JPEGs to a published model."""

import json
import math
import subprocess
import sys

from benchmarks.kit import ACCELERATOR, ON_GPU
from tests.gpu import jobs
from tests.support.command import result
from trainlane.report import utilisation
from trainlane.workspace.observations import Observations


def trainlane(space, *arguments):
    """As a module, since the machine need not have Trainlane installed."""
    command = [sys.executable, "-m", "trainlane", *map(str, arguments), "--workspace", space.root]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_resnet_is_trained_from_jpeg_shards_and_published(space, resnet, photos, record_property):
    # Named, since `auto` would take the CPU where the GPU cannot be used.
    place = [f"cluster.accelerator={ACCELERATOR}", "cluster.nodes=1", "cluster.procs_per_node=1"]
    place += ["cluster.max_restarts=0", "network.interfaces=lo", "network.rdma=off"]
    gate = ["gate.metric=accuracy", "gate.min=0.9", "gate.name=hues"]
    trainlane(space, "run", *resnet, *place, *gate, "train.epochs=12", "--name", "run")
    run = space.run("run")
    ended, attempt = result(run), run.attempt("train-1")
    record_property("accuracy", ended["evaluation"]["accuracy"])
    jobs.assert_on_device(attempt.log(0).read_text(), 1)
    assert ended["gate"]["passed"] and ended["evaluation"]["samples"] == 32 and run.report.exists()

    (survey,), (split,) = Observations(attempt).surveys(), Observations(attempt).splits()
    record_property("time_split", split.seconds)
    assert bool(survey.gpus) == ON_GPU and split.seconds["compute"] > 0
    used = utilisation.of([split])
    record_property("utilisation", str(used))
    assert used.achieved > 0 and bool(split.device) == ON_GPU and used.achieved < (used.peak or math.inf)

    files = [photos / f"{label}/{label}.jpg" for label in range(4)]
    answers = json.loads(trainlane(space, "predict", "hues", *files, "--json"))
    assert [answer["output"] for answer in answers] == ["0", "1", "2", "3"]
