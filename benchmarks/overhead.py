"""A whole pipeline of one step, beside a torchrun job that does nothing but join its two nodes."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.compare import compare
from trainlane import host

_EMPTY = "import torch.distributed as dist\n\ndist.init_process_group('gloo')\ndist.destroy_process_group()\n"


def _empty_job(script: Path) -> int:
    port = host.free_port()
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    nodes = [
        subprocess.Popen([*torchrun, f"--master-port={port}", f"--node-rank={node}", script], env=variables)
        for node in range(2)
    ]
    assert [node.wait() for node in nodes] == [0, 0]
    return 1


def _trainlane(command: str, workspace: Path) -> int:
    settings = ["quickstart", "train.max_steps=1", "cluster.nodes=2", "cluster.accelerator=cpu"]
    arguments = [sys.executable, "-m", "trainlane", command, *settings, "--workspace", str(workspace)]
    subprocess.run(arguments, check=True, capture_output=True)
    return 1


def overhead(scratch: Path) -> dict[str, Any]:
    """In seconds, so here a lower ratio is better."""
    (script := scratch / "empty.py").write_text(_EMPTY)
    _trainlane("prepare", scratch)
    peers = {"an empty torchrun job": lambda: _empty_job(script)}
    return compare("overhead", lambda: _trainlane("run", scratch), peers, in_seconds=True)
