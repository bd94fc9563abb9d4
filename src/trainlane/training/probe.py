"""The ranks' part of pre-flight: do they share a folder and versions, and how do they reach one another?"""

import contextlib
import json
import os
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

from trainlane import __version__, console
from trainlane.errors import TrainlaneError
from trainlane.settings import Settings
from trainlane.training import bandwidth
from trainlane.training.world import World
from trainlane.workspace import AttemptFolder, heartbeats, nccl_log
from trainlane.workspace.layout import SHARED_HOST
from trainlane.workspace.observations import (
    SHARING_FIX,
    Finding,
    Observations,
    Probe,
    Transport,
    keep,
    merged,
    numbered,
)
from trainlane.workspace.records import Failure, JobSpec

_VISIBLE_SECONDS = 10  # a network file system may take a moment to show another client's file

Peer = dict[str, Any]


def join(attempt: AttemptFolder, settings: Settings, *, strict: bool) -> World:
    """Join the other ranks and check them. When `strict`, an error ends the job, and warnings are shown."""
    files, probe = Observations(attempt), Probe()
    timeout = heartbeats.collective_timeout(JobSpec.load(attempt.spec))
    # The store is on the pod's first network, so it works even when the fabric does not.
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    peers = _meet(store, files, rank, size)
    began = time.monotonic()
    if rank == 0:
        probe.findings = [_sharing(attempt, peers), _versions(peers)]
        _refuse(probe, files, strict=strict)
        store.set("checked", "")
    with _deadline(attempt, settings, rank, size):
        joining = time.monotonic()
        world = World.join(settings, dist.PrefixStore("group", store), timeout)
        began += time.monotonic() - joining  # a job without pre-flight would spend that too
        if size > 1:
            probe.message_bytes, probe.bus_bandwidth = bandwidth.all_reduce(world)
        if SHARED_HOST not in os.environ:
            probe.node_bandwidths = bandwidth.by_node(world, settings.cluster.nodes)
        transport = _nccl_transport() if world.device.type == "cuda" else _gloo_transport(settings.cluster.nodes)
    transport.rank, transport.node = rank, _node()
    store.set(f"transport/{rank}", transport.model_dump_json())
    if rank == 0:
        probe.transports = [Transport.model_validate_json(text) for text in _collect(store, "transport", size)]
        hosts = {peer["node"]: peer["host"] for peer in peers}
        probe.findings.append(nccl_log.judge(probe.transports, settings.network.rdma, files.surveys()))
        probe.findings += bandwidth.findings(probe, hosts)
        probe.seconds = time.monotonic() - began
        keep(probe, files.probe)
        _refuse(probe, files, strict=strict)
        if strict and size > 1:
            _announce(probe, files)
        store.set("passed", "")
    store.wait(["passed"])
    return world


def _node() -> int:
    return int(os.environ["GROUP_RANK"])


def _collect(store: dist.Store, topic: str, size: int) -> list[bytes]:
    return store.multi_get([f"{topic}/{rank}" for rank in range(size)])


