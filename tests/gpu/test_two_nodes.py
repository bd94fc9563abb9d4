"""Two real ranks on one GPU. NCCL takes them for two hosts, so they talk over sockets on loopback."""

import pytest

from benchmarks.kit import ON_GPU
from tests.gpu import jobs
from trainlane.workspace import Workspace, nccl_log
from trainlane.workspace.observations import Observations, Probe

FSDP = "train.parallelism=fsdp"
# Five samples leave a rank short, and make it accumulate.
STEPS = [*jobs.PLAIN, "train.global_batch_size=5", "train.batch_size=2", "train.max_steps=3", "train.clip_norm=0.1"]


def test_a_resnet_learns_under_ddp_and_the_transport_is_reported(space, resnet, record_property):
    job = jobs.train(space, "ddp", *resnet, "train.max_steps=12", nodes=2, evaluate=True, whole_nodes=True)
    curve, files = jobs.losses(job), Observations(job.attempt)
    assert min(curve[-3:]) < curve[0] and job.outcome.evaluation["samples"] == 32

    probe = Probe.load(files.probe)
    record_property("transports", [transport.model_dump() for transport in files.transports()])
    record_property("bus_bandwidth", probe.bus_bandwidth)
    readings = [probe.transports]
    if ON_GPU:  # each node reads NCCL's logs again at its end
        readings.append([transport for survey in files.surveys() for transport in survey.transports])
    for transports in readings:
        network = "TCP" if ON_GPU else "TCP (gloo)"
        found = [(t.rank, t.node, t.kind, t.network, t.devices, t.channels > 0) for t in transports]
        assert found == [(rank, rank, "tcp", network, ["lo"], ON_GPU) for rank in range(2)]
    assert nccl_log.summarize(files.transports())[0] == "TCP on loopback" and "transport: TCP on loopback" in job.log


@pytest.fixture(scope="module")
def alone(tmp_path_factory, llama):
    return jobs.train(Workspace.at(tmp_path_factory.mktemp("alone")), "alone", *llama, *STEPS, evaluate=True)


@pytest.mark.parametrize("way", [[FSDP, "train.gradient_checkpointing=true"], []], ids=["fsdp", "ddp"])
def test_two_ranks_learn_what_one_does(space, llama, alone, way, record_property):
    job = jobs.train(space, "two", *llama, *STEPS, *way, nodes=2, evaluate=True)
    record_property("distance", distance := jobs.adapter_distance(job, alone))
    assert distance < 0.05  # bf16 rounds another split of the batch otherwise
    assert jobs.losses(job) == pytest.approx(jobs.losses(alone), 0.01)
    assert job.outcome.evaluation["loss"] == pytest.approx(alone.outcome.evaluation["loss"], 0.01)
    assert "unpacked" not in job.log and ("sharded (fsdp)" in job.log) == bool(way)


def test_a_full_fine_tune_under_fsdp_resumes_exactly(space, llama):
    """With no room for a copy on the host, so that it is saved straight from the device."""
    job = jobs.assert_resumes_exactly(space, *llama, FSDP, "model.method=full", "cluster.memory=1Mi", nodes=2)
    assert "training waits for each save" in job.log
    assert {str(weight.dtype) for weight in job.weights.values()} == {"torch.bfloat16"}
