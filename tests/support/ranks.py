"""Runs real ranks over gloo without the pipeline. They are forked from a process that has imported torch,
so a job takes a second instead of twenty."""

import contextlib
import multiprocessing
import multiprocessing.forkserver
import os
import signal
import sys
import time
from dataclasses import dataclass

from safetensors.torch import load_file

from tests.support.command import ROOT
from trainlane.host import free_port
from trainlane.settings import load
from trainlane.stages import continuation, download, shard
from trainlane.stages.locate import locate
from trainlane.workspace import AttemptFolder
from trainlane.workspace.layout import SHARED_HOST
from trainlane.workspace.records import Failure, JobSpec, Lease, Outcome

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.support.preload"])


def be_rank(path, rank, size, port, hook):
    from trainlane.training.__main__ import main

    assert "tests.support.preload" in sys.modules  # the fork server passes over a module that it cannot import
    places = {"RANK": rank, "GROUP_RANK": rank, "LOCAL_RANK": 0, "WORLD_SIZE": size, "MASTER_PORT": port}
    os.environ.update({key: str(value) for key, value in places.items()})
    os.environ.update({"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", SHARED_HOST: str(path)})
    attempt = AttemptFolder(path)
    with attempt.log(rank).open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    if hook:
        hook(attempt, rank)
    os._exit(main(attempt))


def fork(path, size, hook):
    """Start a job's ranks."""
    with contextlib.chdir(ROOT):  # where the server looks for what it preloads
        multiprocessing.forkserver.ensure_running()
    port = free_port()
    processes = [_CONTEXT.Process(target=be_rank, args=(path, rank, size, port, hook)) for rank in range(size)]
    for process in processes:
        process.start()
    return processes


@dataclass
class Finished:
    attempt: AttemptFolder
    codes: list

    @property
    def outcome(self):
        assert set(self.codes) == {0}, [self.attempt.log(rank).read_text() for rank in range(len(self.codes))]
        return Outcome.load(self.attempt.outcome)

    @property
    def failure(self):
        return min((Failure.load(path) for path in self.attempt.failures()), key=lambda f: (f.cause == "peer", f.time))

    @property
    def log(self):
        return self.attempt.log(0).read_text()

    @property
    def weights(self):
        assert self.outcome.finished
        (file,) = self.attempt.run.model.glob("*.safetensors")
        return {name: tensor.clone() for name, tensor in load_file(file).items()}


def new_attempt(space, name, settings, stage="train"):
    """What the steps before a job leave for its ranks."""
    settings = locate(settings, space, [space.root])
    downloads = download.fetch_all(settings, space)
    dataset = shard.make_dataset(settings, space, downloads)
    run = space.run(name)
    attempt = run.attempt(f"{stage}-{len(list(run.logs.glob('*'))) + 1}")
    attempt.path.mkdir(parents=True)
    run.lease.parent.mkdir(exist_ok=True)
    basis = continuation.check(run, settings, dataset.manifest.digest, downloads.base_model_digest)
    run.save_state(run.state().model_copy(update={"basis": basis}))
    JobSpec(
        stage=stage,
        settings=settings.model_dump(mode="json"),
        dataset=space.portable(dataset.path),
        base_model=downloads.base_model,
        global_batch=basis.global_batch,
    ).save(attempt.spec)
    Lease(attempt=attempt.name, beat=0).save(run.lease)
    return attempt


def job(space, name, *overrides, ranks=1, per_node=1, stage="train", hook=None, recipe="quickstart"):
    """`hook(attempt, rank)` runs in each rank first. It must be a function that can be pickled."""
    places = [f"cluster.nodes={ranks // per_node}", f"cluster.procs_per_node={per_node}"]
    settings = load(recipe, ["cluster.accelerator=cpu", *overrides, *places])
    attempt = new_attempt(space, name, settings, stage)
    processes = fork(attempt.path, ranks, hook)
    deadline = time.monotonic() + 300
    while any(process.is_alive() for process in processes) and time.monotonic() < deadline:
        if any(process.exitcode for process in processes):
            deadline = min(deadline, time.monotonic() + 2)  # as the follower would, end the rest
        time.sleep(0.02)
    for process in processes:
        process.kill()
        process.join()
    return Finished(attempt, [process.exitcode for process in processes])


def largest_difference(one, other):
    assert one.keys() == other.keys()
    return max((one[name].double() - other[name].double()).abs().max().item() for name in one)


def without_dropout(attempt, rank):
    import torch

    torch.nn.Dropout.forward = lambda self, x: x


def killed_in_step_8(attempt, rank):
    from trainlane.training.loop import Loop

    step = Loop._step

    def dying(self, number, batches):
        if number == 7 and attempt.name == "train-1":
            self._state.checkpoints.wait()
            os.kill(os.getpid(), signal.SIGKILL)
        return step(self, number, batches)

    Loop._step = dying