def _meet(store: dist.Store, files: Observations, rank: int, size: int) -> list[Peer]:
    """Wait until every rank has got this far. The first learns who they are."""
    files.greeting(_node()).touch()
    versions = {"trainlane": __version__, "torch": str(torch.__version__)}
    if torch.cuda.is_available():
        versions["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    store.set(f"peer/{rank}", json.dumps({"node": _node(), "host": socket.gethostname(), "versions": versions}))
    if rank:
        store.wait(["checked"])
        return []
    return [json.loads(text) for text in _collect(store, "peer", size)]


def _sharing(attempt: AttemptFolder, peers: list[Peer]) -> Finding:
    deadline, files = time.monotonic() + _VISIBLE_SECONDS, Observations(attempt)
    while True:
        seen = set(attempt.path.iterdir())
        apart = {peer["node"] for peer in peers if files.greeting(peer["node"]) not in seen}
        if not apart:
            return Finding(check="sharing", level="ok", message="All nodes share the workspace.")
        if time.monotonic() > deadline:
            message = f"The workspace is not shared: node 0 does not see the files of {numbered('node', apart)}."
            return Finding(check="sharing", level="error", message=message, fix=SHARING_FIX)
        time.sleep(0.2)


def _versions(peers: list[Peer]) -> Finding:
    groups: dict[str, list[int]] = {}
    for peer in peers:
        groups.setdefault(", ".join(map(" ".join, peer["versions"].items())), []).append(peer["node"])
    if len(groups) == 1:
        return Finding(check="versions", level="ok", message=f"All nodes have {next(iter(groups))}.")
    listed = "; ".join(f"{versions} on {numbered('node', nodes)}" for versions, nodes in groups.items())
    fix = "Name the image by its digest in cluster.image, since a tag may be cached differently on each node."
    return Finding(check="versions", level="error", message=f"The nodes' versions differ: {listed}.", fix=fix)


def _refuse(probe: Probe, files: Observations, *, strict: bool) -> None:
    if errors := [str(finding) for finding in probe.findings if finding.level == "error"]:
        keep(probe, files.probe)
        if strict:
            raise TrainlaneError(f"Pre-flight failed. {' '.join(errors)}")


@contextlib.contextmanager
def _deadline(attempt: AttemptFolder, settings: Settings, rank: int, size: int) -> Iterator[None]:
    """A collective on a broken fabric neither returns nor can be interrupted, so a timer ends the process."""
    seconds = settings.network.probe_seconds

    def give_up() -> None:
        peers = [
            f"node {s.node} ({' '.join([s.host, *s.interfaces, *(port.address for port in s.ports)]).strip()})"
            for s in Observations(attempt).surveys()
        ]
        names = ", ".join(peers[:8]) + (" and more" if len(peers) > 8 else "") or console.count(size, "rank")
        message = (
            f"The ranks met, but their first all-reduce did not finish in network.probe_seconds={seconds}. "
            f"The peers are {names}. Check that each can reach the others on these interfaces. {nccl_log.PATH_FIX}"
        )
        failure = Failure(cause="fatal", message=message, time=time.time(), node=_node(), rank=rank)
        failure.host = socket.gethostname()
        failure.leave(attempt.rank_failure(rank))
        os._exit(1)

    timer = threading.Timer(seconds, give_up)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _nccl_transport() -> Transport:
    pattern = os.environ.get("NCCL_DEBUG_FILE", "")
    path = Path(pattern.replace("%h", socket.gethostname().partition(".")[0]).replace("%p", str(os.getpid())))
    if why := nccl_log.why_silent(os.environ) or ("" if path.is_file() else "NCCL wrote no log file"):
        return Transport(kind="unavailable", why_unavailable=why)
    return nccl_log.transport(nccl_log.read(path))


def _gloo_transport(nodes: int) -> Transport:
    """gloo keeps no log, but its open sockets tell which interfaces it took."""
    if nodes == 1:
        return Transport(kind="idle", network="gloo")
    used: set[str] = set()
    with contextlib.suppress(psutil.Error, OSError, AttributeError):
        store_port, sockets = int(os.environ["MASTER_PORT"]), psutil.Process().net_connections("tcp")
        ends = [(s.laddr, s.raddr) for s in sockets if s.laddr and s.raddr]
        pairs = {(own[0], other[0]) for own, other in ends if store_port not in (own[1], other[1])}
        # Between two ends of one address, the kernel takes the loopback whichever interface has it.
        used = {own for own, other in pairs if own != other} or {"127.0.0.1" for _ in pairs}
    names = [name for name, entries in psutil.net_if_addrs().items() if any(e.address in used for e in entries)]
    return Transport(kind="tcp", network="TCP (gloo)", devices=sorted(names))


def _announce(probe: Probe, files: Observations) -> None:
    speed = f", all-reduce at {console.size(probe.bus_bandwidth or 0)}/s"
    console.note(f"transport: {nccl_log.summarize(probe.transports)[0]}{speed}")
    findings = files.findings()
    shown = {finding.message for finding in findings if finding.node == 0}  # only that node's log is followed
    for where, finding in merged(findings):
        if finding.level == "warning" and finding.message not in shown:
            console.warn(f"{where}: {finding}" if where else str(finding))
