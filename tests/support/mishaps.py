"""Hooks for `tests.support.ranks` and `tests.support.steps`. Each is called in a rank before it starts."""

import json
import os
import signal
import sys
import time
from functools import partial

from trainlane import host
from trainlane.training.monitor import RankMonitor
from trainlane.workspace.records import Failure


def _all(hooks, attempt, rank):
    for hook in hooks:
        hook(attempt, rank)


def together(*hooks):
    return partial(_all, hooks)


def _at_step(step, action, ranks, attempts, attempt, rank):
    enter = RankMonitor.enter

    def entering(self, phase, **options):
        enter(self, phase, **options)
        if (phase, self.heartbeat.step) == ("loading", step):
            action(self, attempt)

    if (ranks is None or rank in ranks) and (attempts is None or attempt.name in attempts):
        RankMonitor.enter = entering


def at_step(step, action, ranks=None, attempts=None):
    """`action(monitor, attempt)` is called once this many steps are done."""
    return partial(_at_step, step, action, ranks, attempts)


def kill(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def kill_once_saved(monitor, attempt):
    """Leave time for the save in the background, so that the test knows which step is kept."""
    while list(attempt.run.checkpoints.glob(".step-*")) or not attempt.run.checkpoint_steps():
        time.sleep(0.02)
    monitor.publish()
    kill()


def stop(monitor, _):
    """The step that is beginning is the last."""
    monitor.stop_requested = True


def preempt(monitor, attempt):
    Failure(cause="preempted", message="received SIGTERM", node=0).leave(attempt.save_request)
    stop(monitor, attempt)


def crash(*_):
    raise ZeroDivisionError("division by zero")


def time_out(monitor, attempt):
    import torch

    raise torch.distributed.DistBackendError("Watchdog caught collective operation timeout")


def run_out_of_memory(monitor, attempt):
    """Only once three others have failed, so that the first error is not the cause."""
    import torch

    while len(attempt.failures()) < 3:
        time.sleep(0.02)
    raise torch.OutOfMemoryError("CUDA out of memory")


def under_a_quota(root, attempt, rank):
    """Have 64 cores and the cgroup under `root`, and note there the threads for arithmetic and for loading."""
    import torch

    from trainlane.training.loader import BatchLoader

    os.sched_getaffinity, os.cpu_count = lambda _: range(64), lambda: 64
    host.cpu_count, serve = partial(host.cpu_count, root), BatchLoader.steps

    def noting(self, steps):
        (root / "threads").write_text(f"{torch.get_num_threads()} {self._world.loader_threads}")
        return serve(self, steps)

    BatchLoader.steps = noting


def _at_file(text, count, which, attempt, rank):
    left = [count]

    def watch(event, arguments):
        if event in ("open", "os.rename") and text in str(arguments[0]):
            left[0] -= 1
            if left[0] == 0:
                kill()

    if rank == which:
        sys.addaudithook(watch)


def kill_at_file(text, count, rank):
    """Die when about to open or rename, for the `count`th time, a path with this text in it."""
    return partial(_at_file, text, count, rank)


def note_samples(attempt, rank):
    """Keep the numbers of the samples that each step really trained on. `samples_by_step` reads them."""
    import torch

    from trainlane.tasks.image_classification.task import ImageClassification as Task

    collate, loss, enter, now = Task.collate, Task.loss, RankMonitor.enter, {}

    def entering(self, phase, **options):
        now.update(phase=phase, step=self.heartbeat.step)
        enter(self, phase, **options)

    def collating(self, samples, seeds):
        ids = [-1] * len(samples) if seeds is None else samples.ids.tolist()  # without seeds, nothing is learnt
        return collate(self, samples, seeds) | {"cpu_ids": torch.tensor(ids)}

    def noting(self, model, batch):
        with (attempt.path / f"samples-{rank}.jsonl").open("a") as file:
            print(json.dumps([now["step"], [n for n in batch["cpu_ids"].tolist() if n >= 0]]), file=file)
        return loss(self, model, batch)

    RankMonitor.enter, Task.collate, Task.loss = entering, collating, noting


def samples_by_step(run):
    steps = {}
    for path in run.logs.glob("*/samples-*.jsonl"):
        for step, ids in map(json.loads, path.read_text().splitlines()):
            steps[step] = sorted([*steps.get(step, []), *ids])
    return {step: ids for step, ids in steps.items() if ids}
