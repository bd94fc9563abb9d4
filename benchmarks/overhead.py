"""What a command costs apart from its work: a pipeline of one step, and the sharding of a dozen rows."""

import compileall
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.compare import compare
from benchmarks.random_models import write_rows
from trainlane import host
from trainlane.settings import load
from trainlane.workspace import Workspace

_ROUNDS = 5
_RELEASE = "1b56c30"
# Without the barrier, a rank may leave while the other is still connecting, which fails the job.
_EMPTY = """import torch.distributed as dist

dist.init_process_group("gloo")
dist.barrier()
dist.destroy_process_group()
"""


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
    """Beside a torchrun job that only joins its two nodes. In seconds, so here a lower ratio is better."""
    (script := scratch / "empty.py").write_text(_EMPTY)
    _trainlane("prepare", scratch)
    peers = {"an empty torchrun job": lambda: _empty_job(script)}
    return compare("overhead", lambda: _trainlane("run", scratch), peers, in_seconds=True, rounds=_ROUNDS)


def _release(scratch: Path) -> Path:
    """Its `src`: that of the checkout in TRAINLANE_RELEASE, or else from this repository's history."""
    if not (checkout := os.environ.get("TRAINLANE_RELEASE")):
        checkout = tempfile.mkdtemp(dir=scratch)
        archive = ["git", "-C", str(Path(__file__).parents[1]), "archive", _RELEASE, "src", "components", "pipelines"]
        subprocess.run(["tar", "x", "-C", checkout], input=subprocess.check_output(archive), check=True)
    source = Path(checkout, "src").resolve()
    if not (source / "trainlane").is_dir():
        sys.exit(f"TRAINLANE_RELEASE names {checkout}, which has no src/trainlane.")
    compileall.compile_dir(source, quiet=1)  # as ours is
    return source


def _cpu_seconds_of_children() -> float:
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime


def prepare_lora(scratch: Path) -> dict[str, Any]:
    """`trainlane prepare lora` on 12 rows, beside the release's. In CPU seconds, so a lower ratio is better."""
    recipe, rows = load("lora"), scratch / "rows.jsonl"
    model = os.environ.get("TRAINLANE_SMOLLM")
    model = model or str(recipe.spec.preparation.download_model(recipe, Workspace.at(scratch)).path)
    write_rows(rows, [{"prompt": f"What is {n} plus {n}?", "completion": str(2 * n)} for n in range(12)])
    command = [sys.executable, "-P", "-m", "trainlane", "prepare", "lora", f"data.source={rows}", f"model.name={model}"]

    def prepare(variables: dict[str, str]) -> tuple[int, float]:
        workspace, before = tempfile.mkdtemp(dir=scratch), _cpu_seconds_of_children()  # so that nothing is reused
        subprocess.run(
            [*command, "--workspace", workspace], env=os.environ | variables, check=True, capture_output=True
        )
        return 1, _cpu_seconds_of_children() - before

    released = {"PYTHONPATH": str(_release(scratch))}
    peers = {"the release": lambda: prepare(released)}
    return compare("prepare-lora", lambda: prepare({}), peers, in_seconds=True, rounds=_ROUNDS)
