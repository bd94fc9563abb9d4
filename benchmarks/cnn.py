"""mnist-cnn on Fashion-MNIST, on two ranks. Start-up is the `overhead` row's, so it is left out."""

import functools
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from PIL import Image

from benchmarks.compare import compare, rate
from benchmarks.image_work import FASHION_MNIST, fashion_mnist, trained
from benchmarks.photo_set import class_folders, encoded
from benchmarks.plain_cnn import BATCH, UNTIMED_STEPS
from trainlane import host
from trainlane.node.torchrun import environment
from trainlane.settings.sections.cluster import Cluster

RANKS = 2
_TRIAL_IMAGES = 6000
_LIMIT_STEPS = 160  # short rounds, so that both sides meet the machine in the same state


def _ours(scratch: Path, steps: int = 0) -> tuple[int, float]:
    options = {"data.source": FASHION_MNIST, "train.epochs": 1, "train.batch_size": BATCH, "cluster.nodes": RANKS}
    options |= {"train.max_steps": steps} if steps else {}
    return trained("mnist", options | {"cluster.accelerator": "cpu"}, scratch / "workspace", UNTIMED_STEPS)


def _script(variables: dict[str, str], *arguments: object) -> tuple[int, float]:
    torchrun = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={RANKS}"]
    command = [sys.executable, "-m", *torchrun, "-m", "benchmarks.plain_cnn", *map(str, arguments)]
    threads = {"OMP_NUM_THREADS": str(max(host.cpu_count() // RANKS, 1))}
    done = subprocess.run(command, env=variables | threads, stdout=subprocess.PIPE, text=True, check=True)
    count, seconds = done.stdout.split()[-2:]
    return int(count), float(seconds)


def train_cnn(scratch: Path) -> dict[str, Any]:
    train = fashion_mnist().train
    pairs = zip(train.images, train.labels.tolist(), strict=True)
    samples = [(encoded(Image.fromarray(image[..., 0]), "PNG"), label) for image, label in pairs]
    trial = class_folders(scratch / "trial", samples[:_TRIAL_IMAGES], "png")
    plain = functools.partial(_script, dict(os.environ), "folder")
    workers = max((0, max(host.cpu_count() // RANKS, 1)), key=lambda n: rate(functools.partial(plain, trial, n)))
    peer = functools.partial(plain, class_folders(scratch / "folder", samples, "png"), workers)
    return compare("train-cnn", functools.partial(_ours, scratch), {f"ImageFolder and DDP, {workers} workers": peer})


def train_limit(scratch: Path) -> dict[str, Any]:
    fashion_mnist()
    bare = functools.partial(_script, environment(Cluster()), "bare", _LIMIT_STEPS)
    return compare("train-limit", functools.partial(_ours, scratch, _LIMIT_STEPS), {"the bare model under DDP": bare})
