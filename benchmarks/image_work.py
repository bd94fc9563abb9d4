"""What the image rows share: our side of them, and running work on all cores."""

import contextlib
import ctypes
import io
import multiprocessing
import os
import shutil
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from trainlane import client, console, host
from trainlane.data.images import idx
from trainlane.data.images.source import ImageSource
from trainlane.data.order import Order
from trainlane.data.shards.format import MANIFEST, Manifest
from trainlane.data.shards.reader import SplitReader
from trainlane.data.shards.store import Dataset
from trainlane.node.torchrun import environment
from trainlane.settings import Settings
from trainlane.settings.sections.cluster import Cluster
from trainlane.stages import download, shard
from trainlane.tasks.base import Context
from trainlane.tasks.image_classification.task import ImageClassification
from trainlane.training.loader import BatchLoader
from trainlane.training.world import World
from trainlane.workspace import Workspace
from trainlane.workspace.layout import new_name

FASHION_MNIST = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))

Share = Callable[[int, int], Any]  # does one rank's part, given the rank and their number
_share: Share


def fashion_mnist() -> ImageSource:
    if not FASHION_MNIST.exists():
        sys.exit("Install Debian's dataset-fashion-mnist, or name a folder with its IDX files in FASHION_MNIST.")
    return idx.read(FASHION_MNIST)


def _run_share(rank: int, size: int) -> Any:
    torch.set_num_threads(1)
    # A rank gets these through its environment. Here every contender gets them.
    variables, libc = environment(Cluster()), ctypes.CDLL(None)
    for option, name in ((-1, "MALLOC_TRIM_THRESHOLD_"), (-3, "MALLOC_MMAP_THRESHOLD_")):
        libc.mallopt(option, min(int(variables[name]), 2**31 - 1))
    return _share(rank, size)


def forked(share: Share, processes: int = 0) -> list[Any]:
    """Each rank's result. By default there is one on each core."""
    global _share  # a closure cannot be pickled, but is inherited
    _share, size = share, processes or host.cpu_count()
    with ProcessPoolExecutor(size, multiprocessing.get_context("fork")) as pool:
        return list(pool.map(_run_share, range(size), [size] * size))


def afresh(folder: Path, write: Callable[[Path], int]) -> tuple[int, float]:
    """Time writing into an empty folder. Clearing it, and what others left for the disk to do, is not counted."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    os.sync()
    began = time.perf_counter()
    return write(folder), time.perf_counter() - began


def prepare(settings: Settings, workspace: Path) -> Dataset:
    """What the download and shard steps do."""
    space = Workspace.at(workspace)
    with console.sent_to(lambda _: None):
        return shard.make_dataset(settings, space, download.fetch_all(settings, space))


def sharded(settings: Settings, workspace: Path) -> int:
    return sum(split.samples for split in prepare(settings, workspace).manifest.splits.values())


def loaded(settings: Settings, dataset: Dataset, batch: int, epochs: int, rank: int, size: int) -> int:
    """Read, check, decode, augment and normalise a rank's share, as the training loop has it done."""
    task = ImageClassification(Context(settings, dataset.manifest, None))
    reader = SplitReader(dataset.path, "train")
    order = Order(reader.split.samples, reader.sample_bytes, batch * size, seed=0)
    world = World(rank, size, device=torch.device("cpu"), dtype=torch.float32, loader_threads=0)
    loader = BatchLoader(reader, order, task, world, batch)
    steps = loader.steps(range(epochs * order.steps_per_epoch))
    return sum(len(task.normalise(loader.to_device(part)["pixels"])) for (part,) in steps if part.is_real)


def trained(recipe: str, options: dict[str, Any], workspace: Path, untimed_steps: int) -> tuple[int, float]:
    """Run the whole pipeline. Gives the images and seconds from the end of one step to the end of the last."""
    quiet = {"data.max_eval_samples": 64, "train.eval_epochs": 0, "train.save_epochs": 0}
    name = new_name("bench-")
    with contextlib.redirect_stderr(io.StringIO()), contextlib.redirect_stdout(io.StringIO()):
        result = client.run(recipe, options | quiet, workspace=workspace, name=name)
    rows = [row for row in Workspace.at(workspace).run(name).metric_rows() if row["step"] >= untimed_steps]
    first, last = rows[0], [row for row in rows if "throughput" in row][-1]
    samples = Manifest.load(workspace / result.dataset.path / MANIFEST).splits["train"].samples
    return round((last["epoch"] - first["epoch"]) * samples), last["time"] - first["time"]
