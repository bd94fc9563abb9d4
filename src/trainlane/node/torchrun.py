"""This node's torchrun process, its ranks and its output."""

import contextlib
import os
import re
import signal
import subprocess
import tempfile
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

import psutil

from trainlane import console, host
from trainlane.redaction import redact, secret_env
from trainlane.settings.sections.cluster import Cluster
from trainlane.workspace import AttemptFolder

# Slurm may send its warning to every process of a node. It would kill torchrun, and a rank that has no handler yet.
_IGNORING_USR1 = ["sh", "-c", 'trap "" USR1; exec "$@"', "sh"]


class Torchrun:
    def __init__(self, attempt: AttemptFolder, log: Path, environment: dict[str, str]) -> None:
        self._log = log
        self._tail: deque[str] = deque(maxlen=300)
        self._ranks: dict[int, psutil.Process] = {}
        self._expected = local_ranks(environment)
        # Left to itself, torchrun makes a folder for each job and never removes it.
        self._scratch = tempfile.TemporaryDirectory(prefix="trainlane-", ignore_cleanup_errors=True)
        rank = host.python("trainlane.training", attempt.path)
        # In a session of its own, so that a signal to our group is ours to act on: torchrun would give the
        # ranks 30 seconds whatever the grace period. It reads the rendezvous from the PET_* variables.
        self._process = subprocess.Popen(
            [*_IGNORING_USR1, *host.quick_python("torch.distributed.run", "--no-python", *rank)],
            env={"PET_LOG_DIR": self._scratch.name, **environment},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self.agent = psutil.Process(self._process.pid)
        self._copier = threading.Thread(target=self._copy_output, daemon=True)
        self._copier.start()

    def _copy_output(self) -> None:
        assert self._process.stdout
        for raw in without_barrier_trace(self._process.stdout):
            line = raw.decode(errors="replace")
            self._tail.append(line)
            if not console.parse(line):  # our own lines are redacted already
                raw = redact(raw.decode(errors="surrogateescape")).encode(errors="surrogateescape")
            console.write(raw.decode(errors="replace"))
            # Closing the file each time makes a network file system show the line to the follower.
            with contextlib.suppress(OSError), self._log.open("ab") as file:
                file.write(raw)

    def ranks(self) -> dict[int, psutil.Process]:
        """The ranks started so far, ended ones included."""
        if len(self._ranks) < self._expected:
            with contextlib.suppress(psutil.Error):
                for child in self.agent.children():
                    if "trainlane.training" in child.cmdline() and "LOCAL_RANK" in (variables := child.environ()):
                        self._ranks[int(variables["RANK"])] = child
        return self._ranks

    def wait(self, seconds: float) -> int | None:
        deadline = time.monotonic() + seconds
        while (code := self._process.poll()) is None and (left := deadline - time.monotonic()) > 0:
            # Its output ends when it does. `Popen.wait` would wake eight times as often, on a core that a rank needs.
            self._copier.join(min(left, 0.1))
            if not self._copier.is_alive():
                time.sleep(0.01)
        return code

    def kill(self) -> None:
        host.send(
            p for root in (*self.ranks().values(), self.agent) if root.is_running() for p in host.family(root.pid)
        )
        self._process.wait()
        self._copier.join(2)
        self._scratch.cleanup()

    def end_of(self, pid: int) -> str:
        """How torchrun says that a rank ended."""
        output = "".join(self._tail)
        match = re.search(rf"exitcode\s*: (-?\d+)(?:\) local_rank: \d+)? \(pid: {pid}\)", output)
        return describe_exit(int(match[1])) if match else "ended suddenly"

    def last_error(self) -> str:
        errors = [line.strip() for line in self._tail if re.match(r"[\w.]*(Error|Exception)\b|\S+python\S*: ", line)]
        return errors[-1] if errors else ""


def local_ranks(environment: dict[str, str]) -> int:
    return int(environment.get("PET_NPROC_PER_NODE", 1))


def without_barrier_trace(lines: Iterable[bytes]) -> Iterator[bytes]:
    """After the ranks have succeeded, the first node's torchrun may close its store while another still waits at the
    exit barrier. That one succeeds all the same, so its message is kept and its traceback is not."""
    record = b""  # each line of one log record starts alike
    for line in lines:
        if record and line.startswith(record):
            continue
        start, found, _ = line.partition(b"] Error waiting on exit barrier")
        record = start if found else record
        yield line


def describe_exit(code: int) -> str:
    return f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"


def environment(cluster: Cluster, *, is_sharded: bool = False) -> dict[str, str]:
    gathers_on_host = is_sharded and not cluster.has_gpus
    defaults = {
        "OMP_NUM_THREADS": "1",  # each rank raises this to its share of the CPU quota
        "OMP_WAIT_POLICY": "PASSIVE",  # on a busy machine, a thread that spins takes the core of the one it waits for
        # glibc would return each step's activations to the kernel and fault them in again: a fifth of a CPU step.
        # But the buffers in which FSDP gathers each block fragment the heap, to more than the whole model's size.
        "MALLOC_MMAP_THRESHOLD_": str(1 << 20 if gathers_on_host else 32 << 20),
        "MALLOC_TRIM_THRESHOLD_": str(8 << 30),
        "TORCH_CPP_LOG_LEVEL": "ERROR",
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(cluster.grace_seconds),  # where SIGTERM reaches torchrun too
        "PET_RDZV_CONF": f"timeout={cluster.start_seconds}",  # another node may still be pulling its image
    }
    return defaults | dict(os.environ) | cluster.env | secret_env()
