"""A ResNet from JPEG shards in the real loop."""

import os
import re

from benchmarks.kit import ACCELERATOR, ON_GPU
from tests.gpu import hooks, jobs
from tests.gpu.test_pipeline import trainlane
from tests.support import steps
from tests.support.command import ROOT, result


def test_a_resnet_resumes_exactly(space, resnet):
    jobs.assert_resumes_exactly(space, *resnet)


def test_a_resnet_learns_in_fp16_from_the_gpus_decoder(space, resnet, record_property):
    """On a CPU, the host decodes whatever the setting."""
    settings = ["data.decoder=gpu", "train.precision=fp16", "train.max_steps=24"]
    job = jobs.train(space, "fp16", *resnet, *settings, hook=hooks.showing_nvjpeg)
    record_property("losses", curve := jobs.losses(job))
    assert min(curve[-3:]) < 0.7 * curve[0]
    assert set(re.findall(r"nvJPEG left (\d+)", job.log)) == ({"0"} if ON_GPU else set())


def test_a_run_that_fills_the_gpu_halves_its_micro_batch(space, resnet, monkeypatch, record_property):
    recipe, *given = [*resnet, "train.batch_size=128", "train.max_steps=2", "cluster.max_restarts=0"]
    if ON_GPU:
        paths = [ROOT / "tests/gpu/site", ROOT, os.environ.get("PYTHONPATH")]
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, filter(None, paths))))
        monkeypatch.setenv("TRAINLANE_TEST_HOOK", hooks.with_little_memory.__name__)
        given += [f"cluster.accelerator={ACCELERATOR}", "cluster.nodes=1", "cluster.procs_per_node=1"]
        trainlane(space, "run", recipe, *given, "network.interfaces=lo", "network.rdma=off", "--name", "run")
    else:  # forked ranks, which spare each attempt its imports
        steps.run(space, "run", *given, recipe=recipe, hook=hooks.with_little_memory)
    ended = result(space.run("run"))
    *full, last = attempts = ended["attempts"]
    record_property("micro_batches", [attempt["batch_size"] for attempt in attempts])
    assert {attempt["cause"] for attempt in full} == {"gpu-memory"} and last["batch_size"] == 128 >> len(full)
    assert (ended["status"], ended["steps"], ended["global_batch_size"]) == ("succeeded", 2, 128)
