"""What the settings, the steps, the gate and the report need to know of a task. None of it needs torch."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol, runtime_checkable

if TYPE_CHECKING:  # the settings import this module
    from trainlane.data.shards.format import Manifest
    from trainlane.data.sources import Source
    from trainlane.settings import Settings
    from trainlane.workspace import Workspace

Modality = Literal["images", "text", "files"]


class DatasetWriter(Protocol):
    def key(self) -> str:
        """A hash of all that determines the dataset's bytes, as it is now."""

    def write(self, into: Path) -> Manifest:
        """Fill an empty folder with the shards."""


@runtime_checkable
class SupportsEarlierKeys(Protocol):
    """What a writer adds if it reads some sources otherwise than a release did, so that its runs can continue."""

    def earlier_keys(self) -> Iterable[str]:
        """The keys that a release may have given to the same source and settings."""


@runtime_checkable
class SupportsReview(Protocol):
    """What a writer may add, to warn of settings that would defeat training on its dataset, new or reused."""

    def review(self, folder: Path, manifest: Manifest) -> None: ...


class Preparation(Protocol):
    """A task's part in the steps before training. A module with these functions is one."""

    def locate(self, settings: Settings, workspace: Workspace, folders: Sequence[Path]) -> Settings:
        """Find the model's local files in `folders`, and name them so that every step finds the same."""

    def check_model(self, settings: Settings, workspace: Workspace | None) -> Settings:
        """Refuse a model that cannot be trained, and pin its version. Without a workspace, fetch nothing."""

    def download_model(self, settings: Settings, workspace: Workspace) -> Source | None:
        """The starting weights, if there are any."""

    def dataset(
        self,
        source: Source,
        model: Path,
        settings: Settings,
        workspace: Workspace,
        eval_source: Source | None = None,
        *,
        evaluation_only: bool = False,
    ) -> DatasetWriter:
        """`model` is where the starting weights lie. With `evaluation_only`, the dataset has no training split."""


class Sizing(Protocol):
    """A task's part in an estimate, as far as it needs no torch. A module with these functions is one."""

    def configuration(
        self, settings: Settings, workspace: Workspace, folders: Sequence[Path], *, may_fetch: bool
    ) -> Path | None:
        """The folder that describes the model. None only where it is not at hand, and may not be fetched."""

    def host_bytes_at_most(self, settings: Settings, folder: Path | None) -> int | None:
        """A generous bound on what the model takes of the host in one rank. None where only an estimate can tell."""

    def shard_bytes(self, source_bytes: int) -> int: ...


@dataclass(frozen=True)
class Served:
    """An exported model, as a model server and a registry take it."""

    format: str
    subfolder: str = ""
    is_adapter: bool = False
    arguments: Sequence[str] = ()  # for the server
    obstacle: str = ""  # why no stock server takes it, and what to do
    caveat: str = ""


@dataclass(frozen=True)
class TaskSpec:
    """Code is named rather than imported, so that checking a recipe stays quick and needs no torch.

    Attributes:
        modality: The kind of data. It decides which settings apply, and tasks of one modality share datasets.
        trainer: The `module:Class` that the ranks train, a `base.Trainer` or a `trainlane.api.Task`.
        preparation_module: The module that is this task's `Preparation`.
        plain_batches: The `module:Class` that gives a user's own code batches of this modality.
        sizing_module: The module that is this task's `Sizing`. Empty if the task cannot be estimated.
        footprint: The `module:function` from the settings, that module's folder, a micro-batch's size and the type of
            the arithmetic to a `footprint.Footprint`.
        metrics: What the evaluation reports, the main one first, and which way is better. Empty if only the code knows.
        defaults: Given the settings so far under dotted keys, the defaults that replace the schema's.
        has_base_model: Whether `model.name` is a model that is downloaded, and without which the result means nothing.
        can_predict: Whether the trainer has `predict`.
        loss_terms: The most terms that one sample adds to the loss.
        card_metadata: The model card's front matter.
        served: The `module:function` from an export's folder to a `Served`. Empty if only the code knows its files.
        verifier: The `module:function` that holds a server's answers to the model's.
    """

    modality: Modality
    trainer: str
    preparation_module: str
    plain_batches: str
    sizing_module: str = ""
    footprint: str = ""
    metrics: Mapping[str, Literal["higher", "lower"]] = field(default_factory=dict)
    defaults: Callable[[Mapping[str, Any]], dict[str, Any]] = lambda given: {}
    has_base_model: bool = False
    can_predict: bool = False
    loss_terms: Callable[[Settings], int] = lambda settings: 1
    card_metadata: Callable[[Settings], dict[str, Any]] = lambda settings: {}
    served: str = ""
    verifier: str = ""

    @property
    def preparation(self) -> Preparation:
        module: Preparation = pkgutil.resolve_name(self.preparation_module)
        return module

    @property
    def sizing(self) -> Sizing:
        module: Sizing = pkgutil.resolve_name(self.sizing_module)
        return module
