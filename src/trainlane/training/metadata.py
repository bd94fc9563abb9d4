"""Keeps a checkpoint's metadata from running code."""

import dataclasses
import enum
import io
import pickle
from pathlib import Path
from typing import Any

import torch

from trainlane.errors import InputError


def _enum_member(kind: object, name: str) -> enum.Enum:
    """Stands in for `getattr`, through which early releases of Python 3.11 pickle an enum's member."""
    if not (isinstance(kind, enum.EnumType) and name in kind.__members__):
        raise InputError(f"A checkpoint's metadata asks for the attribute {name}, which Trainlane never writes there.")
    member: enum.Enum = kind[name]
    return member


class _MetadataOnly(pickle.Unpickler):
    """A checkpoint's metadata is a pickle, which could name any function to call."""

    _PACKAGE = "torch.distributed.checkpoint."
    _OTHERS = ("torch.Size", "torch.serialization._get_layout", "pathlib.PosixPath", "pathlib._local.PosixPath")

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("builtins", "getattr"):
            return _enum_member
        if module.startswith(self._PACKAGE) or module == "torch" or f"{module}.{name}" in self._OTHERS:
            found = super().find_class(module, name)
            is_record = isinstance(found, type) and found.__module__.startswith(self._PACKAGE)
            is_plain = is_record and (dataclasses.is_dataclass(found) or issubclass(found, enum.Enum))
            if is_plain or isinstance(found, torch.dtype) or f"{module}.{name}" in self._OTHERS:
                return found
        raise InputError(f"A checkpoint's metadata asks for {module}.{name}, which Trainlane never writes there.")


def check(path: Path) -> None:
    """Call it before torch reads the same file."""
    _MetadataOnly(io.BytesIO(path.read_bytes())).load()
