"""The small class that users derive their tasks from, and its fit to the loop's wider protocol."""

import abc
import dataclasses
import importlib
import math
import os
import random
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from trainlane import console
from trainlane.data.shards.reader import Samples
from trainlane.errors import InputError
from trainlane.evaluation import metrics
from trainlane.evaluation.classes import told_apart
from trainlane.evaluation.predictions import Row
from trainlane.settings import Settings
from trainlane.tasks import base
from trainlane.tasks.base import Batch, Context, Seeds
from trainlane.tasks.norms import batch_norms, statistics_for

_SIZE = "cpu_samples"


class Task(abc.ABC):
    """A model and its loss. The attributes are set before any method is called."""

    settings: Settings
    classes: list[str]
    shape: tuple[int, ...]  # of one sample: (channels, height, width), or (tokens,) at most
    base_model: Path | None  # what `model.weights` names, or for text the folder of `model.name`

    @abc.abstractmethod
    def build(self) -> nn.Module:
        """Return the model at step 0. The random state is the same on every rank."""

    @abc.abstractmethod
    def score(self, model: nn.Module, batch: Batch) -> Mapping[str, Tensor | float]:
        """Compute the loss and the metrics of a batch, in training and in evaluation.

        Args:
            model: What `build` or `load` returned, wrapped for DDP or FSDP.
            batch: Tensors by name, on the device.

        Returns:
            Sums over the batch: `loss`, the `count` of its terms, and any metrics. Each is divided by the count.
        """

    def export(self, weights: dict[str, Tensor], folder: Path) -> None:
        """Write the trained model. It is called on rank 0 only.

        Args:
            weights: The whole state dict, gathered from all ranks.
            folder: Where to write. Its contents are evaluated and published.
        """
        copies = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in weights.items()}
        save_file(copies, folder / "model.safetensors")  # which refuses tied weights

    def load(self, folder: Path) -> nn.Module:
        """Return the model that `export` wrote to `folder`."""
        model = self.build()
        model.load_state_dict(load_file(folder / "model.safetensors"))
        return model


class Adapted:
    unit = "samples"
    measures_whole_batches = True
    own: ClassVar[type[Task]]

    def __init__(self, context: Context) -> None:
        self._name = context.settings.task
        if missing := sorted(self.own.__abstractmethods__):
            raise InputError(f"The task {self._name} needs to define {' and '.join(missing)}.")
        self._batches, self._task = base.plain_batches(context), self.own()
        self._task.settings, self._task.classes = context.settings, list(context.classes or context.manifest.classes)
        # A sample of a class that the model does not know gets any label, as the gate leaves it out.
        numbers = {name: number for number, name in enumerate(told_apart(context.classes))}
        labels = [numbers.get(name, 0) for name in told_apart(context.manifest.classes)]
        self._labels = np.array(labels) if numbers else None
        self._task.shape, self._task.base_model = self._batches.shape, context.base_model

    def build(self) -> nn.Module:
        seed = self._task.settings.train.seed
        for seeded in (torch.manual_seed, random.seed, np.random.seed):  # so that `export` can build the same again
            seeded(seed % 2**32)
        model = self._task.build()
        if not isinstance(model, nn.Module):
            raise InputError(f"{self._name}.build should return a torch.nn.Module, not {type(model).__name__}.")
        settings = self._task.settings
        warning = settings.train.batch_norm_warning(settings.cluster.world_size)
        if warning and batch_norms(model) and os.environ.get("RANK") == "0":
            console.warn(warning)
        return model

    def collate(self, samples: Samples, seeds: Seeds | None) -> Batch:
        if self._labels is not None:
            samples = dataclasses.replace(samples, labels=self._labels[samples.labels])
        return self._batches.collate(samples, seeds) | {_SIZE: torch.tensor(len(samples))}

    def _score(self, model: nn.Module, batch: Batch) -> Mapping[str, Any]:
        with statistics_for(model, int(batch[_SIZE])):
            given = self._batches.finish({name: batch[name] for name in batch if name != _SIZE})
            sums = self._task.score(model, given)
        if not isinstance(sums, Mapping) or "count" not in sums or getattr(sums.get("loss"), "ndim", None) != 0:
            raise InputError(
                f"{self._name}.score should return a dict with 'loss', a tensor that holds the batch's sum, "
                "and 'count', the number of terms in that sum."
            )
        for name, value in sums.items():
            self._check_shape(name, tuple(np.shape(value)), int(batch[_SIZE]), sums["count"])
        return sums

    def _check_shape(self, name: str, shape: tuple[int, ...], samples: int, count: Tensor | float) -> None:
        """Values for each sample, or for each term, add up to the batch's sum. Those for each class, say, do not."""
        size = math.prod(shape)
        if size != 1 and shape[0] != samples and size != int(torch.as_tensor(count).sum()):
            raise InputError(
                f"{self._name}.score gave {size} values as '{name}' for a batch of {console.count(samples, 'sample')}. "
                f"A metric is one sum over the batch, so give each value a name of its own, such as {name}_0."
            )

    def loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor | int]:
        sums = self._score(model, batch)
        return sums["loss"], sums["count"]

    def measure(self, model: nn.Module, batch: Batch) -> list[Row]:
        sums = {name: torch.as_tensor(value).double().sum().item() for name, value in self._score(model, batch).items()}
        return [{"samples": int(batch[_SIZE]), "count": sums.pop("count"), "scores": sums}]

    def summarize(self, rows: list[Row]) -> dict[str, Any]:
        return {**metrics.values(rows), "samples": sum(row["samples"] for row in rows)}

    def export(self, model: nn.Module, weights: Mapping[str, Tensor], folder: Path) -> None:
        has_frozen = any(not parameter.requires_grad for parameter in model.parameters())
        self._task.export((self.build().state_dict() if has_frozen else {}) | dict(weights), folder)

    def load(self, folder: Path) -> nn.Module:
        return self._task.load(folder)


def trainer_class(name: str, code: Path | None = None) -> type[base.Trainer]:
    """The class that a spec names, in the loop's protocol. A user's module is looked for first in `code`."""
    module, _, attribute = name.partition(":")
    is_ours = module.startswith("trainlane.")
    if code and not is_ours:
        sys.path.insert(0, str(code))
    try:
        found = getattr(importlib.import_module(module), attribute, None)
    except ModuleNotFoundError as error:
        if is_ours:
            raise
        raise InputError(
            f"task: {name} needs the module {error.name}, which this node lacks. "
            "Install it in the image, or put it in the folder that train.code names."
        ) from None
    if isinstance(found, type) and issubclass(found, Task):
        return type(found.__name__, (Adapted,), {"own": found})
    if not (is_ours and isinstance(found, type)):
        raise InputError(f"task: {name} should be a class that derives from trainlane.api.Task.")
    return found
