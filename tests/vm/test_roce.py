"""Discovery and the doctor's traffic on the kernel's own RDMA devices."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.vm import nodes
from trainlane.workspace import Workspace
from trainlane.workspace.observations import Observations

PORTS = """
import json
from trainlane.node.discovery import Discovery
from trainlane.node.sysfs import Sysfs
from trainlane.settings.sections.network import Network
print(json.dumps([port.model_dump() for port in Discovery(Sysfs(), Network(), is_pod=True).ports]))
"""


def gid_table(device):
    """By the verbs library, which is not how we read it."""
    lines = subprocess.check_output(["ibv_devinfo", "-v", "-d", device], text=True).splitlines()
    return {int(line.split("[")[1].split("]")[0]): line for line in lines if "GID[" in line}


@pytest.mark.parametrize(("namespace", "addresses"), [("", ["192.168.1.1", "192.168.1.2"]), ("pod2", ["192.168.1.12"])])
def test_the_gid_of_the_interfaces_own_address_is_found(namespace, addresses):
    inside = ["ip", "netns", "exec", namespace] if namespace else []
    ports = json.loads(subprocess.check_output([*inside, sys.executable, "-c", PORTS]))
    assert [port["address"] for port in ports] == addresses
    for port in ports:
        assert f"::ffff:{port['address']}, RoCE v2" in gid_table(port["device"])[port["gid_index"]]


def traffic(tmp_path, **variables):
    """The findings of a doctor's two nodes, each with one of the devices."""
    attempt = nodes.new_attempt(Workspace(tmp_path / "workspace"), "doctor", "cluster.nodes=2")
    started = [nodes.start(attempt, tmp_path, 0, NCCL_IB_HCA="=rxe1")]
    started += [nodes.start(attempt, tmp_path, 1, NCCL_IB_HCA="=rxe2", **variables)]
    nodes.until_started(tmp_path, *started)
    (tmp_path / "end").touch()
    for process in started:
        process.wait(120)
    findings = Observations(attempt).findings()
    print(*findings, sep="\n")
    return [(finding.node, finding.level, str(finding)) for finding in findings if finding.check == "rdma-traffic"]


def sent(device):
    return int(Path(f"/sys/class/infiniband/{device}/ports/1/hw_counters/sent_pkts").read_text())


def test_traffic_passes_both_ways(tmp_path):
    before = sent("rxe1"), sent("rxe2")
    assert [found[:2] for found in traffic(tmp_path)] == [(0, "ok"), (1, "ok")]
    assert sent("rxe1") > before[0] + 1000 and sent("rxe2") > before[1] + 1000


def test_a_wrong_gid_is_named(tmp_path):
    found = traffic(tmp_path, NCCL_IB_GID_INDEX="0")
    assert found and all(
        level == "error" and "GID 0 of rxe2:1 is not" in text and "NCCL_IB_GID_INDEX" in text
        for _, level, text in found
    )


def test_a_link_that_drops_everything_is_named(tmp_path):
    subprocess.run(["tc", "qdisc", "add", "dev", "net2", "root", "pfifo", "limit", "0"], check=True)
    try:
        found = traffic(tmp_path)
    finally:
        subprocess.run(["tc", "qdisc", "del", "dev", "net2", "root"], check=True)
    assert [level for _, level, _ in found].count("error") >= 2
    assert all(words in found[0][2] for words in ("fails from node 0 rxe1:1", "to node 1", "rxe2:1"))


def test_a_link_that_is_down_is_named(tmp_path):
    subprocess.run(["ip", "link", "set", "net2", "down"], check=True)
    try:
        attempt = nodes.new_attempt(Workspace(tmp_path), "train", "network.interfaces=net2")
        assert nodes.start(attempt, tmp_path).wait(240) == 1
    finally:
        subprocess.run(["ip", "link", "set", "net2", "up"], check=True)
    assert any("net2 is down" in finding.message for finding in Observations(attempt).findings())
