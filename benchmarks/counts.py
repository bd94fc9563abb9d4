"""What can be counted of the sample order, whatever the machine. The tests run these on smaller data."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from trainlane.data.images.source import Labelled
from trainlane.data.order import Order
from trainlane.data.shards.reader import SplitReader

_BATCH = 64


def _kernel_counters() -> np.ndarray:
    counters = dict(line.split(": ") for line in Path("/proc/thread-self/io").read_text().splitlines())
    return np.array([int(counters["rchar"]), int(counters["syscr"])])


def reads(dataset: Path, global_batch: int, ranks: int) -> tuple[float, float]:
    """Over all ranks' epoch, the bytes read for each of the split's, and a read's mean size. Index reads count."""
    reader = SplitReader(dataset, "train")
    order = Order(reader.split.samples, reader.sample_bytes, global_batch, seed=0)
    before = _kernel_counters()
    for rank in range(ranks):
        for window in order.windows(range(order.steps_per_epoch), rank, ranks):
            reader.read(window.ids)
    size, calls = (_kernel_counters() - before).tolist()
    return size / reader.split.bytes, size / calls


Batches = Iterable[tuple[np.ndarray, np.ndarray]]


def our_batches(dataset: Path, seed: int) -> Batches:
    reader = SplitReader(dataset, "train")
    order = Order(reader.split.samples, reader.sample_bytes, _BATCH, seed)
    for window in order.windows(range(order.steps_per_epoch), 0, 1):
        samples = reader.read(window.ids)
        for batch in (samples.take(window.at(step)) for step in window.steps):
            yield batch.tails(28 * 28), batch.labels


def batches_in(order: np.ndarray, split: Labelled) -> Batches:
    return ((split.images[rows], split.labels[rows]) for rows in np.split(order, range(_BATCH, len(order), _BATCH)))


def accuracy(batches: Batches, test: Labelled, seed: int) -> float:
    """Of a small network after one pass with a falling rate."""

    def inputs(images: np.ndarray) -> Tensor:
        return torch.from_numpy(images).flatten(1) / 128 - 0.5

    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(28 * 28, 64), nn.ReLU(), nn.Linear(64, 10))
    steps = list(batches)
    for step, (images, labels) in enumerate(steps):
        nn.functional.cross_entropy(model(inputs(images)), torch.from_numpy(labels)).backward()
        for weight in model.parameters():
            weight.data -= 0.2 * (1 - step / len(steps)) * weight.grad
        model.zero_grad()
    return float((model(inputs(test.images)).argmax(1).numpy() == test.labels).mean())
