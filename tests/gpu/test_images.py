"""A ResNet from JPEG shards in the real loop."""

import re

from benchmarks.kit import ON_GPU
from tests.gpu import hooks, jobs


def test_a_resnet_resumes_exactly(space, resnet):
    jobs.assert_resumes_exactly(space, *resnet)


def test_a_resnet_learns_in_fp16_from_the_gpus_decoder(space, resnet, record_property):
    """On a CPU, the host decodes whatever the setting."""
    settings = ["data.decoder=gpu", "train.precision=fp16", "train.max_steps=24"]
    job = jobs.train(space, "fp16", *resnet, *settings, hook=hooks.showing_nvjpeg)
    record_property("losses", curve := jobs.losses(job))
    assert min(curve[-3:]) < 0.7 * curve[0]
    assert set(re.findall(r"nvJPEG left (\d+)", job.log)) == ({"0"} if ON_GPU else set())
