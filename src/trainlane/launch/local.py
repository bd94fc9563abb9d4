"""Nodes as processes on this machine, with the environment variables that the training operator would give them."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from typing import IO

import psutil

from trainlane import console, host
from trainlane.errors import InputError
from trainlane.launch.base import JobStatus, LaunchJob, NodeStatus
from trainlane.settings import Settings, limits
from trainlane.tasks.ask import ask
from trainlane.workspace import RunFolder
from trainlane.workspace.layout import SHARED_HOST
from trainlane.workspace.records import Failure

_MAX_LOCAL_PROCESSES = 256
_PROCESS_BYTES = 300 * 10**6  # less than torch takes to import


def _variables(job: LaunchJob, node: int, port: int) -> dict[str, str]:
    cluster = job.settings.cluster
    return {
        "PET_MASTER_ADDR": "127.0.0.1",
        "PET_MASTER_PORT": str(port),
        "PET_NNODES": str(cluster.nodes),
        "PET_NPROC_PER_NODE": str(cluster.procs_per_node or 1),
        "PET_NODE_RANK": str(node),
        SHARED_HOST: str(job.folder.path),
    }


def _leftovers(job: LaunchJob) -> list[psutil.Process]:
    """The job's processes, found by their mark, since those of a killed node have lost their parent."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.environ().get(SHARED_HOST) == str(job.folder.path):
                found.append(process)
    return found


def _check_room(settings: Settings) -> None:
    cluster, memory = settings.cluster, host.memory_limit()
    needed = (cluster.nodes + cluster.world_size) * _PROCESS_BYTES
    if cluster.world_size > _MAX_LOCAL_PROCESSES or (cluster.world_size > 2 and needed > memory):
        raise InputError(
            f"This machine cannot run {cluster.world_size:,} processes: the limit is {_MAX_LOCAL_PROCESSES}, and "
            f"they need over {console.size(needed)} of its {console.size(memory)}. Lower cluster.nodes or "
            "cluster.procs_per_node, or set cluster.launcher for a cluster."
        )


def _fit_to_machine(settings: Settings) -> Settings:
    cluster = settings.cluster
    accelerator: str = cluster.accelerator
    processes = cluster.procs_per_node or 1
    if accelerator != "cpu":
        kind, count = ask("gpus") if host.has_gpu_driver() else ("", 0)
        processes = cluster.procs_per_node or max(count // cluster.nodes, 1)
        needed = cluster.nodes * processes
        found = f"{console.count(count, f'{kind} GPU'.strip())} for {console.count(needed, 'process', 'processes')}"
        if count >= needed and accelerator in ("auto", kind):
            accelerator = kind
        elif accelerator != "auto":
            raise InputError(f"cluster.accelerator is {accelerator}, but this machine has {found}.")
        else:
            accelerator = "cpu"
            if count:
                console.warn(f"training on the CPU, as this machine has {found}; lower cluster.nodes to use them")
    return settings.replace(cluster={"accelerator": accelerator, "procs_per_node": processes})


class LocalLauncher:
    name = "local"
    poll_seconds = 0.15

    def __init__(self) -> None:
        self._nodes: dict[str, list[tuple[subprocess.Popen[bytes], IO[bytes]]]] = {}
        self._cancelled: set[str] = set()

    def render(self, job: LaunchJob) -> str:
        command = shlex.join(host.python("trainlane.node", job.folder.path))
        lines = [
            " ".join(f"{key}={shlex.quote(value)}" for key, value in _variables(job, node, 23456).items())
            + f" {command} &"
            for node in range(job.settings.cluster.nodes)
        ]
        return "\n".join(["# The local launcher starts these, on a free port.", *lines, "wait", ""])

    def resolve(self, settings: Settings, run: RunFolder) -> Settings:
        _check_room(settings)
        settings = _fit_to_machine(settings)
        limits.check(settings)
        return settings

    def submit(self, job: LaunchJob) -> None:
        if job.name in self._nodes:
            return
        port, loopback = host.free_port(), "lo0" if sys.platform == "darwin" else "lo"
        nodes = self._nodes[job.name] = []
        for node in range(job.settings.cluster.nodes):
            errors = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the launcher)
            process = subprocess.Popen(
                host.quick_python("trainlane.node", job.folder.path),
                env={"GLOO_SOCKET_IFNAME": loopback, **os.environ, **_variables(job, node, port)},
                stdin=subprocess.PIPE,  # it closes when we die, however that happens
                stdout=subprocess.DEVNULL,
                stderr=errors,
                start_new_session=True,
            )
            nodes.append((process, errors))

    def status(self, job: LaunchJob) -> JobStatus | None:
        codes = [process.poll() for process, _ in self._nodes.get(job.name, [])]
        if not codes or (job.name in self._cancelled and None not in codes):
            leftovers = _leftovers(job)
            host.send(leftovers)
            psutil.wait_procs(leftovers, timeout=2)
            return None
        return JobStatus([self._node_status(job, node, code) for node, code in enumerate(codes)])

    def _node_status(self, job: LaunchJob, node: int, code: int | None) -> NodeStatus:
        if not code:
            return NodeStatus("running" if code is None else "succeeded")
        if code < 0:
            message = f"was killed by {signal.Signals(-code).name}"
            return NodeStatus("failed", Failure(cause="lost", message=message, node=node))
        return NodeStatus("failed")

    def logs(self, job: LaunchJob, node: int) -> str:
        if job.name not in self._nodes:
            return ""
        errors = self._nodes[job.name][node][1]
        return os.pread(errors.fileno(), 1 << 20, 0).decode(errors="replace")

    def cancel(self, job: LaunchJob) -> None:
        self._cancelled.add(job.name)
        for process, _ in self._nodes.get(job.name, []):
            process.terminate()
            process.send_signal(signal.SIGCONT)  # a stopped process would never see the other signal
