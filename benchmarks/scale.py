"""How the image path grows with the data, the cores and the ranks."""

import functools
import os
import resource
import statistics
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks import counts
from benchmarks.compare import compare
from benchmarks.image_work import afresh, fashion_mnist, forked, loaded, prepare, sharded
from benchmarks.photo_set import class_folders, encoded, photos
from trainlane import console
from trainlane.data.images.source import Labelled
from trainlane.settings import Settings, load

_PHOTOS = 2000
_SEEDS = range(5)


def _settings(source: Path) -> Settings:
    return load("fashion-mnist", [f"data.source={source}", "data.augment=crop-flip"])


def _photo_sets(scratch: Path) -> tuple[Path, Path]:
    """A folder of photos, and one with ten links to each of its classes."""
    once = class_folders(scratch / "once", photos(_PHOTOS), "jpg")
    for folder in once.iterdir():
        (scratch / "tenfold" / folder.name).mkdir(parents=True)
        for copy in range(10):
            (scratch / "tenfold" / folder.name / str(copy)).symlink_to(folder)
    return once, scratch / "tenfold"


def _idx(folder: Path, train: Labelled, test: Labelled) -> Path:
    folder.mkdir()
    for name, split in (("train", train), ("t10k", test)):
        for part, array in (("images-idx3", split.images[..., 0]), ("labels-idx1", split.labels.astype(np.uint8))):
            header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
            (folder / f"{name}-{part}-ubyte").write_bytes(header + array.tobytes())
    return folder


def _tenfold(name: str, large: Callable[[], Any], small: Callable[[], Any]) -> dict[str, Any]:
    """A ratio of 0.91 is eleven times the time. Memory is what a fresh process's peak grows by."""

    def growth(work: Callable[[], Any], *_: int) -> int:
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        work()
        return 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)

    memory = [forked(functools.partial(growth, work), processes=1)[0] for work in (small, large)]
    print(f"{name:12} memory: {console.size(memory[0])}, and {console.size(memory[1])} for ten times the data")
    return compare(name, large, {"a tenth of the data": small}) | {"memory_bytes": memory}


def scale_shard(scratch: Path) -> dict[str, Any]:
    small, large = (
        functools.partial(afresh, scratch / "out", functools.partial(sharded, _settings(source)))
        for source in _photo_sets(scratch)
    )
    return _tenfold("scale-shard", large, small)


def scale_load(scratch: Path) -> dict[str, Any]:
    """Two copies of Fashion-MNIST against twenty, so that both fill the loader's windows."""
    images, works = fashion_mnist(), []
    for copies in (20, 2):
        train = Labelled(np.tile(images.train.images, (copies, 1, 1, 1)), np.tile(images.train.labels, copies))
        settings = _settings(_idx(scratch / str(copies), train, images.eval))
        works.append(functools.partial(loaded, settings, prepare(settings, scratch / "workspace"), 128, 1, 0, 1))
    return _tenfold("scale-load", *works)


def scale_cores(scratch: Path) -> dict[str, Any]:
    """Small PNG files, whose decoding is most of the work."""
    train = fashion_mnist().train
    samples = [(encoded(Image.fromarray(train.images[n, ..., 0]), "PNG"), int(train.labels[n])) for n in range(20_000)]
    write = functools.partial(sharded, _settings(class_folders(scratch / "in", samples, "png")))

    def on(cores: set[int]) -> tuple[int, float]:
        def share(*_: int) -> tuple[int, float]:
            os.sched_setaffinity(0, cores)
            return afresh(scratch / "out", write)

        return forked(share, processes=1)[0]

    cores = os.sched_getaffinity(0)
    return compare("scale-cores", functools.partial(on, cores), {"one core": functools.partial(on, {min(cores)})})


def scale_reads(scratch: Path) -> dict[str, Any]:
    """With the ImageNet recipe's global batch. The row has the most that was read for each byte of the dataset."""
    dataset, found = prepare(_settings(_photo_sets(scratch)[1]), scratch / "workspace"), {}
    for ranks in (1, 8, 64):
        amplification, size = found[ranks] = counts.reads(dataset.path, 1024, ranks)
        print(f"scale-reads  {ranks:2} ranks: {amplification:.4f} times the bytes, in reads of {console.size(size)}")
    worst = max(amplification for amplification, _ in found.values())
    return {"name": "scale-reads", "ours": worst, "peer": 1, "peer_name": "the dataset", "ratio": worst, "ranks": found}


def scale_order(scratch: Path) -> dict[str, Any]:
    """Accuracy on Fashion-MNIST that came sorted by class."""
    images = fashion_mnist()
    by_class = np.argsort(images.train.labels, kind="stable")
    train = Labelled(images.train.images[by_class], images.train.labels[by_class])
    dataset = prepare(_settings(_idx(scratch / "sorted", train, images.eval)), scratch / "workspace").path
    orders = {
        "ours": lambda seed: counts.our_batches(dataset, seed),
        "a full shuffle": lambda seed: counts.batches_in(np.random.default_rng(seed).permutation(len(by_class)), train),
    }
    found = {who: [counts.accuracy(order(seed), images.eval, seed) for seed in _SEEDS] for who, order in orders.items()}
    for who, values in found.items():
        print(f"scale-order  {who:16} {statistics.median(values):.4f} ({min(values):.4f} to {max(values):.4f})")
    ours, peer = map(statistics.median, found.values())
    row = {"name": "scale-order", "ours": ours, "peer": peer, "peer_name": "a full shuffle", "ratio": ours / peer}
    return row | {"rounds": found}
