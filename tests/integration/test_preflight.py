"""Pre-flight on a node and among the ranks, and `trainlane doctor`. tests/fabric has it on separate hosts."""

import ipaddress
import json
import os
import re
import resource
import shutil
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import yaml

from tests.support.command import ROOT, trainlane
from tests.support.nccl_logs import TIMED_OUT, log
from tests.support.ranks import job
from tests.support.sysfs_trees import Tree
from trainlane import client
from trainlane.node import caches, gpus, libraries, preflight, supervisor, sysfs
from trainlane.node.observer import Observer
from trainlane.node.sysfs import Sysfs
from trainlane.settings import load
from trainlane.training import bandwidth
from trainlane.workspace.layout import SHARED_HOST
from trainlane.workspace.observations import Observations, Probe


def faults(findings):
    assert all(finding.fix for finding in findings if finding.level != "ok")
    return {finding.check: str(finding) for finding in findings if finding.level != "ok"}


@pytest.fixture
def roce(tmp_path):
    return Tree(tmp_path).roce("net1", "mlx5_2", "10.1.0.2")


def test_the_doctor_prints_findings_and_the_variables_that_it_would_set(roce, space):
    arguments = [
        "doctor",
        "quickstart",
        "network.rdma=require",
        "cluster.env.NCCL_IB_TC=106",
        "--workspace",
        space.root,
    ]
    answer = json.loads(trainlane(*arguments, "--here", "--sysfs", roce.root, "--json").stdout)
    wanted = {"NCCL_IB_HCA": "=mlx5_2:1", "NCCL_SOCKET_IFNAME": "=net1", "NCCL_NET": "IB", "NCCL_IB_TC": "106"}
    assert wanted.items() <= answer["environment"].items()
    assert {"workspace", "space", "shm", "accelerators", "rdma", "memlock"} <= {f["check"] for f in answer["findings"]}
    assert not space.root.exists()

    failed = trainlane(*arguments, "network.interfaces=net9", "--sysfs", roce.root, code=1)
    assert "net9 (network.interfaces) is missing" in failed.stdout and "fix: Correct" in failed.stdout


def test_a_folder_that_is_no_sysfs_is_refused(tmp_path):
    with pytest.raises(client.InputError, match="cannot stand for /sys"):
        client.doctor("quickstart", sysfs=tmp_path / "missing")


def test_the_doctor_checks_the_nodes_through_the_launcher(space):
    answer = json.loads(trainlane("doctor", "quickstart", "--json", "--workspace", space.root).stdout)
    assert answer["bus_bandwidth"] > 0 and answer["environments"].keys() == {"0", "1"}
    passed = {finding["check"] for finding in answer["findings"] if finding["level"] == "ok"}
    assert {"sharing", "versions", "transport", "all-reduce"} <= passed
    assert not list(space.root.glob("*/*"))


def test_a_small_dev_shm_is_flagged(monkeypatch, tmp_path):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=64 << 20, free=64 << 20))
    assert "only 64 MiB" in faults(list(preflight.shared_memory(tmp_path)))["shm"]


def test_a_low_memlock_limit_is_measured_and_only_an_effective_capability_lifts_it():
    requested = "CapEff:\t0000000000000000\nCapBnd:\t0000000000004000"
    low = preflight.locked_memory(8 << 20, requested, "error")
    assert low.level == "error" and "8 MiB" in low.message and "LimitMEMLOCK=infinity" in low.fix
    assert preflight.locked_memory(8 << 20, "CapEff:\t0000000000004000", "error").level == "ok"
    assert preflight.locked_memory(resource.RLIM_INFINITY, requested, "error").level == "ok"


def test_a_node_without_libibverbs_or_enough_gpus_fails_a_job_that_needs_them(roce, monkeypatch, tmp_path):
    monkeypatch.setattr(gpus, "find", lambda _: [gpus.Gpu("nvidia", "H100", "580", {})])
    monkeypatch.setattr(libraries, "has_verbs", lambda: False)
    monkeypatch.setattr(libraries, "nccl_version", lambda _: (2, 20, 5))
    settings = load("quickstart", ["network.rdma=require", "cluster.accelerator=nvidia", "cluster.procs_per_node=2"])
    survey = preflight.survey(settings, tmp_path, {"NCCL_DEBUG": "WARN"}, Sysfs(roce.root))
    found = faults(survey.findings)
    assert "libibverbs" in found["rdma"] and "1 GPU for 2 processes" in found["accelerators"]
    assert "NCCL_DEBUG is WARN" in found["transport"]
    assert survey.environment["NCCL_IB_GID_INDEX"] == "3" and survey.expects_rdma


