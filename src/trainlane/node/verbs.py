"""Sends real RDMA traffic from each node to the next, on each of its ports. It needs no GPU."""

import contextlib
import re
import shutil
import subprocess
import time
from collections.abc import Callable

from pydantic import BaseModel

from trainlane import host
from trainlane.workspace import AttemptFolder
from trainlane.workspace.files import refresh
from trainlane.workspace.observations import Finding, Level, Port, Survey, keep
from trainlane.workspace.records import Record

_TOOL = "ibv_rc_pingpong"
_SECONDS = 20  # that an exchange may take
_GID_FAULT = re.compile("sgid|modify QP to RTR|connect to remote QP")
_GID_FIX = (
    "Remove NCCL_IB_GID_INDEX, or give the index of the port's RoCE v2 GID. Both ends need a route to each other."
)


class _End(BaseModel):
    port: Port
    gid_index: int | None  # the one that NCCL would take
    listens_on: int  # the TCP port on which the two ends meet

    def __str__(self) -> str:
        details = [self.port.address, "" if self.gid_index is None else f"GID {self.gid_index}"]
        return f"{self.port.name} ({', '.join(filter(None, details)) or self.port.link})"

    def command(self, tcp_port: int) -> list[str]:
        gid = [] if self.gid_index is None else [f"--gid-idx={self.gid_index}"]
        place = [f"--ib-dev={self.port.device}", f"--ib-port={self.port.number}", f"--port={tcp_port}"]
        return [_TOOL, *place, *gid, "--size=65536", "--iters=20"]


class _Offer(Record):
    host: str
    ends: list[_End]
    is_done: bool = False  # with the next node


class Ring:
    def __init__(self, attempt: AttemptFolder, survey: Survey, nodes: int, goes_on: Callable[[], bool]) -> None:
        """`goes_on` says whether to wait any longer for another node."""
        self._attempt, self._survey, self._nodes, self._goes_on = attempt, survey, nodes, goes_on
        given = survey.environment.get("NCCL_IB_GID_INDEX", "")
        self._ends = [
            _End(
                port=port,
                gid_index=int(given) if given.isdecimal() and port.link == "RoCE" else port.gid_index,
                listens_on=host.free_port(),
            )
            for port in (survey.ports if shutil.which(_TOOL) else [])
        ]

    def check(self) -> list[Finding]:
        """Every node calls this, also one without ports."""
        node, findings = self._survey.node, []
        if self._survey.ports and not self._ends:
            message = f"No RDMA traffic was sent, as {_TOOL} is missing."
            findings.append(self._finding("warning", message, "Install ibverbs-utils in the image."))
        servers = [_start(end.command(end.listens_on)) for end in self._ends]
        try:
            self._offer(is_done=False)
            if self._ends and (peer := self._await((node + 1) % self._nodes, is_done=False)):
                findings += self._send(peer)
            self._offer(is_done=True)
            if self._ends:
                self._await((node - 1) % self._nodes, is_done=True)
        finally:
            for server in servers:
                _end(server, 0)
        return findings

    def _finding(self, level: Level, message: str, fix: str = "") -> Finding:
        place = {"node": self._survey.node, "host": self._survey.host}
        return Finding.model_validate({"check": "rdma-traffic", "level": level, "message": message, "fix": fix} | place)

    def _offer(self, *, is_done: bool) -> None:
        offer = _Offer(host=self._survey.host, ends=self._ends, is_done=is_done)
        keep(offer, self._attempt.path / f".node-{self._survey.node}.verbs.json")

    def _await(self, node: int, *, is_done: bool) -> _Offer | None:
        while self._goes_on():
            refresh(self._attempt.path)
            offer = _Offer.peek(self._attempt.path / f".node-{node}.verbs.json")
            if offer and (offer.is_done or not is_done):
                return offer
            time.sleep(0.5)
        return None

    def _send(self, peer: _Offer) -> list[Finding]:
        """Ports are paired in their order, as NCCL pairs rails."""
        there = f"node {(self._survey.node + 1) % self._nodes} ({peer.host})"
        findings = []
        if len(peer.ends) != len(self._ends):
            message = f"This node has {len(self._ends)} usable RDMA ports, and {there} has {len(peer.ends)}."
            findings.append(self._finding("error", message, "See the findings of the node that has fewer."))
        for ours, theirs in zip(self._ends, peer.ends, strict=False):
            link = f"from node {self._survey.node} {ours} to {there} {theirs}"
            output = _exchange([*ours.command(theirs.listens_on), theirs.port.address or peer.host])
            if re.search(r"\d+ iters in", output):
                findings.append(self._finding("ok", f"RDMA traffic passes {link}."))
            else:
                cause, fix = _cause(output, ours, theirs)
                findings.append(self._finding("error", f"RDMA traffic fails {link}: {cause}.", fix))
        return findings


def _start(command: list[str]) -> "subprocess.Popen[str]":
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(command, text=True, errors="replace", **streams)  # type: ignore[call-overload,no-any-return]


def _end(process: "subprocess.Popen[str]", seconds: float) -> str:
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(seconds)
    process.kill()
    try:
        return process.communicate(timeout=_SECONDS)[0]
    except subprocess.TimeoutExpired as stuck:  # a process that is inside the driver cannot be killed
        return (stuck.output or b"").decode(errors="replace")


def _exchange(command: list[str]) -> str:
    for pause in (1, 3, 0):  # the other end may not be listening yet
        output = _end(_start(command), _SECONDS)
        if "Couldn't connect to" not in output or _GID_FAULT.search(output):
            break
        time.sleep(pause)
    return output


def _last_line(output: str) -> str:
    return output.strip().rpartition("\n")[2].strip()


def _cause(output: str, *ends: _End) -> tuple[str, str]:
    if odd := [end for end in ends if end.port.gid_index not in (None, end.gid_index)]:
        port = odd[0].port
        return f"GID {odd[0].gid_index} of {port.name} is not its RoCE v2 GID, which is {port.gid_index}", _GID_FIX
    if _GID_FAULT.search(output) or ("remote address" in output and "Couldn't" in output):
        return "the two GIDs cannot reach each other", _GID_FIX
    if "Couldn't connect to" in output:
        fix = "Check that both links are up, and that the two addresses share a subnet or have a route."
        return "the other end cannot be reached, even by TCP", fix
    if "retry counter exceeded" in output or not re.search("Couldn't|Failed|not found", output):
        fix = "Check that both GIDs are RoCE v2, that the MTUs match, and that the switch passes UDP port 4791."
        return "its packets are lost", fix
    return _last_line(output), "Check the device's driver, and that the pod may open it and lock memory."
