"""Sharding and loading Fashion-MNIST."""

import functools
from pathlib import Path
from typing import Any

import torch
import webdataset

from benchmarks import image_peers
from benchmarks.compare import compare
from benchmarks.image_work import FASHION_MNIST, afresh, fashion_mnist, forked, loaded, prepare, sharded
from trainlane.data.images import codec
from trainlane.settings import load

SETTINGS = load("fashion-mnist", [f"data.source={FASHION_MNIST}", "data.augment=crop-flip"])
BATCH = 128
EPOCHS = 20  # of ours, which would otherwise be over before it could be timed
PEER_IMAGES = 24_000
_HEADER = codec.raw_header((28, 28, 1))[1]


def _shard_writer(folder: Path, rank: int = 0, size: int = 1) -> int:
    """Raw bytes and a whole-number time are its fastest setting: no encoder runs, and no pax header is written."""
    images, count = fashion_mnist(), 0
    for name, split in (("train", images.train), ("eval", images.eval)):
        with webdataset.ShardWriter(f"{folder}/{name}-{rank}-%06d.tar", verbose=0, encoder=False, mtime=0) as sink:
            for image, label in zip(split.images[rank::size], split.labels[rank::size].tolist(), strict=True):
                sink.write({"__key__": f"{count:010}", "pgm": _HEADER + image.tobytes(), "cls": b"%d" % label})
                count += 1
    return count


def _usual_shard_writer(folder: Path) -> int:
    """Its defaults, and the quickest of its own encoders."""
    images, count = fashion_mnist(), 0
    for name, split in (("train", images.train), ("eval", images.eval)):
        with webdataset.ShardWriter(f"{folder}/{name}-%06d.tar", verbose=0) as sink:
            for image, label in zip(split.images, split.labels.tolist(), strict=True):
                sink.write({"__key__": f"{count:010}", "npy": image, "cls": label})
                count += 1
    return count


def shard_small(scratch: Path) -> dict[str, Any]:
    fashion_mnist()
    ours, one, each, usual = (
        functools.partial(afresh, scratch / "out", write)
        for write in (
            functools.partial(sharded, SETTINGS),
            _shard_writer,
            lambda folder: sum(forked(functools.partial(_shard_writer, folder))),
            _usual_shard_writer,
        )
    )
    row = compare("shard-small", ours, {"ShardWriter": one})
    others = {"a ShardWriter on each core": each, "ShardWriter with its defaults": usual}
    return row | {"also": [compare("shard-small", ours, {name: work}) for name, work in others.items()]}


def load_small(scratch: Path) -> dict[str, Any]:
    train = fashion_mnist().train
    samples = [(_HEADER + train.images[row].tobytes(), int(train.labels[row])) for row in range(PEER_IMAGES)]
    ways = image_peers.pipelines(
        lambda kit: [kit.RandomCrop(28, padding=4), kit.RandomHorizontalFlip()],
        lambda content: torch.frombuffer(bytearray(content), dtype=torch.uint8, offset=len(_HEADER)).view(1, 28, 28),
        [0.449],
        [0.226],
    )
    share = functools.partial(loaded, SETTINGS, prepare(SETTINGS, scratch / "workspace"), BATCH, EPOCHS)
    return image_peers.Peers(scratch, samples, "pgm", BATCH).compare("load-small", lambda: sum(forked(share)), ways)