def as_a_gpu_node(root, lack, attempt, rank):
    """Become the node command, on a machine whose own /sys is this tree."""
    del os.environ[SHARED_HOST], os.environ["GLOO_SOCKET_IFNAME"]
    attempt.log(rank).unlink()  # or the node would take itself for a replacement
    sysfs.SYS, Sysfs.__init__.__defaults__ = root.resolve(), (root,)
    sysfs.live_addresses = lambda: {"net1": [ipaddress.ip_address("10.1.0.2")]}
    psutil.net_if_stats = lambda: {"net1": SimpleNamespace(isup=True)}
    gpus.find = lambda _: [gpus.Gpu("nvidia", "H100", "580", {})]
    libraries.nccl_version, libraries.has_verbs = lambda _: (2, 26, 2), lambda: lack != "libibverbs"
    preflight._raise_memlock = lambda: 8 << 20 if lack == "memlock" else resource.RLIM_INFINITY
    preflight.text = lambda _: "Uid:\t1000\nCapEff:\t0000000000000000\nCapBnd:\t0000000000004000"
    supervisor.Torchrun = lambda *_: os._exit(0)
    os._exit(supervisor.Supervisor(attempt).run())


@pytest.mark.parametrize(
    ("lack", "words"),
    [
        ("nothing", []),
        ("uverbs", ["/dev/infiniband/uverbs0"]),
        ("libibverbs", ["libibverbs is missing"]),
        ("link", ["is DOWN"]),
        ("memlock", ["limited to 8 MiB", "IPC_LOCK is not effective", "LimitMEMLOCK=infinity"]),
    ],
)
def test_a_node_that_lacks_a_piece_of_required_rdma_starts_no_rank(space, digits, tmp_path, lack, words):
    port = {"granted": lack != "uverbs", "state": "1: DOWN" if lack == "link" else "4: ACTIVE"}
    hook = partial(as_a_gpu_node, Tree(tmp_path).roce("net1", "mlx5_2", "10.1.0.2", **port).root, lack)
    given = ["network.rdma=require", "network.interfaces=net1", "cluster.accelerator=nvidia", "monitor.interval=0"]
    ran = job(space, "run", f"data.source={digits}", *given, hook=hook)
    assert ran.codes == [1 if words else 0]
    assert all(ran.failure.cause == "fatal" and word in ran.failure.message for word in words)


def test_nccl_conf_counts_as_given(roce, tmp_path):
    (tmp_path / ".nccl.conf").write_text("# site\nNCCL_IB_HCA=mlx5_9\n")
    survey = preflight.survey(load("quickstart", []), tmp_path, {"HOME": str(tmp_path)}, Sysfs(roce.root))
    assert survey.environment["NCCL_IB_HCA"] == "mlx5_9" and "no active port" in faults(survey.findings)["variables"]


def test_the_version_is_asked_of_the_library_that_torch_loads():
    import torch

    if not torch.distributed.is_nccl_available():
        pytest.skip("this torch has no NCCL")
    assert libraries.nccl_version(os.environ) == torch.cuda.nccl.version()[:3]


def test_caches_go_somewhere_writable_and_miopens_belong_to_one_job(tmp_path):
    (home := tmp_path / "file").touch()
    with caches.provided({"HOME": str(home)}, is_amd=True) as one, caches.provided({}, is_amd=True) as other:
        for name in ("XDG_CACHE_HOME", "TRITON_CACHE_DIR", "MIOPEN_USER_DB_PATH", "MIOPEN_CUSTOM_CACHE_DIR"):
            assert os.access(one[name], os.W_OK) and one[name] != other[name]
    assert not Path(one["MIOPEN_USER_DB_PATH"]).exists()
    with caches.provided({"HOME": str(tmp_path)}, is_amd=False) as usual:
        assert usual.keys() <= {"USER"}


