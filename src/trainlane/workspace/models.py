"""Published models. Each name has numbered versions, and a link `current` to the one that should be served."""

import contextlib
import re
import secrets
import time
from collections.abc import Iterator
from typing import Any

from trainlane.workspace.files import exclusive, flush
from trainlane.workspace.layout import Workspace
from trainlane.workspace.records import Record, Verdict

PROVENANCE = "provenance.json"


class Provenance(Record):
    """Where a version came from. Paths are relative to the workspace."""

    run: str
    time: float
    trainlane: str
    replaces: str | None  # the version that was current before
    files: dict[str, str]  # the SHA-256 of each file that the run exported
    settings: dict[str, Any]
    steps: int
    dataset: str
    dataset_digest: str
    classes: list[str]
    base_model: str
    base_model_digest: str
    evaluation: dict[str, float]
    verdict: Verdict


class ModelFolder:
    def __init__(self, workspace: Workspace, name: str) -> None:
        self.name = name
        self.path = workspace.models / name
        self.current = self.path / "current"
        self._history = self.path / "history.log"

    @classmethod
    def all_in(cls, workspace: Workspace) -> list["ModelFolder"]:
        names = {path.parent.parent.name for path in workspace.models.glob(f"*/v[0-9]*/{PROVENANCE}")}
        return [cls(workspace, name) for name in sorted(names)]

    def versions(self) -> list[str]:
        """The oldest first."""
        names = (path.name for path in self.path.glob("v*") if re.fullmatch(r"v\d+", path.name))
        return sorted(names, key=lambda name: int(name[1:]))

    def next_version(self) -> str:
        return f"v{max((int(name[1:]) for name in self.versions()), default=0) + 1:04}"

    def current_version(self) -> str | None:
        return self.current.readlink().name if self.current.is_symlink() else None

    def provenance(self, version: str) -> Provenance:
        return Provenance.load(self.path / version / PROVENANCE)

    def point_at(self, version: str) -> None:
        """A reader sees the old link or the new. It is relative, so it holds wherever the workspace is mounted."""
        link = self.path / f".current.{secrets.token_hex(4)}"
        link.symlink_to(version)
        link.replace(self.current)
        with self._history.open("a") as history:
            print(time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()), version, file=history)
        flush(self.path)

    def has_been_current(self, version: str) -> bool:
        return version == self.current_version() or (
            self._history.exists() and version in self._history.read_text().split()
        )

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """From judging to publishing, nobody else may move `current`."""
        with exclusive(self.path, f"publishing {self.name}"):
            yield
