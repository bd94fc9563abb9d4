"""Published models. Each name has numbered versions, and a link `current` to the one that should be served."""

import contextlib
import re
import secrets
import time
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from pydantic import Field, field_validator

from trainlane import console
from trainlane.errors import InputError
from trainlane.workspace import digests
from trainlane.workspace.files import exclusive, flush, refresh
from trainlane.workspace.layout import Workspace
from trainlane.workspace.records import Record, Verdict

PROVENANCE = "provenance.json"
KEPT = "kept.json"

_VERSION = re.compile(r"v\d{1,9}", re.ASCII)
_HISTORY = "history.log"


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
    started_from: list[dict[str, str]] = Field(default_factory=list)  # adapters, the nearest first

    @field_validator("settings")
    @classmethod
    def _has_its_sections(cls, settings: dict[str, Any]) -> dict[str, Any]:
        if missing := {"task", "model", "lora", "train"} - settings.keys():
            raise ValueError(f"lack {min(missing)}")
        return settings


class Kept(Record):
    """Lists what later comparisons need of a version. It lies beside the version, as no server should get it."""

    files: dict[str, str]  # with their SHA-256
    unknown: list[str]  # the models, this one or those that it started from, whose training samples are not known


class ModelFolder:
    def __init__(self, workspace: Workspace, name: str) -> None:
        self.name, self.workspace = name, workspace
        self.path = workspace.models / name
        self.current = self.path / "current"
        self.registries = self.path / "registries.json"
        self._history = self.path / _HISTORY

    @classmethod
    def all_in(cls, workspace: Workspace) -> list["ModelFolder"]:
        return [folder for path in sorted(workspace.models.glob("*")) if (folder := cls(workspace, path.name)).exists()]

    def exists(self) -> bool:
        """Whether this is a published model, and not some other folder."""
        return any(self._history.exists() or (self.path / name / PROVENANCE).exists() for name in self.versions())

    def versions(self) -> list[str]:
        """The oldest first."""
        names = (path.name for path in self.path.glob("v*") if _VERSION.fullmatch(path.name) and path.is_dir())
        return sorted(names, key=lambda name: int(name[1:]))

    def history(self) -> list[str]:
        """The versions that have been current, the latest last."""
        text = self._history.read_text(errors="replace") if self._history.is_file() else ""
        return re.findall(r"Z (v\d{4,9})\n", text)

    def next_version(self) -> str:
        """A number is not used again, even when its version has been deleted."""
        return f"v{max((int(name[1:]) for name in (*self.versions(), *self.history())), default=0) + 1:04}"

    def current_version(self) -> str | None:
        """A copy of the workspace may have dropped the link, or followed it. Then the folder's other files tell."""
        refresh(self.path, 2)
        if self.current.is_symlink():
            return self.current.readlink().name
        with contextlib.suppress(InputError):
            if (copied := Provenance.peek(self.current / PROVENANCE)) and copied.verdict.published:
                return PurePosixPath(copied.verdict.published).name
        return next(reversed(self.history()), None)

    def require_current(self) -> str | None:
        """The same, but None only where it is certain that no version has been current."""
        version = self.current_version()
        if version is None and self.exists() and not all(self._pending(other).exists() for other in self.versions()):
            raise InputError(
                f"{self.current} is missing, and nothing tells which version it was. "
                f"Choose one with `trainlane rollback {self.name} {self.versions()[-1]}`."
            )
        return version

    def provenance(self, version: str) -> Provenance:
        return Provenance.load(self.path / version / PROVENANCE)

    def readable(self, version: str) -> Provenance | None:
        """For a walk over all versions, which one bad record must not end."""
        try:
            return self.provenance(version)
        except (InputError, OSError):
            return None

    def verified(self, version: str) -> Provenance:
        """A version's record, once its files have been found to be those that were published."""
        try:
            made = self.provenance(version)
            problem, fix = digests.damage(self.path / version, made.files), f"repeat the run {made.run}"
        except InputError as error:
            problem, fix = str(error).rstrip("."), "publish another with gate.no_worse=false"
        if problem:
            raise InputError(
                f"The model {self.name} {version} cannot be used: {problem}. Restore the file, {fix}, "
                f"or make another version current with `trainlane rollback {self.name}`."
            )
        return made

    def kept_folder(self, version: str) -> Path:
        return self.path / "kept" / version

    def kept(self, version: str, name: str) -> Path | None:
        """A file or a folder that was kept for a version, unless it has changed since."""
        folder = self.kept_folder(version)
        record = Kept.peek(folder / KEPT)
        files = {file: digest for file, digest in record.files.items() if file.split("/")[0] == name} if record else {}
        if problem := digests.damage(folder, files):
            console.warn(f"{problem}, so it is not used")
        return folder / name if files and not problem else None

    def _pending(self, version: str) -> Path:
        return self.path / f".{version}.pending"

    def begin(self, version: str) -> None:
        """Mark a version as unfinished until it becomes current, as its copy to S3 may yet fail."""
        self.path.mkdir(parents=True, exist_ok=True)
        self._pending(version).touch()

    def _link(self, version: str) -> None:
        """A reader sees the old link or the new. It is relative, so it holds wherever the workspace is mounted."""
        if self.current.exists() and not self.current.is_symlink():
            aside = self.current.rename(self.path / f"current-copy-{secrets.token_hex(2)}")
            console.warn(f"{self.current} was a copy in place of a link, and is kept as {aside.name}")
        link = self.path / f".current.{secrets.token_hex(4)}"
        link.symlink_to(version)
        link.replace(self.current)

    def restore_link(self) -> None:
        if not self.current.is_symlink() and (version := self.current_version()):
            self._link(version)
            console.warn(f"restored the link {self.current}, which pointed to {version}")

    def point_at(self, version: str) -> None:
        self._link(version)
        with self._history.open("a") as history:
            print(time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()), version, file=history)
        self._pending(version).unlink(missing_ok=True)
        flush(self._history)
        flush(self.path)

    def has_been_current(self, version: str) -> bool:
        current = self.current_version()
        return version == current or (current is not None and not self._pending(version).exists())

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """From judging to publishing, nobody else may move `current`."""
        with exclusive(self.path, f"publishing {self.name}"):
            yield


def superseded(workspace: Workspace, published: str) -> str:
    """Words to follow a published version's path, where another version has since become the current one."""
    path = PurePosixPath(published)
    current = ModelFolder(workspace, path.parent.name).current_version()
    return f", but {current} is current now" if current and current != path.name else ""
