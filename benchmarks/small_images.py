"""Sharding and loading Fashion-MNIST."""

import functools
import os
import shutil
from pathlib import Path
from typing import Any

import torch
import webdataset
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from benchmarks.compare import compare
from trainlane import console, host
from trainlane.data.images import codec, idx
from trainlane.data.order import Order
from trainlane.data.shards.reader import SplitReader
from trainlane.data.shards.store import Dataset
from trainlane.settings import load
from trainlane.stages import download, shard
from trainlane.tasks.base import Context
from trainlane.tasks.image.task import ImageClassification
from trainlane.training.loader import Loader
from trainlane.training.world import World
from trainlane.workspace import Workspace

SOURCE = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
SETTINGS = load("fashion-mnist", [f"data.source={SOURCE}", "data.augment=crop-flip"])
BATCH = 128
FOLDER_IMAGES = 10_000


def _prepare(scratch: Path) -> Dataset:
    """What the download and shard steps do, on an empty workspace."""
    shutil.rmtree(scratch / "workspace", ignore_errors=True)
    space = Workspace.at(scratch / "workspace")
    with console.sent_to(lambda _: None):
        return shard.make_dataset(SETTINGS, space, download.fetch_all(SETTINGS, space))


def shard_small(scratch: Path) -> dict[str, Any]:
    def shard_writer(extension: str) -> int:
        images, count = idx.read(SOURCE), 0
        header = codec.raw_header((28, 28, 1))[1]
        for name, split in (("train", images.train), ("eval", images.eval)):
            with webdataset.ShardWriter(f"{scratch}/{name}-%06d.tar", verbose=0, encoder=extension == "npy") as sink:
                for image, label in zip(split.images, split.labels.tolist(), strict=True):
                    content = image if extension == "npy" else header + image.tobytes()
                    sink.write({"__key__": f"{count:010}", extension: content, "cls": b"%d" % label})
                    count += 1
        return count

    def ours() -> int:
        return sum(split.samples for split in _prepare(scratch).manifest.splits.values())

    peers = {f"ShardWriter, {extension}": functools.partial(shard_writer, extension) for extension in ("npy", "pgm")}
    return compare("shard-small", ours, peers)


def load_small(scratch: Path) -> dict[str, Any]:
    torch.set_num_threads(1)
    dataset = _prepare(scratch)
    train = idx.read(SOURCE).train
    for number, (image, label) in enumerate(zip(train.images[:FOLDER_IMAGES], train.labels, strict=False)):
        (scratch / f"folder/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[..., 0]).save(scratch / f"folder/{label}/{number}.png")
    steps = [
        transforms.RandomCrop(28, padding=4),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize([0.449], [0.226]),
    ]
    # Opened as grey: the default loader would triple the peer's work by converting to RGB.
    folder = datasets.ImageFolder(scratch / "folder", transforms.Compose(steps), loader=Image.open)

    def image_folder(workers: int) -> int:
        return sum(len(labels) for _, labels in DataLoader(folder, BATCH, shuffle=True, num_workers=workers))

    def ours() -> int:
        task = ImageClassification(Context(SETTINGS, dataset.manifest, None))
        reader = SplitReader(dataset.path, "train")
        order = Order(reader.split.samples, reader.sample_bytes, BATCH, seed=0)
        world = World(rank=0, size=1, device=torch.device("cpu"), dtype=torch.float32, loader_threads=0)
        batches = Loader(reader, order, task, world, BATCH).steps(range(3 * order.steps_per_epoch))
        return sum(len(task.normalise(part.batch["pixels"])) for (part,) in batches)

    peers = {f"ImageFolder, {n} workers": functools.partial(image_folder, n) for n in (0, host.cpu_count())}
    return compare("load-small", ours, peers)
