"""Trainers that take turns. Each lives in a process of its own, and waits after a fixed number of steps.

So all are timed alike, and neither start-up nor the first turn counts. Ours is a real rank on real shards.
"""

import contextlib
import multiprocessing
import os
import resource
import signal
import sys
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest import mock

from trainlane import console, host
from trainlane.settings import Settings
from trainlane.stages import continuation, download, shard
from trainlane.stages.locate import locate
from trainlane.workspace import AttemptFolder, Workspace
from trainlane.workspace.layout import SHARED_HOST
from trainlane.workspace.records import JobSpec, Lease

_QUIET = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error"}

Trainer = Callable[[Connection], None]


def new_attempt(space: Workspace, name: str, settings: Settings) -> AttemptFolder:
    """What the steps before training leave for its ranks."""
    with console.sent_to(lambda _: None):
        settings = locate(settings, space, [space.root])
        downloads = download.fetch_all(settings, space)
        dataset = shard.make_dataset(settings, space, downloads)
    run = space.run(name)
    attempt = run.attempt("train-1")
    attempt.path.mkdir(parents=True)
    run.lease.parent.mkdir(exist_ok=True)
    basis = continuation.check(run, settings, dataset.manifest.digest, downloads.base_model_digest)
    JobSpec(
        stage="train",
        settings=settings.model_dump(mode="json"),
        dataset=space.portable(dataset.path),
        base_model=downloads.base_model,
        global_batch=basis.global_batch,
    ).save(attempt.spec)
    Lease(attempt=attempt.name, beat=0).save(run.lease)
    return attempt


def wait_after(pipe: Connection, steps: int) -> None:
    """End a turn each time that this process has made so many updates."""
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    done = 0

    def stepped(optimizer: Any, *_: Any) -> None:
        nonlocal done
        done += type(optimizer).__module__.startswith("torch.")  # and not accelerate's wrapper as well
        if done == steps:
            done = 0
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
                torch.cuda.empty_cache()  # the contenders' peaks need not fit on the GPU together
                pipe.send(torch.cuda.max_memory_allocated())
            else:
                pipe.send(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
            pipe.recv()

    register_optimizer_step_post_hook(stepped)


def our_rank(attempt: Path, steps: int, pipe: Connection) -> None:
    from trainlane.training.__main__ import main

    os.environ.update(RANK="0", GROUP_RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(host.free_port()))
    os.environ.update({"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", SHARED_HOST: str(attempt)})
    wait_after(pipe, steps)

    def show_warnings(event: console.Event) -> None:
        if event.kind == "warning":  # such as that a short cut is off, which explains a poor figure
            print(f"warning: {event.text}", file=sys.stderr)

    with console.sent_to(show_warnings):
        os._exit(main(AttemptFolder(attempt)))


@contextlib.contextmanager
def started(name: str, train: Trainer, variables: dict[str, str]) -> Iterator[Callable[[], int]]:
    """Yields a function that has one more turn done, and gives the peak memory so far."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=train, args=(theirs,), daemon=True)
    with mock.patch.dict(os.environ, variables | _QUIET):
        process.start()
    theirs.close()

    def finished() -> int:
        try:
            peak = ours.recv()
        except EOFError:
            raise RuntimeError(f"{name} ended before its turn did") from None
        os.kill(process.pid, signal.SIGSTOP)  # or its loader would work ahead in the others' time
        return peak

    def turn() -> int:
        os.kill(process.pid, signal.SIGCONT)
        ours.send(None)
        return finished()

    try:
        finished()
        yield turn
    finally:
        process.kill()
        process.join()
