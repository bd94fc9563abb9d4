"""From a node's sysfs to its variables, in each mode of attachment and each band of NCCL versions."""

import errno
from pathlib import Path

import pytest

from tests.support.sysfs_trees import Tree
from trainlane.node.discovery import Discovery
from trainlane.node.fabric import Fabric, selects
from trainlane.node.sysfs import Sysfs
from trainlane.settings.sections.network import Network

OLD, MIDDLE, NEW = (2, 20, 5), (2, 23, 4), (2, 26, 2)
GID = "NCCL_IB_GID_INDEX"


@pytest.fixture
def tree(tmp_path):
    return Tree(tmp_path)


def fabric(tree, nccl=NEW, given=None, **settings):
    network, sysfs = Network(**settings), Sysfs(tree.root)
    return Fabric(Discovery(sysfs, network, is_pod=True), network, given or {}, nccl, slingshot=sysfs.has_slingshot())


def said(found, level):
    assert all(finding.fix for finding in found.findings if finding.level != "ok")
    return " ".join(str(finding) for finding in found.findings if finding.level == level)


@pytest.mark.parametrize("nccl", [(2, 18, 6), OLD, (2, 21, 5), MIDDLE, (2, 25, 1), NEW, (2, 30, 7)])
@pytest.mark.parametrize(("mode", "first"), [("SR-IOV", 0), ("host-device", 0), ("macvlan", 4)])
def test_each_mode_with_each_version(tree, mode, first, nccl):
    tree.roce("net1", "mlx5_10", "10.1.0.2", mode=mode, first=first)
    tree.roce("net2", "mlx5_1", "10.2.0.2", mode=mode, first=first)
    tree.device("mlx5_11")  # another pod's
    found = fabric(tree, nccl, attachments=["a", "other/b"], rdma="require")
    is_pinned = nccl <= OLD or (mode == "macvlan" and nccl < NEW)
    assert found.variables == {
        "NCCL_IB_HCA": "=mlx5_10:1,mlx5_1:1",
        "NCCL_SOCKET_IFNAME": "=net1,net2",
        "GLOO_SOCKET_IFNAME": "net1,net2",
        "NCCL_NET": "IB",
    } | ({GID: str(first + 3)} if is_pinned else {})
    assert [(port.mode, port.gid_index, port.address) for port in found.ports] == [
        (mode, first + 3, "10.1.0.2"),
        (mode, first + 3, "10.2.0.2"),
    ]
    assert not said(found, "warning") and not said(found, "error")


@pytest.mark.parametrize("nccl", [OLD, MIDDLE, NEW])
def test_infiniband_needs_neither_a_gid_nor_an_interface_on_each_port(tree, nccl):
    tree.interface("ib0", "mlx5_0", virtual_function=False).device("mlx5_0", link="InfiniBand")
    tree.device("mlx5_1", link="InfiniBand").device("mlx5_2", link="InfiniBand", state="1: DOWN")
    assert fabric(tree, nccl).variables == {
        "NCCL_IB_HCA": "=mlx5_0:1,mlx5_1:1",
        "NCCL_SOCKET_IFNAME": "=ib0",
        "GLOO_SOCKET_IFNAME": "ib0",
    }


def test_each_pod_works_out_its_own_index(tmp_path):
    pods = [Tree(tmp_path / str(n)).roce("net1", "mlx5_0", f"10.1.0.{n}", mode="macvlan", first=n) for n in (2, 4)]
    assert [fabric(pod, MIDDLE).variables[GID] for pod in pods] == ["5", "7"]


def test_slots_whose_reads_raise_einval_are_passed_over(tree, monkeypatch):
    tree.roce("net1", "mlx5_0", "10.1.0.2", mode="macvlan", first=4)
    read_text = Path.read_text

    def read(path, **options):
        if path.match("gid_attrs/*/[0-3]") or path.match("gids/[0-3]"):
            raise OSError(errno.EINVAL, "Invalid argument")
        return read_text(path, **options)

    monkeypatch.setattr(Path, "read_text", read)
    old, new = fabric(tree, MIDDLE), fabric(tree, NEW)
    assert [port.gid_index for port in (*old.ports, *new.ports)] == [7, 7]
    assert old.variables[GID] == "7" and GID not in new.variables


def test_nics_that_disagree_on_the_index_are_left_out_only_where_nccl_needs_one(tree):
    for number, first in ((1, 4), (2, 8), (3, 4)):
        tree.roce(f"net{number}", f"mlx5_{number}", f"10.{number}.0.2", mode="macvlan", first=first)
    old = fabric(tree, MIDDLE)
    assert (old.variables[GID], old.variables["NCCL_IB_HCA"]) == ("7", "=mlx5_1:1,mlx5_3:1")
    assert "11 on mlx5_2:1" in said(old, "warning") and "2.26.2" in said(old, "warning")
    assert fabric(tree).variables["NCCL_IB_HCA"] == "=mlx5_1:1,mlx5_2:1,mlx5_3:1"


def test_nccl_is_steered_away_from_another_network_on_a_shared_port(tree):
    tree.roce("net1", "mlx5_0", "10.1.0.2", mode="macvlan", first=4).gids("mlx5_0", "ens1f0", "192.168.0.9")
    assert fabric(tree).variables["NCCL_IB_ADDR_RANGE"] == "10.1.0.2/32"
    assert fabric(tree, OLD).variables[GID] == "7"


