"""Models and datasets of the Hugging Face Hub, each kept in the workspace as of one commit.

The hub's own client does the transfers, so `HF_TOKEN`, `HF_ENDPOINT` and `HF_HUB_OFFLINE` work as usual.
Where the hub is out of reach, a model is taken from that client's cache.
"""

import contextlib
import os
import re
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypeAlias, TypeVar
from urllib.parse import unquote

from trainlane import console
from trainlane.data.parallel import drain, ordered_map
from trainlane.data.sources import hub_cache
from trainlane.data.sources.hub_cache import CachedFile
from trainlane.data.sources.local import is_clutter
from trainlane.data.sources.rate_limits import Throttle, asked_pause
from trainlane.errors import InputError, TrainlaneError, explain
from trainlane.workspace import Workspace
from trainlane.workspace.downloads import Download
from trainlane.workspace.files import exclusive, key_of, seal, sha256_of
from trainlane.workspace.records import Record

if TYPE_CHECKING:
    from huggingface_hub import HfApi
    from huggingface_hub.hf_api import RepoFile

Answer = TypeVar("Answer")
File: TypeAlias = "RepoFile | CachedFile"

NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
ORIGIN = ".origin.json"

_ADDRESS = re.compile(r"hf://(?:datasets/)?([\w.-]+/[\w.-]+)(?:@(refs/convert/\w+|refs/pr/\d+|[^/]+))?(?:/(.*))?")
_PAUSES = (0.25, 1, 3)
_SILENT_SECONDS = 90  # the tries together outlast the five minutes for which the hub may throttle us
_TRANSFERS = 4
_WORTH_SHOWING = 1 << 20
_CACHED = "cached:"


class Origin(Record):
    """Lies in a download, and among the workspace's notes of what each revision last stood for."""

    name: str
    commit: str


class Unreachable(TrainlaneError):
    """The hub did not answer, which may pass."""

    pause: float | None = None  # that it asks for, where it limits our requests


