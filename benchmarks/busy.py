"""One rank with all the cores, whose OpenMP threads either sleep or spin while they wait."""

import contextlib
import functools
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.compare import compare
from benchmarks.image_work import trained
from trainlane import host

_STEPS = 60
_UNTIMED_STEPS = 10
# libgomp's own count where no policy is set. It outranks the policy, and ACTIVE would spin for far longer.
_SPINNING = {"cluster.env.GOMP_SPINCOUNT": "300000"}
_SLEEPING = {"cluster.env.OMP_WAIT_POLICY": "PASSIVE"}


@contextlib.contextmanager
def _competing(count: int) -> Iterator[None]:
    """Processes that each want a whole core, for as long as this one lives."""
    burn = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(100_000))"
    # Each in its own session, as another user's work is: Linux may share out the cores by session.
    processes = [subprocess.Popen([sys.executable, "-c", burn], start_new_session=True) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def _policies(name: str, workspace: Path) -> dict[str, Any]:
    options = {"cluster.nodes": 1, "cluster.accelerator": "cpu", "train.max_steps": _STEPS}
    sleeping, spinning = (
        functools.partial(trained, "quickstart", options | policy, workspace, _UNTIMED_STEPS)
        for policy in (_SLEEPING, _SPINNING)
    )
    return compare(name, sleeping, {"threads that spin, as OpenMP's do by default": spinning})


def busy_machine(scratch: Path) -> dict[str, Any]:
    """Beside as many other processes as there are cores. `idle` has the same comparison without them."""
    idle = _policies("idle-machine", scratch)
    with _competing(host.cpu_count()):
        return _policies("busy-machine", scratch) | {"idle": idle}
