"""The workspace's datasets: each is written once, under a key made of all that determines its bytes."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from trainlane import console
from trainlane.data.shards.format import DAMAGED, MANIFEST, Manifest
from trainlane.data.shards.reader import check_sizes
from trainlane.workspace import Workspace
from trainlane.workspace.files import exclusive, staged


@dataclass(frozen=True)
class Dataset:
    path: Path
    manifest: Manifest
    reused: bool


def publish(workspace: Workspace, key: str, write: Callable[[Path], Manifest]) -> Dataset:
    """Reuse the dataset of this key, or have `write` fill a folder with it."""
    target = workspace.datasets / key
    with exclusive(target, "sharding the same data"):
        manifest = Manifest.peek(target / MANIFEST)
        if manifest and (target / DAMAGED).exists():
            console.warn(
                f"writing the dataset again, because {(target / DAMAGED).read_text(errors='replace').strip()[:300]}"
            )
        elif manifest:
            check_sizes(target, manifest)
            os.utime(target)  # `clean` goes by this
            return Dataset(target, manifest, reused=True)
        with staged(target, lambda name: name == DAMAGED) as staging:
            manifest = write(staging)
            manifest.save(staging / MANIFEST)
    return Dataset(target, manifest, reused=False)
