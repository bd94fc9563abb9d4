"""Sharding and loading photographs."""

import functools
import subprocess
from pathlib import Path
from typing import Any

import torch
import webdataset
from torchvision.io import decode_jpeg

from benchmarks import image_peers
from benchmarks.compare import compare
from benchmarks.image_work import afresh, forked, loaded, prepare, sharded
from benchmarks.photo_set import class_folders, photos
from trainlane.data.order import permutation
from trainlane.settings import load
from trainlane.workspace.files import flush

SHARDED, LOADED = 5000, 2048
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
            functools.partial(sharded, load("imagenet-resnet50", [f"data.source={source}"])),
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


def load_jpeg(scratch: Path) -> dict[str, Any]:
    samples = photos(LOADED + 10)
    peers = image_peers.Peers(scratch, samples[:LOADED], "jpg", BATCH)
    class_folders(scratch / "photos/val", samples[LOADED:], "jpg")
    (scratch / "photos/train").symlink_to(scratch / "folder")
    settings = load("imagenet-resnet50", [f"data.source={scratch / 'photos'}"])
    ways = image_peers.pipelines(
        lambda kit: [kit.RandomResizedCrop(224), kit.RandomHorizontalFlip()],
        lambda content: decode_jpeg(torch.frombuffer(bytearray(content), dtype=torch.uint8)),
        [0.485, 0.456, 0.406],
        [0.229, 0.224, 0.225],
    )
    share = functools.partial(loaded, settings, prepare(settings, scratch / "workspace"), BATCH, 1)
    return peers.compare("load-jpeg", lambda: sum(forked(share)), ways)
