"""Reads models from the cache that the hub's client keeps under `HF_HOME`."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from trainlane.data.sources.local import walk
from trainlane.errors import InputError
from trainlane.workspace.files import sha256_of


@dataclass(frozen=True)
class CachedFile:
    path: str  # within the repository
    size: int
    blob: Path

    def copy_into(self, folder: Path) -> int:
        (folder / self.path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(self.blob, folder / self.path)
        # A large file's blob is named by its SHA-256.
        if re.fullmatch("[0-9a-f]{64}", self.blob.name) and sha256_of(folder / self.path) != self.blob.name:
            raise InputError(f"{self.blob}, the cached {self.path}, is damaged. Remove it, and download it again.")
        return self.size


def _folder(name: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")


def commit(name: str, revision: str) -> str:
    """What the revision stood for when it was cached. Empty if it never was."""
    reference = _folder(name) / "refs" / (revision or "main")
    found = reference.read_text(errors="replace").strip() if reference.is_file() else ""
    return found if re.fullmatch("[0-9a-f]{40}", found) else ""


def snapshot_of(name: str, commit: str) -> Path:
    return _folder(name) / "snapshots" / commit


def files(name: str, commit: str) -> list[CachedFile]:
    snapshot = snapshot_of(name, commit)
    paths = map(Path, walk(str(snapshot), dead_links=True)) if snapshot.is_dir() else ()
    return [
        CachedFile(str(path.relative_to(snapshot)), path.stat().st_size, path.resolve())
        for path in paths
        if path.is_file()
    ]
