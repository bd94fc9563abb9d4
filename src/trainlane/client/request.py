"""A recipe and overrides as callers give them, and errors as callers should get them."""

import contextlib
import importlib.util
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from trainlane.client.display import shown_on_stderr
from trainlane.errors import explain, needs_whole_install
from trainlane.settings import Settings, load
from trainlane.settings.text import split_overrides
from trainlane.workspace.files import group_writable

Recipe = str | Path
Overrides = Mapping[str, Any] | Iterable[str] | str


def override_items(overrides: Overrides) -> list[str]:
    """Overrides as `key=value` items, from a mapping, a list of such items, or a form's text."""
    if isinstance(overrides, str):
        return list(split_overrides(overrides))
    if isinstance(overrides, Mapping):
        return [f"{key}={json.dumps(value, default=str, ensure_ascii=False)}" for key, value in overrides.items()]
    return list(overrides)


def settings_of(recipe: Recipe, overrides: Overrides, folders: Sequence[Path] = (Path(),)) -> Settings:
    with shown_on_stderr():  # standard output may be a manifest
        return load(str(recipe), override_items(overrides), folders=folders)


def require_torch(settings: Settings) -> None:
    """Where the ranks would be processes of this installation."""
    if settings.cluster.launcher in ("auto", "local") and not importlib.util.find_spec("torch"):
        raise needs_whole_install("torch")


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Raise a full disk or a missing permission as our own error."""
    try:
        yield
    except OSError as error:
        raise explain(error) or error from None


@contextlib.contextmanager
def in_workspace() -> Iterator[None]:
    """For a call that writes into the workspace."""
    with explained(), group_writable():
        yield
