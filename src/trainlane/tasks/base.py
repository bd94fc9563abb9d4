"""The protocol between the one training loop and a kind of model."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from trainlane.data.shards.format import Manifest
from trainlane.data.shards.reader import Samples, SplitReader
from trainlane.evaluation.predictions import Row
from trainlane.settings import Settings
from trainlane.workspace import RunFolder

Batch = dict[str, Tensor]  # it is moved to the device, except for names that start with `cpu_`
Seeds = NDArray[np.uint64]
Heartbeat = Callable[[int, int], None]  # called as long work goes on, with the parts that are done and their total

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Context:
    settings: Settings
    manifest: Manifest
    base_model: Path | None  # the starting weights, already downloaded
    device: torch.device = _CPU
    dtype: torch.dtype = torch.float32  # of the arithmetic
    classes: tuple[str, ...] = ()  # of a model that is to be loaded, where they are not the data's
    run: RunFolder | None = None
    trained_details: dict[str, Any] | None = None  # of the dataset that a model to be loaded was trained on
    report_progress: Callable[[], None] = lambda: None  # to be called often in long work, which is otherwise a hang
    adapter: Path | None = None  # to continue from
    dataset: Path | None = None  # the manifest's folder
    may_defer: bool = False  # models go to `Parallel` before any use, so their weights may be `deferred` ones


class Trainer(Protocol):
    unit: str  # what the loss is counted in

    def __init__(self, context: Context) -> None: ...

    def build(self) -> nn.Module:
        """The model at step 0. The random state is the same on every rank."""

    def collate(self, samples: Samples, seeds: Seeds | None) -> Batch:
        """Decode a batch, on a loader thread. `seeds`, one for each sample, is all the randomness that it
        may use, and is None in evaluation."""

    def loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor | int]:
        """The loss as a sum, and the number of terms in it. The loop divides by the count of all ranks."""

    def measure(self, model: nn.Module, batch: Batch) -> list[Row]:
        """A prediction for each sample, with the fields that `evaluation.metrics` reads. A trainer with the attribute
        `measures_whole_batches` gives one row for the batch instead."""

    def summarize(self, rows: list[Row]) -> dict[str, Any]:
        """A split's metrics, `loss` and `samples` among them. Only rank 0 is asked."""

    def export(self, model: nn.Module, weights: Mapping[str, Tensor], folder: Path) -> None:
        """Write the model in a standard form. Only rank 0 is asked, and `weights` are whole tensors. Each
        is fetched when it is read, and takes memory only while the task keeps it."""

    def load(self, folder: Path) -> nn.Module:
        """Read what `export` wrote."""


class Predicting(Protocol):
    """What our own tasks add."""

    @staticmethod
    def predict(folder: Path, inputs: list[str], max_tokens: int) -> list[dict[str, Any]]:
        """Apply an exported model to inputs from the command line. The limit applies only to text."""


@runtime_checkable
class SupportsBaseline(Protocol):
    """What a task may add, to have its model evaluated beside the one that training started from."""

    def baseline(self) -> nn.Module: ...

    def unmerged(self, folder: Path) -> nn.Module | None:
        """The adapter on its base, where `load` gives the merged model that is published beside it."""


@runtime_checkable
class SupportsGeneration(Protocol):
    """What a task may add if its model writes text. Every rank calls both methods."""

    def answer(self, model: nn.Module, reader: SplitReader, heartbeat: Heartbeat) -> list[Row]:
        """This rank's share of the answers, each with its sample's `index`. The first few have an `example` to show.
        Without `eval.metrics`, only those are answered."""

    def lm_eval(self, model: nn.Module, heartbeat: Heartbeat) -> dict[str, float]:
        """The metrics of `eval.lm_eval`, on rank 0."""


@runtime_checkable
class SupportsLayout(Protocol):
    """What a task may add if its settings alone do not fix which weights it trains. Checkpoints keep the layout."""

    def layout(self) -> dict[str, Any]:
        """What `build` has decided, as JSON values."""

    def set_layout(self, layout: dict[str, Any]) -> None:
        """Called before `build` when a run continues. Checkpoints of version 0.1 have an empty one."""


@runtime_checkable
class SupportsBulkCollate(Protocol):
    """What a task may add if each tensor of its batches has a row for each sample, whatever the others are."""

    collates_at_once: int  # samples. Tiny ones cost less than the calls for a batch, so several batches share those


@runtime_checkable
class SupportsMixing(Protocol):
    """What a task may add to blend samples. A micro-batch's `partners` then have, for each of its own samples, the row
    of another. Any further rows are only there as partners."""

    mixes_samples: bool


@runtime_checkable
class SupportsPrecompute(Protocol):
    """What a task may add if it needs values of each sample that training never changes. They are computed once, with
    the model as `build` gave it, and `collate` then finds them in `samples.precomputed`."""

    precomputed_name: str  # in words
    precomputed_width: int  # values for each sample, known after `build`. With 0, nothing is precomputed

    def precompute(self, model: nn.Module, batch: Batch) -> Tensor:
        """A row for each sample."""


@runtime_checkable
class SupportsReference(SupportsPrecompute, Protocol):
    """What a task may add if it measures a model against another one's precomputed values."""

    def reference(self, folder: Path) -> nn.Module:
        """The model that the export in this folder started from."""


@runtime_checkable
class SupportsFlops(Protocol):
    """What a task may add if the work of a batch is not in proportion to its samples."""

    def flops(self, model: nn.Module) -> Callable[[Batch], float]:
        """A function for a batch's model FLOPs, forwards and backwards. It is called on a loader thread."""


@runtime_checkable
class LogCallback(Protocol):
    """What a task may add, to hear on rank 0 of each row of metrics.jsonl. An epoch's last step always has one."""

    def on_log(self, model: nn.Module, row: dict[str, Any]) -> None: ...


class PlainBatches(Protocol):
    """Batches as users' own tasks and scripts get them."""

    shape: tuple[int, ...]  # of one sample

    def collate(self, samples: Samples, seeds: Seeds | None) -> Batch: ...

    def finish(self, batch: Batch) -> Batch:
        """The part that is done on the device."""


def plain_batches(context: Context) -> PlainBatches:
    batches: PlainBatches = pkgutil.resolve_name(context.settings.spec.plain_batches)(context)
    return batches
