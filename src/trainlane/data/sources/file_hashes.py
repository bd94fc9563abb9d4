"""Keeps what taking a folder's digest found out about each file, so that splitting need not read it again."""

import os
import zipfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from trainlane.workspace import Workspace
from trainlane.workspace.files import key_of

HEAD = 3
# The hash of its path, the low half of its XXH3-128, and its first bytes.
ROW = np.dtype([("name", "<u8"), ("hash", "<u8"), ("head", f"S{HEAD}")])


def name_of(file: str) -> int:
    return xxh3_64_intdigest(os.fsencode(file))


def _path(folder: Path, workspace: Workspace) -> Path:
    return workspace.downloads / ".seen" / f"{key_of('files', str(folder))}.npz"


def save(folder: Path, digest: str, rows: NDArray[np.void], workspace: Workspace) -> None:
    path = _path(folder, workspace)
    path.unlink(missing_ok=True)  # it may be another user's
    np.savez(path, digest=digest, rows=rows[np.argsort(rows["name"])])


def find(folder: Path, digest: str, files: Iterable[str], workspace: Workspace) -> NDArray[np.void]:
    """A row for each file, as of that digest of the folder. It is all zeros where nothing is known."""
    names = np.fromiter(map(name_of, files), np.uint64)
    found = np.zeros(len(names), ROW)
    try:
        with _path(folder, workspace).open("rb") as file, np.load(file) as kept:
            rows = kept["rows"] if kept["digest"] == digest else found[:0]
    except (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile):  # the zip's checksums find any damage
        return found
    if len(rows):
        rows = rows[np.searchsorted(rows["name"], names) % len(rows)]
        np.copyto(found, rows, where=rows["name"] == names)
    return found
