"""Image models that another library builds, loads and saves."""

import contextlib
import pkgutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor, nn

from trainlane.errors import InputError, explain
from trainlane.tasks.image_classification.library_files import library_of
from trainlane.tasks.image_classification.pretraining import Pretraining
from trainlane.tasks.image_classification.transforms import Preprocessing


class Library(Protocol):
    """A module with these functions is one. Each `folder` holds a model in the library's own form."""

    def pretraining(self, folder: Path) -> Pretraining: ...

    def create(
        self, folder: Path, classes: Sequence[str], size: tuple[int, int], *, with_weights: bool
    ) -> tuple[nn.Module, list[str]]:
        """The model with a head for these classes, and the names of the modules that make up that head."""

    def save(self, model: nn.Module, base: Path, classes: Sequence[str], steps: Preprocessing, folder: Path) -> None:
        """So that the library alone loads it, and prepares images as `steps` do."""

    def load(self, folder: Path) -> nn.Module: ...


def of(folder: Path) -> Library:
    library: Library = pkgutil.resolve_name(f"{__package__}.{library_of(folder)}_models")
    return library


def logits(output: Any) -> Tensor:
    """transformers wraps them."""
    return output if isinstance(output, Tensor) else output.logits


@contextlib.contextmanager
def loading(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # safetensors, pickle and each library have their own
        if explain(error) or "memory" in f"{error!r}".lower():
            raise
        raise InputError(f"The model in {folder} cannot be loaded ({error!s:.300}). Check model.name.") from None
