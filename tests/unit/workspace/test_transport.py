"""What the ranks' logs prove, and what follows from it."""

import pytest

from tests.support.nccl_logs import TIMED_OUT, log
from trainlane.workspace import nccl_log
from trainlane.workspace.observations import Survey


def ranks(*kinds):
    return [nccl_log.transport(log(kind, rank)) for rank, kind in enumerate(kinds)]


@pytest.mark.parametrize(
    ("kind", "headline", "text"),
    [
        ("roce", "RoCE", "Every rank used RoCE over mlx5_10:1, mlx5_4:1 without GPUDirect."),
        ("gpudirect", "RoCE with GPUDirect", "Every rank used RoCE over mlx5_4:1 with GPUDirect."),
        ("half-direct", "RoCE", "with GPUDirect on 2 of 4 channels."),
        ("infiniband", "InfiniBand with GPUDirect", "InfiniBand over mlx5_10:1 with GPUDirect."),
        ("socket", "TCP over net1", "Every rank used TCP over net1."),
        ("slingshot", "libfabric (cxi) with GPUDirect", "Every rank used libfabric (cxi) with GPUDirect."),
        ("libfabric-tcp", "TCP", "Every rank used TCP (libfabric)."),
        ("one-node", "Not exercised", "no rank had a channel to another node."),
    ],
)
def test_a_log_is_read_for_transport_device_and_gpudirect(kind, headline, text):
    found = nccl_log.summarize(ranks(kind, kind))
    assert found[0] == headline and found[1].endswith(text)


def test_one_rank_of_four_on_tcp_is_named_and_fails_a_job_that_requires_rdma():
    mixed = ranks("gpudirect", "gpudirect", "socket", "gpudirect")
    headline, text = nccl_log.summarize(mixed)
    assert headline == "Mixed RDMA and TCP" and "Ranks 0-1, 3 used RoCE" in text and "rank 2 used TCP over net1" in text
    assert nccl_log.judge(mixed, "auto", []).level == "warning"
    refusal = nccl_log.judge(mixed, "require", [])
    assert refusal.level == "error" and "rank 2 chose TCP" in refusal.message and refusal.fix


def test_tcp_everywhere_is_a_warning_only_where_the_hardware_promised_more():
    tcp = ranks("socket", "socket")
    assert nccl_log.judge(tcp, "auto", [Survey(node=0, host="a")]).level == "ok"
    assert "fallback" in nccl_log.judge(tcp, "auto", [Survey(node=0, host="a", expects_rdma=True)]).fix


def test_ranks_without_a_channel_or_a_log_prove_nothing():
    found = [*ranks("gpudirect", "one-node"), nccl_log.transport("")]
    assert [transport.kind for transport in found] == ["rdma", "idle", "unavailable"]
    text = nccl_log.summarize(found)[1]
    assert "Rank 0 used RoCE" in text and "Rank 1 talked only inside a node" in text and "unavailable" in text
    assert nccl_log.judge(found, "require", []).level == "ok"
    assert nccl_log.summarize(found[2:])[0] == "Unavailable"


@pytest.mark.parametrize(
    ("level", "parts", "is_silent"),
    [("INFO", "INIT,NET", False), ("info", "ALL", False), ("WARN", "ALL", True), ("INFO", "COLL", True)],
)
def test_a_users_log_level_may_hide_the_proof(level, parts, is_silent):
    assert bool(nccl_log.why_silent({"NCCL_DEBUG": level, "NCCL_DEBUG_SUBSYS": parts})) == is_silent


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        *((line, "10.1.0.3 was never answered") for line in TIMED_OUT),
        ("Call to ibv_modify_qp failed with 22 Invalid argument, on dev mlx5_4:1", "wrong GID"),
        ("Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory", "LimitMEMLOCK"),
        ("Error: failed to extend /dev/shm/nccl-Ab1 to 9637892 bytes", "medium: Memory"),
        ("Error: network IB not found.", "NCCL_NET"),
        ("Failed to initialize any NET plugin", "NCCL_NET"),
    ],
)
def test_errors_come_with_their_fix(line, advice):
    (finding,) = nccl_log.troubles(log("roce") + line)
    assert advice in str(finding)


def test_a_retry_is_no_error():
    retry = "Call to ibv_modify_qp failed with 110 Connection timed out, on dev mlx5_4:1, retrying 1/34 after 100 msec"
    assert not nccl_log.troubles(log("roce") + retry)


def test_both_ends_of_a_long_log_are_read(tmp_path):
    (path := tmp_path / "log").write_bytes(log("roce").encode() + b"\xff noise\n" * 1_500_000 + TIMED_OUT[0].encode())
    text = nccl_log.read(path)
    assert len(text) < 9e6 and nccl_log.transport(text).kind == "rdma" and nccl_log.troubles(text)
