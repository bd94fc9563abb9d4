"""Image classification with the outputs of the script that `trainlane.compat.resnet` replaces."""

import contextlib
import time
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor, nn

from trainlane import console
from trainlane.tasks.base import Batch, Context
from trainlane.tasks.image_classification.task import ImageClassification

_COLUMNS = (
    "epoch,batch,samples,percent_done,loss,seconds,learning_rate,accuracy,"
    "gpu_use_percent,gpu_memory_mb,cpu_use_percent,cpu_memory_mb"
)


class Classic(ImageClassification):
    """Prints CSV rows, and writes model_epoch_N.pth to the OUTPUT_DIR of `cluster.env`."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._settings, self._device = context.settings, context.device
        self._splits = context.manifest.splits
        self._began: float | None = None
        self._is_first = True
        self._logits = self._right = torch.zeros((), device=context.device)
        self._seen = 0
        psutil.cpu_percent()  # each later call gives the mean since the one before

    def build(self) -> nn.Module:
        model = super().build()
        model.register_forward_hook(lambda _, inputs, logits: setattr(self, "_logits", logits.detach()))
        return model

    def loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, int]:
        loss, count = super().loss(model, batch)
        if self._began is None:  # the loop's first pass counts for nothing
            self._began = time.monotonic()
        else:
            self._right, self._seen = (
                self._right + (self._logits.argmax(1) == batch["labels"]).sum(),
                self._seen + count,
            )
        return loss, count

    def on_log(self, model: nn.Module, row: dict[str, Any]) -> None:
        train, per_epoch = self._settings.train, round(row["step"] / row["epoch"])
        epoch, step = divmod(row["step"] - 1, per_epoch)
        total = self._splits["train"].samples
        samples = min((step + 1) * train.global_batch(self._settings.cluster.world_size), total)
        cells = (
            *(epoch, (step + 1) * train.accumulation_steps, samples, f"{100 * samples / total:.1f}"),
            *(f"{row['loss']:.4f}", f"{time.monotonic() - (self._began or 0):.1f}", f"{row['learning_rate']:.6g}"),
            *(f"{self._right.item() / max(self._seen, 1):.4f}", *self._gpu()),
            *(f"{psutil.cpu_percent():.0f}", row["memory_bytes"] // 10**6),
        )
        console.write((f"{_COLUMNS}\n" if self._is_first else "") + ",".join(map(str, cells)) + "\n")
        self._is_first, self._right, self._seen = False, self._right * 0, 0
        if step + 1 == per_epoch and train.save_epochs:
            _save(model, Path(self._settings.cluster.env["OUTPUT_DIR"], f"model_epoch_{epoch}.pth"))

    def _gpu(self) -> tuple[object, object]:
        """Blank where it cannot be measured."""
        if self._device.type != "cuda":
            return "", ""
        use: object = ""
        with contextlib.suppress(Exception):  # the vendor's library may be missing, or refuse
            use = torch.cuda.utilization(self._device)
        return use, torch.cuda.memory_reserved(self._device) // 10**6


def _save(model: nn.Module, path: Path) -> None:
    partial = path.with_name(f".{path.name}.partial")
    torch.save({name: tensor.cpu().contiguous() for name, tensor in model.state_dict().items()}, partial)
    partial.replace(path)
