"""Paths that start with pvc://."""

import os
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from trainlane.errors import InputError
from trainlane.workspace.layout import MOUNT, ON_PVC

VARIABLE = "TRAINLANE_ADDRESS"  # in the pod: the workspace as the user named it


@dataclass(frozen=True)
class Address:
    claim: str
    path: str  # within it, and empty for its root

    def __str__(self) -> str:
        return f"pvc://{self.claim}/{self.path}".rstrip("/")

    @property
    def in_pod(self) -> str:
        return str(PurePosixPath(MOUNT, self.path))


def parse(text: str | Path) -> Address | None:
    """None for a path of this machine."""
    if not (match := ON_PVC.match(str(text))):
        return None
    claim, *parts = (part for part in [*str(text)[match.end() :].split("/")] if part != ".")
    if not re.fullmatch(r"[a-z0-9][-a-z0-9.]*", claim) or ".." in parts:
        raise InputError(f"'{text}' should be pvc://CLAIM/PATH, with a PVC's name and a path within it.")
    return Address(claim, "/".join(filter(None, parts)))


def shown(text: str | Path) -> str:
    return str(parse(text) or text)


def cluster_settings() -> dict[str, str]:
    """Where the workspace is, for a command that runs in the pod."""
    found = parse(os.environ.get(VARIABLE, ""))
    return {"cluster.volume": found.claim, "cluster.volume_path": found.path} if found else {}