def test_a_node_reads_its_ranks_logs_and_sums_up_when_they_fail(space, capsys):
    attempt = space.run("run").attempt("train-1")
    attempt.path.mkdir(parents=True)
    observer = Observer(attempt, 1, load("quickstart", ["cluster.accelerator=cpu"]), {})
    with pytest.raises(RuntimeError), observer.watching() as variables:
        Path(variables["NCCL_DEBUG_FILE"].replace("%p", "71")).write_text(log("gpudirect", 2) + TIMED_OUT[1])
        raise RuntimeError
    assert all(word in observer.fabric_fault() for word in ("10.1.0.3", "GID", "routes", "network.traffic_class"))
    (transport,) = Observations(attempt).transports()
    assert (transport.rank, transport.node, transport.devices) == (2, 1, ["mlx5_4:1"])
    shown = capsys.readouterr().out
    assert "hardware of" in shown and "memory: " in shown and "NCCL WARN" in shown
    assert shown == attempt.log(1).read_text()
    assert len(list(attempt.path.glob("*-hwstat.csv"))) == len(list(attempt.path.glob("*-metrics.log"))) == 1


def other_version(attempt, rank):
    from trainlane.training import probe

    probe.__version__ = f"0.{rank}"


def own_disk(attempt, rank):
    from trainlane.training import probe

    probe._VISIBLE_SECONDS = 0
    if rank == 1:
        Observations.greeting = lambda *_: attempt.run.path / "elsewhere"


def stall(attempt, rank):
    bandwidth.all_reduce = lambda world: time.sleep(600)


@pytest.mark.parametrize(
    ("options", "hook", "words"),
    [
        ([], own_disk, ["not shared", "node 1", "ReadWriteMany"]),
        ([], other_version, ["versions differ", "trainlane 0.1", "on node 1", "digest"]),
        (["network.probe_seconds=1"], stall, ["did not finish", "GID", "routes", "network.traffic_class"]),
        (["network.rdma=require"], None, ["network.rdma is require, but every rank chose TCP"]),
    ],
)
def test_ranks_that_cannot_work_together_fail_before_the_first_step(space, digits, options, hook, words):
    failed = job(space, "run", f"data.source={digits}", *options, ranks=2, hook=hook)
    assert failed.failure.cause == "fatal" and all(word in failed.failure.message for word in words)
    assert not failed.attempt.run.metrics.exists()


def test_a_slow_node_is_singled_out():
    probe = Probe(message_bytes=1 << 20, bus_bandwidth=1e8, node_bandwidths=[9e9, 1e8, 10e9, 9.5e9])
    (text,) = faults(list(bandwidth.findings(probe, {1: "gpu-7"}))).values()
    assert "Node 1 (gpu-7) is slow" in text


def test_the_manuals_recipe_needs_no_variable(tmp_path):
    (recipe := tmp_path / "roce.yaml").write_text(
        re.search(r"(?s)```yaml\n(.*?)```", (ROOT / "docs/roce.md").read_text())[1]
    )
    replicas = yaml.safe_load(client.render(recipe))["spec"]["pytorchReplicaSpecs"]
    assert replicas.keys() == {"Master", "Worker"}
    for pod in (replica["template"] for replica in replicas.values()):
        (container,) = pod["spec"]["containers"]
        assert "roce-ens2f0" in pod["metadata"]["annotations"]["k8s.v1.cni.cncf.io/networks"]
        assert int(container["resources"]["limits"]["openshift.io/roce_ens2f0"]) == 1
        assert "add" not in container["securityContext"]["capabilities"] and "NCCL_" not in str(container)
    tree = Tree(tmp_path).roce("net1", "mlx5_4", "192.168.1.7").roce("net2", "mlx5_9", "192.168.2.7")
    variables = client.doctor(recipe, sysfs=tree.root, workspace=tmp_path).environment
    assert (variables["NCCL_IB_HCA"], variables["NCCL_IB_TC"]) == ("=mlx5_4:1,mlx5_9:1", "106")
