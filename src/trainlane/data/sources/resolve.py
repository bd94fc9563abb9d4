"""From an address to local files with a digest."""

import importlib
import itertools
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from trainlane import console
from trainlane.data.sources import archives, credentials, http, tars
from trainlane.data.sources.local import content_digest, matches
from trainlane.errors import InputError
from trainlane.redaction import url_identity
from trainlane.settings.load import RECIPES, suggest
from trainlane.workspace import Workspace
from trainlane.workspace.digests import damage
from trainlane.workspace.downloads import Download
from trainlane.workspace.files import exclusive, flush, key_of
from trainlane.workspace.records import Record

SYNTHETIC = "synthetic"
# Each of these modules has `mirror(address, workspace)`, which gives a local copy and whether anything was
# transferred. They are imported when needed, as their clients are slow to import or optional.
_MIRRORED = {"s3": "trainlane.data.sources.s3", "hf": "trainlane.data.sources.hub"}
_REMOTE = tuple(f"{scheme}://" for scheme in ("http", "https", *_MIRRORED))


@dataclass(frozen=True)
class Source:
    path: Path
    digest: str
    transferred: bool = False

    @property
    def folder(self) -> Path:
        return self.path if self.path.is_dir() else self.path.parent


class _Receipt(Record):
    """What an address gave last time."""

    address: str
    digest: str
    stamp: http.Stamp


def is_remote(address: str) -> bool:
    return address.startswith(_REMOTE)


def local_path(address: str, folders: Sequence[Path]) -> Path:
    """Find a source that needs no transfer. A relative path is looked for in each of `folders`."""
    scheme, separator, rest = address.partition("://")
    if scheme == "sample" and separator:
        address = str(RECIPES / "samples" / rest)
    elif scheme == "file" and separator:
        address = unquote(urlsplit(address).path)
    elif separator:
        raise InputError(f"{scheme}:// is not supported. Give a path, or one of {', '.join(_REMOTE)}.")
    candidates = dict.fromkeys((folder / Path(address).expanduser()).resolve() for folder in folders)
    for path in candidates:
        files = matches(path) or [path]
        if files[0].exists():
            if missing := next((file for file in files if not file.exists()), None):
                raise InputError(f"{missing} does not exist, but is part of the pattern {path.name}. Check its range.")
            return path
    first = next(iter(candidates))
    beside = [path.name for path in itertools.islice(first.parent.glob("[!.]*"), 1000)]
    places = " or ".join(str(path) for path in candidates if path == first or not path.is_relative_to(RECIPES))
    raise InputError(f"{places} does not exist.{suggest(first.name, beside) or ' Check the path.'}")


def settle_path(key: str, address: str, workspace: Workspace, folders: Sequence[Path], hint: str = "") -> str:
    """A setting's address, with a local path checked and written so that every step finds the same files."""
    if not address or address == SYNTHETIC or is_remote(address):
        return address
    try:
        path = local_path(address, folders)
    except InputError as error:
        raise InputError(f"{key}: {error}{hint}") from None
    return address if address.startswith("sample://") else workspace.portable(path)


def fetch(
    address: str,
    workspace: Workspace,
    sha256: str | dict[str, str] = "",
    mirrors: Sequence[str] = (),
    *,
    unpack: bool = True,
) -> Source:
    """Make a source readable here. An archive is unpacked; other local files stay where they are."""
    if not is_remote(address):
        return _local(local_path(address, [workspace.root]), address, workspace, sha256, unpack)
    if re.search(r"\{\d+\.\.\d+\}", address):
        raise InputError(f"The pattern {address} must be a local path. For s3:// and hf://, give the tars' folder.")
    if mirrors and any(other.partition("://")[0] in _MIRRORED for other in (address, *mirrors)):
        raise InputError("data.mirrors applies only where it and data.source are http:// or https:// addresses.")
    if module := _MIRRORED.get(address.partition("://")[0]):
        path, transferred = importlib.import_module(module).mirror(address, workspace)
        return replace(_local(path, address, workspace, sha256, unpack), transferred=transferred)
    if isinstance(sha256, dict):
        return _listed_files([address, *mirrors], workspace, sha256)
    return _one_file([address, *mirrors], workspace, sha256, unpack)


def _is_packed(file: Path, name: str) -> bool:
    """A WebDataset tar is read as it is."""
    return archives.is_archive(file, name) and not tars.holds_samples(file)