def test_an_ipv6_fabric(tree):
    assert fabric(tree.roce("net1", "mlx5_0", "fd00:1::2")).variables["NCCL_IB_ADDR_FAMILY"] == "AF_INET6"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "net1-0,net1-1,net2,net10"),
        ({"attachments": ["multi-nic"]}, "net1-0,net1-1"),
        ({"attachments": ["a@rail", "b"]}, "rail,net2"),
        ({"attachments": ["a"], "interfaces": ["net10", "net2"]}, "net10,net2"),
        ({"interfaces": ["net1-*"]}, "net1-0,net1-1"),
    ],
)
def test_which_interfaces_are_taken(tree, settings, expected):
    for name in ("net10", "net2", "net1-0", "net1-1", "rail", "docker0"):
        tree.interface(name)
    assert fabric(tree, **settings).variables["GLOO_SOCKET_IFNAME"] == expected


def test_a_missing_or_dead_interface_is_an_error(tree):
    tree.interface("net10").interface("net2", state="down")
    message = said(fabric(tree, attachments=["roce-a", "roce-b"]), "error")
    assert "net1 (roce-a) is missing" in message and "net2 is down" in message
    assert "net9 (network.interfaces) is missing" in said(fabric(tree, interfaces=["net9"]), "error")


@pytest.mark.parametrize(
    ("build", "piece"),
    [
        (lambda tree: tree.interface("net1"), "no RDMA device"),
        (lambda tree: tree.interface("net1").device("mlx5_3"), "no usable RDMA port belongs to net1"),
        (lambda tree: tree.roce("net1", "mlx5_0", "10.1.0.2", state="1: DOWN"), "is DOWN"),
        (lambda tree: tree.roce("net1", "mlx5_0", "10.1.0.2", granted=False), "/dev/infiniband/uverbs0"),
        (lambda tree: tree.interface("net1", "mlx5_0").device("mlx5_0"), "no RoCE v2 GID"),
    ],
)
def test_require_names_the_missing_piece_and_auto_admits_the_fallback(tree, build, piece):
    build(tree)
    assert piece in said(fabric(tree, rdma="require"), "error")
    allowed = fabric(tree, rdma_resource=["rdma/roce"])
    assert piece in said(allowed, "warning") and "Falling back to TCP" in said(allowed, "warning")
    assert not said(allowed, "error") and "NCCL_IB_HCA" not in allowed.variables


def test_off_forces_tcp_on_the_same_interface(tree):
    assert fabric(tree.roce("net1", "mlx5_0", "10.1.0.2"), OLD, rdma="off").variables == {
        "NCCL_SOCKET_IFNAME": "=net1",
        "GLOO_SOCKET_IFNAME": "net1",
        "NCCL_NET": "Socket",
        "NCCL_IB_DISABLE": "1",
    }


@pytest.mark.parametrize(
    ("name", "value", "fact"),
    [
        (GID, "5", "the RoCE v2 GID here is 3"),
        (GID, "3", "finds the index itself"),
        ("NCCL_IB_HCA", "mlx5_1", "it selects mlx5_1:1, mlx5_10:1"),
        ("NCCL_IB_HCA", "=mlx5_1", ""),
        ("NCCL_SOCKET_IFNAME", "eth", "the fabric is on net1"),
        ("NCCL_SOCKET_IFNAME", "^lo,eth", ""),
        ("GLOO_SOCKET_IFNAME", "net", "no such interface"),
        ("NCCL_IB_DISABLE", "1", "turns RDMA off"),
        ("NCCL_IB_TC", "160", "ask for 106"),
    ],
)
def test_a_given_value_wins_with_a_warning_where_it_contradicts(tree, name, value, fact):
    tree.roce("net1", "mlx5_1", "10.1.0.2").device("mlx5_10")
    found = fabric(tree, given={name: value}, traffic_class=106)
    assert name not in found.variables
    assert fact in said(found, "warning") if fact else not said(found, "warning")


def test_tuning_becomes_variables(tree):
    found = fabric(tree, traffic_class=106, service_level=3, ib_timeout=22, gpudirect_level="PHB").variables
    assert found == {"NCCL_IB_TC": "106", "NCCL_IB_SL": "3", "NCCL_IB_TIMEOUT": "22", "NCCL_NET_GDR_LEVEL": "PHB"}


def test_slingshot_is_left_to_its_plugin(tree):
    tree.interface("hsn0").interface("hsn1").files({"class/cxi/cxi0/dev": "235:0"})
    found = fabric(tree, rdma="require")
    assert found.variables == {"NCCL_SOCKET_IFNAME": "=hsn0,hsn1", "GLOO_SOCKET_IFNAME": "hsn0,hsn1"}
    assert not said(found, "error")


@pytest.mark.parametrize(
    ("rule", "taken"),
    [("mlx5_1", "1 10"), ("=mlx5_1:1,mlx5_2", "1 2"), ("^mlx5_1", "2"), ("^=mlx5_1", "2 10"), ("mlx5_2:2", "")],
)
def test_nccls_filter(rule, taken):
    assert [n for n in ("1", "2", "10") if selects(rule, f"mlx5_{n}", 1)] == taken.split()
