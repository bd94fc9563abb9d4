"""Each short cut beside the general path, on the work of the row that it serves. One that gains under 10% should go.

The rates are images or tokens for each second of CPU time, that of worker processes included.
"""

import functools
import resource
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from benchmarks.compare import compare
from benchmarks.image_work import FASHION_MNIST, sharded
from benchmarks.photo_set import class_folders, photos
from trainlane import host
from trainlane.data import parallel
from trainlane.data.images import jpeg, sharding
from trainlane.data.shards.writer import Members, Packed, pack
from trainlane.data.text.sample import IGNORED
from trainlane.settings import load
from trainlane.tasks.causal_lm import attention, linear, models
from trainlane.tasks.causal_lm.documents import Documents, collate
from trainlane.tasks.causal_lm.network import Network
from trainlane.workspace import Workspace


def _cpu_seconds() -> float:
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


def _contest(name: str, work: Callable[[], int], without: AbstractContextManager[Any]) -> dict[str, Any]:
    def timed(patch: AbstractContextManager[Any]) -> tuple[int, float]:
        began = _cpu_seconds()
        with patch:
            return work(), _cpu_seconds() - began

    return compare(name, lambda: timed(nullcontext()), {"the general path": lambda: timed(without)}, rounds=9)


def _pack_one_by_one(first: int, extension: str, prefix: bytes, contents: Any, labels: Any) -> Packed:
    images = Members([extension] * len(labels), [prefix + row.tobytes() for row in contents])
    return pack(first, [images, Members(["cls"] * len(labels), [b"%d" % label for label in labels.tolist()])], labels)


def _through_pipes(function: Any, items: Any, workers: int, size: int) -> Any:
    return parallel.ordered_map(function, items, workers, processes=True)


def _images(scratch: Path) -> list[dict[str, Any]]:
    torch.set_num_threads(1)
    small = load("fashion-mnist", [f"data.source={FASHION_MNIST}", "data.augment=crop-flip"])
    source = class_folders(scratch / "photos", photos(500) * 4, "jpg")
    large = load("imagenet-resnet50", [f"data.source={source}"])

    def shard(settings: Any) -> int:
        shutil.rmtree(scratch / "out", ignore_errors=True)
        return sharded(settings, scratch / "out")

    shard_small, shard_jpeg = (functools.partial(shard, settings) for settings in (small, large))
    decode = jpeg.decode
    decoding = mock.patch.object(jpeg, "is_whole", lambda content, head: decode(content, head, 3, shrink=8) is not None)
    return [
        _contest("pack_rows", shard_small, mock.patch.object(sharding, "pack_rows", _pack_one_by_one)),
        _contest("shared memory", shard_jpeg, mock.patch.object(sharding, "borrowed_map", _through_pipes)),
        _contest("JPEG check", shard_jpeg, decoding),
    ]


def _lora(scratch: Path) -> list[dict[str, Any]]:
    """A forward and a backward pass of SmolLM2-135M over three documents of GSM8K's usual length."""
    torch.set_num_threads(host.cpu_count())
    recipe, positions = load("lora"), np.tile(np.arange(170), 3)
    folder = recipe.spec.preparation.download_model(recipe, Workspace.at(scratch)).path
    ids = np.random.default_rng(0).integers(1000, 20_000, len(positions))
    documents = Documents.of(collate(np.stack([ids, np.where(positions > 60, ids, IGNORED), positions])))

    def step(network: Network, dtype: torch.dtype) -> int:
        network._set_fused(True)
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            loss = network(documents)
        loss.backward()
        return len(ids)

    def work(dtype: torch.dtype) -> Callable[[], int]:
        model = models.with_adapters(models.load(folder, trusted=False).to(dtype), recipe.lora)
        made = functools.partial(step, Network(model, 512).train(), dtype)
        made()
        return made

    fp32, bf16, forward_for = work(torch.float32), work(torch.bfloat16), linear.forward_for
    stock = mock.patch.object(linear, "forward_for", lambda layer: forward_for(layer) and type(layer).forward)
    return [
        _contest("LoRA, fp32", fp32, stock),
        _contest("LoRA, bf16", bf16, stock),
        _contest("attention", bf16, mock.patch.object(attention, "_SHORT", 0)),
    ]


def tricks(scratch: Path) -> dict[str, Any]:
    rows = _images(scratch) + _lora(scratch)
    return rows[0] | {"also": rows[1:]}