@dataclass(frozen=True)
class Repository:
    kind: Literal["model", "dataset"]
    name: str
    workspace: Workspace

    @property
    def _api(self) -> "HfApi":
        from huggingface_hub import HfApi

        return HfApi(os.environ.get("HF_ENDPOINT"))

    @contextlib.contextmanager
    def _explained(self, asked: str) -> Iterator[None]:
        from huggingface_hub import errors

        what = f"{self.kind} {self.name}"
        section = "data" if self.kind == "dataset" else "model"
        token = f"set HF_TOKEN (on a cluster, in the secret that {section}.secret names)"
        try:
            yield
        except errors.GatedRepoError:
            raise InputError(f"The {what} is gated. Accept its terms on its page of the hub, and {token}.") from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise InputError(
                f"The {what} is not found: the hub does not know it, and there is no such folder. "
                f"Check the name. If it is private, {token}."
            ) from None
        except (errors.RevisionNotFoundError, errors.RemoteEntryNotFoundError):
            raise InputError(f"The {what} has no {asked}. Check the name on its page of the hub.") from None
        except Exception as error:  # the client's own errors come from an HTTP library that differs by release
            if explain(error):
                raise
            cause = error.__cause__ or error
            response = getattr(cause, "response", getattr(error, "response", None))
            status = getattr(response, "status_code", 0)
            if 400 <= status < 500 and status not in (408, 429):
                raise InputError(
                    f"The hub refuses the {what} (HTTP {status}): it is unknown, gated or private, or the token is "
                    f"not valid. Check the name, and {token}."
                ) from None
            hub, reason = f"hub at {self._api.endpoint}", f"HTTP {status}" if status else type(cause).__name__
            pause = asked_pause(status, response.headers) if response is not None else None
            if pause is not None:
                message = f"The {hub} goes on limiting our requests ({reason}). For a higher limit, {token}."
            elif "CERTIFICATE_VERIFY_FAILED" in f"{error} {cause}":
                message = f"The certificate of the {hub} is not trusted. Name your CA in SSL_CERT_FILE."
            else:
                message = f"The {hub} cannot be reached for the {what} ({reason}). "
                message += "Check the network, HF_ENDPOINT and HF_HUB_OFFLINE, or give a local copy."
            fault = Unreachable(message)
            fault.pause = pause
            raise fault from None

    def _ask(self, question: Callable[[], Answer], asked: str, pauses: Sequence[float] = _PAUSES) -> Answer:
        from huggingface_hub import constants

        left, throttle = [] if constants.HF_HUB_OFFLINE else list(pauses), Throttle("the hub")
        while True:
            try:
                with self._explained(asked):
                    return question()
            except Unreachable as fault:
                if fault.pause is None and left:
                    time.sleep(left.pop(0))
                elif not throttle.wait(fault.pause):
                    raise

    def commit(self, revision: str) -> str:
        """What a revision stands for. Without the hub, the workspace's last answer serves."""
        if re.fullmatch("[0-9a-f]{40}", revision):
            return revision
        note = self.workspace.downloads / ".seen" / f"{key_of('hub', self.kind, self.name, revision)}.json"
        with exclusive(note, "asking the hub the same"):
            known = Origin.peek(note)
            # Were a model with no revision to follow the hub, a change there would keep a run from continuing.
            if known and self.kind == "model" and not revision:
                return known.commit
            try:
                info = self._ask(
                    lambda: self._api.repo_info(self.name, revision=revision or None, repo_type=self.kind, timeout=15),
                    f"revision '{revision}'",
                )
            except Unreachable:
                if not known and self.kind == "model" and (cached := hub_cache.commit(self.name, revision)):
                    (known := Origin(name=self.name, commit=cached)).save(note)
                if not known:
                    raise
                console.warn(f"cannot check {self.name} for changes on the hub; using commit {known.commit[:12]}")
                return known.commit
            Origin(name=self.name, commit=str(info.sha)).save(note)
        return str(info.sha)

    def files(self, commit: str, path: str = "") -> Sequence[File]:
        """The file at a path, or all those below it."""
        try:
            return self._listed(commit, path)
        except Unreachable:
            # Of a dataset, the cache may hold any part, which would pass for the whole.
            if self.kind == "model" and (cached := hub_cache.files(self.name, commit)):
                return cached
            raise

    def _listed(self, commit: str, path: str) -> list["RepoFile"]:
        from huggingface_hub.hf_api import RepoFile

        def listed(folder: str, *, recursive: bool) -> list[RepoFile]:
            def pages() -> Iterable[object]:
                return self._api.list_repo_tree(
                    self.name, folder or None, recursive=recursive, revision=commit, repo_type=self.kind
                )

            asked = f"file or folder '{path}'" if path else f"revision '{commit}'"
            entries = self._ask(lambda: drain(pages(), _SILENT_SECONDS), asked)  # a listing takes no time-out
            return [entry for entry in entries if isinstance(entry, RepoFile)]

        beside = listed(path.rpartition("/")[0], recursive=False) if path else []
        found = [file for file in beside if file.path == path] or listed(path, recursive=True)
        return [file for file in found if not any(map(is_clutter, file.path.split("/")))]

    def _download_of(self, commit: str, part: str) -> Download:
        return Download(self.workspace, key_of("hub", self.kind, self.name, commit, part))

    def has(self, commit: str, part: str) -> bool:
        return self._download_of(commit, part).path.exists()

    def download(self, commit: str, part: str, choose: Callable[[], Sequence[File]]) -> tuple[Path, bool]:
        """A folder of the chosen files, and whether they were transferred. `part` names the choice."""
        download = self._download_of(commit, part)
        target = download.path
        origin = key_of("hub", self.name, part) if self.kind == "dataset" else ""  # adapters need their base for good
        partial = self.workspace.downloads / ".partial" / target.name  # whole files stay here for the next try
        with exclusive(target, f"downloading {self.name}"):
            if download.is_unlisted:
                try:
                    sizes = {file.path: file.size for file in choose() if not isinstance(file, CachedFile)}
                except TrainlaneError:  # the hub is out of reach, or no longer has it
                    download.adopt()
                else:
                    download.adopt(origin, sizes or None)
            if download.is_reusable():
                return target, False
            files = choose()
            cached = [file.path for file in files if isinstance(file, CachedFile)]
            if cached and not part.startswith(_CACHED):  # it may lack optional files, so it has a key of its own
                return self.download(commit, f"{_CACHED} {key_of(cached)}", lambda: files)
            done, progress = 0, console.Progress("downloading", sum(file.size for file in files))
            for size in ordered_map(lambda file: self._transfer(commit, file, partial), files, _TRANSFERS):
                if (done := done + size) > _WORTH_SHOWING:
                    progress.update(done, console.size(done))
            with download.writing(origin) as staging:
                for file in files:
                    (staging / file.path).parent.mkdir(parents=True, exist_ok=True)
                    (partial / file.path).rename(staging / file.path)
                Origin(name=self.name, commit=commit).save(staging / ORIGIN)
                seal(staging)
            shutil.rmtree(partial, ignore_errors=True)
        return target, True

    def _transfer(self, commit: str, file: File, folder: Path) -> int:
        from huggingface_hub.utils.tqdm import disable_progress_bars

        if isinstance(file, CachedFile):
            return file.copy_into(folder)
        disable_progress_bars()
        self._ask(
            lambda: self._api.hf_hub_download(
                self.name, file.path, repo_type=self.kind, revision=commit, local_dir=folder
            ),
            f"file '{file.path}'",
            pauses=(),  # here the client retries by itself
        )
        if file.lfs and (found := sha256_of(folder / file.path)) != file.lfs.sha256:
            (folder / file.path).unlink()
            raise TrainlaneError(
                f"{file.path} of {self.name} arrived damaged: its SHA-256 is {found}, not {file.lfs.sha256}. Run again."
            )
        return file.size


def mirror(address: str, workspace: Workspace) -> tuple[Path, bool]:
    """A local copy of a dataset's file or folder, and whether anything was transferred."""
    parts = _ADDRESS.fullmatch(address.rstrip("/"))
    if not parts or ".." in address.split("/"):
        raise InputError(f"{address} should be hf://datasets/OWNER/NAME, with @REVISION and /PATH where needed.")
    repository, path = Repository("dataset", parts[1], workspace), parts[3] or ""
    commit = repository.commit(unquote(parts[2] or ""))
    folder, transferred = repository.download(commit, path, lambda: repository.files(commit, path))
    return folder / path, transferred
