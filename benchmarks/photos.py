"""Sharding and loading photographs."""

import functools
import subprocess
from pathlib import Path
from typing import Any

import torch
import webdataset
from torchvision.io import decode_jpeg

from benchmarks import image_peers
from benchmarks.compare import Work, compare
from benchmarks.image_work import afresh, forked, loaded, prepare, sharded
from benchmarks.photo_set import class_folders, phone_photos, photos
from trainlane.data.order import permutation
from trainlane.settings import load
from trainlane.workspace.files import flush

SHARDED, LOADED, PHONE = 5000, 2048, 128
BATCH = 32


def shard_jpeg(scratch: Path) -> dict[str, Any]:
    source = class_folders(scratch / "photos", photos(SHARDED), "jpg")

    def shard_writer(folder: Path, rank: int = 0, size: int = 1, *, is_tuned: bool = True) -> int:
        files = sorted(source.glob("*/*.jpg"))
        mine = permutation(len(files), 0)[rank::size].tolist()
        options = {"encoder": False, "mtime": 0} if is_tuned else {}
        with webdataset.ShardWriter(f"{folder}/{rank}-%06d.tar", verbose=0, **options) as sink:
            for row in mine:
                sink.write(
                    {"__key__": str(row), "jpg": files[row].read_bytes(), "cls": files[row].parent.name.encode()}
                )
        return len(mine)

    def tar(folder: Path) -> int:
        subprocess.run(["tar", "cf", folder / "all.tar", "-C", source, "."], check=True)
        return SHARDED

    def flushed_tar(folder: Path) -> int:
        count = tar(folder)
        flush(folder / "all.tar")
        return count

    ours, one, each, usual, plain, flushed = (
        functools.partial(afresh, scratch / "out", write)
        for write in (
            functools.partial(sharded, load("imagenet-resnet50", [f"data.source={source}", "data.max_side=null"])),
            shard_writer,
            lambda folder: sum(forked(functools.partial(shard_writer, folder))),
            functools.partial(shard_writer, is_tuned=False),
            tar,
            flushed_tar,
        )
    )
    row = compare("shard-jpeg", ours, {"ShardWriter": one})
    others = {"a ShardWriter on each core": each, "ShardWriter with its defaults": usual}
    others |= {"tar cf": plain, "tar cf and fsync": flushed}
    return row | {"also": [compare("shard-jpeg", ours, {name: work}) for name, work in others.items()]}


def _loading(scratch: Path, epochs: int, *overrides: str) -> Work:
    """Shards the folder `photos`, which is not timed."""
    settings = load("imagenet-resnet50", [f"data.source={scratch / 'photos'}", *overrides])
    share = functools.partial(loaded, settings, prepare(settings, scratch / "workspace"), BATCH, epochs)
    return lambda: sum(forked(share))


def _against_peers(name: str, scratch: Path, max_side: int | str) -> dict[str, Any]:
    samples = photos(LOADED + 10)
    peers = image_peers.Peers(scratch, samples[:LOADED], "jpg", BATCH)
    class_folders(scratch / "photos/val", samples[LOADED:], "jpg")
    (scratch / "photos/train").symlink_to(scratch / "folder")
    ways = image_peers.pipelines(
        lambda kit: [kit.RandomResizedCrop(224), kit.RandomHorizontalFlip()],
        lambda content: decode_jpeg(torch.frombuffer(bytearray(content), dtype=torch.uint8)),
        [0.485, 0.456, 0.406],
        [0.229, 0.224, 0.225],
    )
    return peers.compare(name, _loading(scratch, 1, f"data.max_side={max_side}"), ways)


def load_jpeg(scratch: Path) -> dict[str, Any]:
    return _against_peers("load-jpeg", scratch, "null")


def feed_jpeg(scratch: Path) -> dict[str, Any]:
    return _against_peers("feed-jpeg", scratch, 400)


def feed_phone(scratch: Path) -> dict[str, Any]:
    samples = phone_photos(PHONE + 2)
    class_folders(scratch / "photos/train", samples[:PHONE], "jpg")
    class_folders(scratch / "photos/val", samples[PHONE:], "jpg")
    # More epochs of the shrunk ones, so that both sides take seconds, and starting weighs alike.
    shrunk, whole = _loading(scratch, 16, "data.max_side=512"), _loading(scratch, 1, "data.max_side=null")
    shrunk(), whole()  # the files are now warm
    return compare("feed-phone", shrunk, {"without data.max_side": whole})
