"""ResNet-50 at 224 px from JPEG shards, beside the same pipeline on synthetic data that never leaves the GPU."""

import functools
from pathlib import Path
from typing import Any

import torch

from benchmarks.compare import compare, rate
from benchmarks.image_work import class_folders, trained
from benchmarks.photo_set import CLASSES, photos


def resnet50(scratch: Path) -> dict[str, Any]:
    """Without a GPU it runs in a tiny form, which shows only that it runs."""
    has_gpu = torch.cuda.is_available()
    images, batch, untimed, steps = (10_000, 256, 30, 230) if has_gpu else (40, 2, 1, 3)
    options = {
        "data.source": class_folders(scratch / "photos", photos(images), "jpg"),
        "data.classes": list(map(str, range(CLASSES))),
        "data.image_size": 224 if has_gpu else 32,
        "train.batch_size": batch,
        "train.global_batch_size": batch,
        "train.learning_rate": 0.01,
        "train.max_steps": steps,
        "train.log_steps": untimed,
        "data.max_samples": images * 9 // 10 // batch * batch,  # a short last batch would be tuned for anew
        "cluster.nodes": 1,
        "cluster.procs_per_node": 1,
    }

    def run(changes: dict[str, str]) -> tuple[int, float]:
        return trained("imagenet-resnet50", options | changes, scratch / "workspace", untimed)

    decoders = {name: functools.partial(run, {"data.decoder": name}) for name in ("cpu", "gpu")}
    decoder = "cpu"
    if has_gpu and torch.version.cuda:
        rates = {name: rate(work) for name, work in decoders.items()}
        print("; ".join(f"data.decoder={name}: {value:,.0f}/s" for name, value in rates.items()))
        decoder = max(rates, key=rates.__getitem__)
    synthetic = {"synthetic data": functools.partial(run, {"data.source": "synthetic"})}
    name = "gpu-resnet50" if has_gpu else "gpu-resnet50 (tiny, on a CPU)"
    return compare(name, decoders[decoder], synthetic) | {"decoder": decoder}
