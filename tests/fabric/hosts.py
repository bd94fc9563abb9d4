"""Runs jobs on the hosts n1 to n3 of run.sh. Each has eth0, by which they know one another, and net1."""

import contextlib
import itertools
import json
import os
import subprocess
import tempfile
from unittest import mock

from trainlane import host
from trainlane.launch.base import JobStatus, NodeStatus
from trainlane.launch.local import LocalLauncher
from trainlane.stages import download, evaluate, plan, results, shard, train
from trainlane.workspace.layout import VARIABLE

_PORTS = itertools.count(29500)


def on(name, *command, first="true"):
    """A command line for that host. `first` is shell code, whose mounts only this command sees."""
    return [
        "ip",
        "netns",
        "exec",
        name,
        "unshare",
        "--uts",
        "sh",
        "-ec",
        f'hostname {name}; {first}; exec "$@"',
        "-",
        *command,
    ]


def call(name, *command):
    return subprocess.run(on(name, *command), check=True, stdout=subprocess.PIPE).stdout


def counters(name, interface):
    """The bytes that the kernel has counted, as `tx` and `rx`."""
    (link,) = json.loads(call(name, "ip", "-statistics", "-json", "link", "show", interface))
    return {way: link["stats64"][way]["bytes"] for way in ("tx", "rx")}


@contextlib.contextmanager
def shaped(name, *discipline):
    """Put what a host sends on net1 through a queueing discipline."""
    call(name, "tc", "qdisc", "add", "dev", "net1", "root", *discipline)
    try:
        yield
    finally:
        call(name, "tc", "qdisc", "del", "dev", "net1", "root")


def slowed(name, rate):
    return shaped(name, "tbf", "rate", rate, "burst", "32kb", "latency", "400ms")


class Hosts(LocalLauncher):
    """A launcher that starts the node command on n1, n2 and so on, with the variables of the training operator."""

    poll_seconds = 0.05

    def __init__(self, first):
        self._first, self._nodes, self._is_cancelled = first, [], False

    def submit(self, job):
        count, port, cores = job.settings.cluster.nodes, next(_PORTS), sorted(os.sched_getaffinity(0))
        self._is_cancelled = False
        for node in range(count):
            name, output = f"n{node + 1}", tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the launcher)
            place = {"MASTER_ADDR": "n1", "MASTER_PORT": port, "NNODES": count, "NPROC_PER_NODE": 1, "NODE_RANK": node}
            own_core = ["taskset", "--cpu-list", str(cores[node % len(cores)])]
            command = on(
                name, *own_core, *host.python("trainlane.node", job.folder.path), first=self._first.get(name, "true")
            )
            variables = os.environ | {f"PET_{key}": str(value) for key, value in place.items()}
            self._nodes.append((subprocess.Popen(command, env=variables, stdout=output, stderr=output), output))

    def status(self, job):
        codes = [process.poll() for process, _ in self._nodes]
        if not codes or (self._is_cancelled and None not in codes):
            self._nodes = []
            return None
        return JobStatus([NodeStatus({None: "running", 0: "succeeded"}.get(code, "failed")) for code in codes])

    def logs(self, job, node):
        return os.pread(self._nodes[node][1].fileno(), 1 << 20, 0).decode()

    def cancel(self, job):
        self._is_cancelled = True
        for process, _ in self._nodes:
            process.terminate()


def as_launcher(**first):
    """Have the hosts stand for the local launcher. For a host's name, give shell code to run there first."""
    assert os.environ.get("TRAINLANE_FABRIC_BED"), "start these tests with tests/fabric/run.sh"
    return mock.patch.dict("trainlane.launch.registry.LAUNCHERS", local=lambda _: Hosts(first))


def pipeline(space, *overrides, name="run", evaluated=False):
    """The pipeline's own steps, in this process. Unless `evaluated`, the result has no scores."""
    with as_launcher(), mock.patch.dict(os.environ, {VARIABLE: str(space.root)}):
        ticket = plan.plan("quickstart", "\n".join(["cluster.max_restarts=0", *overrides]), name, {})
        downloads = download.download(ticket)
        data = shard.shard(ticket, downloads)
        model = train.train(ticket, downloads, data)
        if evaluated:
            evaluate.evaluate(ticket, data, model)
        else:
            results.write(space.run(name), status="succeeded")
    return space.run(name)
