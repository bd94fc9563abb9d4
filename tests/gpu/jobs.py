"""Jobs whose nodes all use the machine's first GPU."""

import os
import shutil
import subprocess
import time
from pathlib import Path

import psutil

from benchmarks.kit import ACCELERATOR, DEVICE, ON_GPU, PATIENCE
from tests.gpu.hooks import deterministic
from tests.support import ranks
from tests.support.command import ROOT
from trainlane import host
from trainlane.settings import load
from trainlane.workspace.records import JobSpec

_SECONDS, _COMPILING_SECONDS = 100 * PATIENCE, 240 * PATIENCE  # that a job may take

# With this optimizer, weights differ as gradients do. AdamW would blow up the rounding of those near zero.
PLAIN = ["train.optimizer=sgd", "train.learning_rate=0.01", "train.schedule=constant", "train.warmup=0"]


def _start_nodes(attempt, nodes, hook):
    """The node command, as an operator starts it. The local launcher would ask for a GPU for each node."""
    port, processes = host.free_port(), []
    variables = {"PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": port, "PET_NNODES": nodes, "PET_NPROC_PER_NODE": 1}
    variables["NCCL_MNNVL_ENABLE"] = 0  # or NCCL may look for NVLink between the two "hosts"
    if hook:
        paths = [Path(__file__).with_name("site"), ROOT, os.environ.get("PYTHONPATH")]
        variables |= {
            "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))),
            "TRAINLANE_TEST_HOOK": hook.__name__,
        }
    for node in range(nodes):
        # NCCL refuses two ranks that have the same GPU and the same host, which it knows only by this name.
        own = variables | {"PET_NODE_RANK": node, "NCCL_HOSTID": f"node-{node}"}
        environment = os.environ | {name: str(value) for name, value in own.items()}
        command = host.quick_python("trainlane.node", attempt.path)
        processes.append(subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL))
    return processes


def _codes(processes):
    return [p.poll() if isinstance(p, subprocess.Popen) else p.exitcode for p in processes]


def _wait(attempt, processes, seconds):
    deadline = time.monotonic() + seconds
    try:
        while None in (codes := _codes(processes)) and time.monotonic() < deadline:
            if any(codes):
                deadline = min(deadline, time.monotonic() + 3)  # the others would wait for it
            time.sleep(0.05)
        if None in codes:
            attempt.stack_request.touch()  # so that the results tell where a rank hung
            time.sleep(3)
        return codes
    finally:
        left = [p.pid for p, code in zip(processes, _codes(processes), strict=True) if code is None]
        family = [process for pid in left for process in host.family(pid)]
        host.send(family)
        psutil.wait_procs(family, timeout=2)


def train(space, name, recipe, *overrides, nodes=1, hook=None, evaluate=False, whole_nodes=ON_GPU):
    """Fails unless the job finishes, on the device that was asked for.

    Without `whole_nodes`, ranks are forked from a process that has done their imports, which CUDA does not allow.
    """
    place = [f"cluster.accelerator={ACCELERATOR}", f"cluster.nodes={nodes}", "cluster.procs_per_node=1"]
    place += ["cluster.launcher=local", "cluster.lease_seconds=600", "network.interfaces=lo", "network.rdma=off"]
    settings = load(recipe, [*overrides, *place, "train.log_steps=1"])
    attempt = ranks.new_attempt(space, name, settings)
    JobSpec.load(attempt.spec).model_copy(update={"then_evaluate": evaluate}).save(attempt.spec)
    processes = _start_nodes(attempt, nodes, hook) if whole_nodes else ranks.fork(attempt.path, nodes, hook)
    codes = _wait(attempt, processes, _COMPILING_SECONDS if settings.train.compile else _SECONDS)
    files = sorted([*attempt.path.glob("node-?.log"), *attempt.path.glob("*.stack.txt"), *attempt.failures()])
    told = "".join(f"\n--- {file.name}\n{file.read_text(errors='replace')[-5000:]}" for file in files)
    assert set(codes) == {0}, f"The nodes' exit codes are {codes}, where None is out of time.{told}"
    job = ranks.Finished(attempt, codes)
    assert job.outcome.finished
    assert_on_device(job.log, nodes)
    return job


def assert_on_device(log, size):
    backend = "nccl" if ON_GPU else "gloo"
    assert f" on {DEVICE}, {size} {'rank' if size == 1 else 'ranks'} over {backend}," in log, log


def losses(job):
    return [row["loss"] for row in job.attempt.run.metric_rows() if "loss" in row]


def adapter_distance(job, reference):
    """Relative, and of the matrices that start at zero, so that it measures only what was learnt."""
    found, wanted = job.weights, reference.weights
    names = [name for name in wanted if "lora_B" in name]
    error = sum((found[name] - wanted[name]).square().sum() for name in names)
    return float(error / sum(wanted[name].square().sum() for name in names)) ** 0.5


def assert_resumes_exactly(space, recipe, *overrides, **options):
    """Train six steps, go back to the checkpoint of the third, and train again."""
    overrides = [*overrides, "train.max_steps=6", "train.save_steps=3"]
    first = train(space, "resumed", recipe, *overrides, hook=deterministic, **options)
    run, weights, curve = first.attempt.run, first.weights, losses(first)
    shutil.rmtree(run.checkpoint(6))
    shutil.rmtree(run.model)
    second = train(space, "resumed", recipe, *overrides, hook=deterministic, **options)
    assert "continuing from step 3" in second.log
    assert losses(second) == curve
    assert ranks.largest_difference(second.weights, weights) == 0
    return second
