"""Reads the tensors of a weights file, whatever it wraps them in. Nothing in the file is run."""

import pickle
import re
import zipfile
from argparse import Namespace
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from trainlane.errors import InputError

_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_MAPPINGS = re.compile(r"dict$|CfgNode$|Munch$", re.IGNORECASE)
_OF_MODULES = ("_parameters", "_buffers", "_modules")
_MAX_DEPTH = 32
_UNREADABLE = (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, zipfile.BadZipFile)


class _Inert:
    """Takes the place of a class or function that the file names. It only keeps what a pickled module holds."""

    parts: Any = None

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            self.parts = {key: part for kind in _OF_MODULES for key, part in dict(state.get(kind) or {}).items()}
            for key in state.get("_non_persistent_buffers_set") or ():
                self.parts.pop(key, None)


class _InertMapping:
    def __new__(cls, *_: object) -> Any:
        return OrderedDict()  # the restricted unpickler fills no other kind


def _unpickled(path: Path) -> object:
    """By torch's restricted unpickler, so options, schedulers and the like must be given a harmless stand-in."""
    allowed: list[Any] = [Namespace]
    if is_zip := zipfile.is_zipfile(path):
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        allowed = [(type(name, (_InertMapping if _MAPPINGS.search(name) else _Inert,), {}), name) for name in names]
    with torch.serialization.safe_globals(allowed):
        return torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)


def _flattened(value: object, above: tuple[str, ...], seen: frozenset[int]) -> Iterator[tuple[str, Tensor]]:
    inside = value.parts if isinstance(value, _Inert) else value
    if isinstance(value, Tensor):
        yield _WRAPPERS.sub("", ".".join(above)), value
    elif isinstance(inside, dict | list | tuple) and id(value) not in seen and len(above) < _MAX_DEPTH:
        for key, item in inside.items() if isinstance(inside, dict) else enumerate(inside):
            yield from _flattened(item, (*above, str(key)), seen | {id(value)})


def read(path: Path) -> dict[str, Tensor]:
    """Each tensor, under the keys that lead to it joined by dots."""
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} holds no weights, only Git LFS's pointer to them. Run `git lfs pull`.")
    try:
        found = dict(_flattened(load_file(path) if start[8:9] == b"{" else _unpickled(path), (), frozenset()))
    except (*_UNREADABLE, AttributeError, LookupError, TypeError, ValueError, OSError):
        raise InputError(
            f"{path} holds no weights that can be read safely: it is damaged, or in another format. "
            "Give a safetensors file, or one written by torch.save(model.state_dict(), FILE)."
        ) from None
    if not found:
        raise InputError(f"{path} holds no weights. Give a safetensors file, or a state dict of plain tensors.")
    return found