def _local(path: Path, address: str, workspace: Workspace, sha256: str | dict[str, str], unpack: bool) -> Source:
    if sha256 and (matches(path) or isinstance(sha256, dict) != path.is_dir()):
        raise InputError(f"data.sha256 takes one checksum for a file, and one for each name in a folder ({path}).")
    for name, expected in (sha256 if isinstance(sha256, dict) else {"": sha256}).items():
        if expected and (found := content_digest(local_path(str(path / name), [path]), workspace)) != expected:
            raise InputError(f"{path / name} has the wrong checksum: its SHA-256 is {found}, not {expected}.")
    digest = content_digest(path, workspace)
    if not (unpack and path.is_file() and _is_packed(path, str(path))):
        return Source(path, digest)
    download, origin = Download(workspace, digest[:20]), key_of("unpacked", address)
    with exclusive(download.path, "unpacking the same archive"):
        if not download.is_reusable():
            with download.writing(origin) as staging:
                archives.unpack(path, str(path), staging)
                if content_digest(path, workspace) != digest:
                    raise InputError(f"{path} changed while it was unpacked. Run again when it is complete.")
    return Source(download.path, digest)


def _listed_files(bases: list[str], workspace: Workspace, digests: dict[str, str]) -> Source:
    key = key_of(digests)
    download, partial = Download(workspace, key), workspace.downloads / ".partial" / key
    with exclusive(download.path, "downloading the same files"):
        if download.is_unlisted and not damage(download.path, digests):
            download.adopt()
        if download.is_reusable():
            return Source(download.path, key)
        for name, digest in digests.items():
            http.download([f"{base.rstrip('/')}/{quote(name)}" for base in bases], partial / name, digest)
        with download.writing() as staging:
            for name in digests:
                flush((partial / name).rename(staging / name))
        shutil.rmtree(partial)
    return Source(download.path, key, transferred=True)


def _is_current(receipt: _Receipt) -> bool:
    try:
        stamp = http.probe(receipt.address)
    except http.Fault as fault:
        if fault.passing:
            console.warn(f"cannot check {receipt.address} for changes ({fault}); using the earlier download")
        return fault.passing
    return stamp.tells_versions and stamp == receipt.stamp


def _one_file(addresses: list[str], workspace: Workspace, sha256: str, unpack: bool) -> Source:
    origin = key_of(url_identity(credentials.restore(addresses[0])))
    key = key_of(sha256) if sha256 else origin
    receipt_path = workspace.downloads / ".seen" / f"{key}.json"
    before = _Receipt.peek(receipt_path)
    with exclusive(receipt_path, "downloading the same file"):
        receipt = _Receipt.peek(receipt_path)
        known = sha256 if len(sha256) == 64 else receipt.digest if receipt else ""
        # A receipt that appeared while we waited is as fresh as any answer that we could get.
        earlier, is_damaged = Download(workspace, known[:20]), False
        if known and earlier.path.exists() and (sha256 or receipt != before or (receipt and _is_current(receipt))):
            with exclusive(earlier.path, "unpacking the same archive"):
                if earlier.is_unlisted and earlier.is_older_than(receipt_path):
                    earlier.adopt(origin)
                if earlier.is_reusable():
                    return Source(earlier.path, known)
            is_damaged = True
        partial = workspace.downloads / ".partial" / key
        address, digest, stamp = http.download(addresses, partial, sha256)
        download = Download(workspace, digest[:20])
        try:
            with exclusive(download.path, "unpacking the same archive"):
                if (is_damaged and digest == known) or not download.is_reusable():
                    with download.writing(origin) as staging:
                        _install(partial, address, staging, unpack)
        except InputError:
            partial.unlink()
            raise
        partial.unlink(missing_ok=True)
        _Receipt(address=address, digest=digest, stamp=stamp).save(receipt_path)
    return Source(download.path, digest, transferred=True)


def _install(file: Path, address: str, into: Path, unpack: bool) -> None:
    if unpack and _is_packed(file, address):
        archives.unpack(file, address, into)
    else:
        name = Path(unquote(urlsplit(address).path)).name.lstrip(".") or "data"
        flush(file.rename(into / name))


def tell(address: str, source: Source) -> None:
    how = "downloaded" if source.transferred else "already have" if is_remote(address) else "using"
    console.note(f"{how} {address}")
