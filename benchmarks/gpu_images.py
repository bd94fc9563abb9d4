"""ResNet-50 at 224 px from shrunk JPEGs, beside the same loop on synthetic data that never leaves the GPU."""

import contextlib
import functools
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks import turns
from benchmarks.compare import ROUNDS, compare
from benchmarks.flops import with_flops
from benchmarks.kit import ACCELERATOR, ON_GPU, row_name
from benchmarks.photo_set import CLASSES, class_folders, photos, tinted
from trainlane.node.torchrun import environment
from trainlane.settings import load
from trainlane.workspace import Workspace

_BATCH, _BATCHES, _TURN_STEPS = (256, 20, 80) if ON_GPU else (2, 10, 2)


def _rank_with_nvjpeg(attempt: Path, steps: int, pipe: Connection) -> None:
    from trainlane.tasks.image_classification import on_device

    decode = on_device.decode_crops

    def insisting(*arguments: Any) -> set[int]:
        if not (done := decode(*arguments)):
            raise RuntimeError("nvJPEG refused a batch, so the figure would be that of the host's decoder.")
        return done

    on_device.decode_crops = insisting
    turns.our_rank(attempt, steps, pipe)


def _contest(name: str, scratch: Path, contenders: dict[str, dict[str, str]]) -> dict[str, Any]:
    samples = _BATCH * _BATCHES
    count = samples * 6 // 5  # some are held out
    source = class_folders(scratch / "photos", photos(count) if ON_GPU else tinted(count, CLASSES), "jpg")
    options = {
        "data.source": str(source),
        "data.classes": list(map(str, range(CLASSES))),
        "data.image_size": 224 if ON_GPU else 32,
        "data.max_samples": samples,  # a short last batch would be tuned for anew
        "model.name": "resnet50" if ON_GPU else "resnet8",
        "train.batch_size": _BATCH,
        "train.global_batch_size": _BATCH,
        "train.compile": False,  # compiling for each contender would take more than the kit's time
        "train.learning_rate": 0.01,
        "train.max_steps": (ROUNDS + 2) * _TURN_STEPS,
        "train.eval_epochs": 0,
        "train.save_epochs": 0,
        "cluster.accelerator": ACCELERATOR,
    }

    def work(turn: Callable[[], int]) -> int:
        turn()
        return _TURN_STEPS * _BATCH

    with contextlib.ExitStack() as stack:
        works, attempts = {}, {}
        for who, changes in contenders.items():
            settings = load("imagenet-resnet50", [], options | changes)
            attempt = attempts[who] = turns.new_attempt(Workspace.at(scratch / "workspace"), who, settings)
            rank = _rank_with_nvjpeg if settings.data.decoder == "gpu" else turns.our_rank
            train = functools.partial(rank, attempt.path, _TURN_STEPS)
            turn = stack.enter_context(turns.started(who, train, environment(settings.cluster)))
            works[who] = functools.partial(work, turn)
        return with_flops(compare(row_name(name), works.pop("ours"), works), attempts["ours"], _BATCH)


def resnet50(scratch: Path) -> dict[str, Any]:
    contenders = {"ours": {"data.max_side": "400"}, "synthetic data": {"data.source": "synthetic"}}
    return _contest("gpu-resnet50", scratch, contenders)


def nvjpeg(scratch: Path) -> dict[str, Any]:
    return _contest("gpu-nvjpeg", scratch, {"ours": {"data.decoder": "gpu"}, "decoding on the host": {}})
