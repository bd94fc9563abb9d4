"""Copies a file or a folder over a channel. Each end runs one half, whichever is the pod.

The receiver says what it already has, by checksum, and the sender gives the rest. Files gather in a hidden folder, and
get their names only when all have come, so that no run ever trains on half a copy.
"""

import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from xxhash import xxh3_128

from trainlane import console
from trainlane.errors import InputError, TrainlaneError
from trainlane.remote.channel import Channel, Message
from trainlane.workspace.files import files_in, flush, lock

_BLOCK = 1 << 20
_STAGING = ".trainlane-copy"

Progress = Callable[[int, int], None]  # the bytes that are done, and all of them


@dataclass(frozen=True)
class Copy:
    """`transferred` is less than `bytes` by what the target already had."""

    target: str
    files: int
    bytes: int
    transferred: int


def _walk(folder: Path, inside: str = "", above: frozenset[Path] = frozenset()) -> Iterator[tuple[str, int | None]]:
    """Each name with its size, which a folder has none of. Links are followed, but never in a circle."""
    if (real := folder.resolve()) in above:
        return
    yield inside, None
    for path in sorted(folder.iterdir()):
        name = f"{inside}/{path.name}".lstrip("/")
        if path.is_file():
            yield name, path.stat().st_size
        elif not path.is_dir():
            console.warn(f"left out {path}, which is neither a file nor a folder")
        elif not path.name.endswith(_STAGING):
            yield from _walk(path, name, above | {real})


def _blocks(file: BinaryIO, count: int, channel: Channel) -> Iterator[bytes]:
    while count > 0 and (block := file.read(min(count, _BLOCK))):
        count -= len(block)
        channel.heartbeat()
        yield block


def _hashed(file: BinaryIO, count: int, channel: Channel) -> xxh3_128:
    digest = xxh3_128()
    for block in _blocks(file, count, channel):
        digest.update(block)
    return digest


def send(channel: Channel, source: Path, progress: Progress = lambda *_: None) -> Message:
    if not (source.is_file() or source.is_dir()):
        raise InputError(f"There is no file or folder {source}.")
    sizes = {}
    for name, size in _walk(source) if source.is_dir() else [("", source.stat().st_size)]:
        sizes[name] = size
        channel.heartbeat()
    channel.send(sizes=sizes)
    offers, done, total = channel.receive()["has"], 0, sum(filter(None, sizes.values()))
    for name, size in sizes.items():
        if size is None:
            continue
        with (source / name).open("rb") as file:
            start, origin, digest = 0, "", xxh3_128()
            for place, count, theirs in offers.get(name, ()):
                file.seek(0)
                if (known := _hashed(file, count, channel)).hexdigest() == theirs:
                    start, origin, digest = count, place, known
                    break
            file.seek(start)
            channel.send(name=name, origin=origin, start=start)
            for block in _blocks(file, size - start, channel):
                digest.update(block)
                channel.send_data(block)
                progress(done + file.tell(), total)
            if file.tell() != size:
                raise TrainlaneError(f"{source / name} changed while it was copied. Copy it when it is at rest.")
            channel.send(checksum=digest.hexdigest())
        progress(done := done + size, total)
    return channel.receive()


def _check(sizes: dict[str, int | None], target: Path) -> None:
    if not target.name or any(".." in PurePosixPath(name).parts or name.startswith("/") for name in sizes):
        raise InputError(f"Nothing can be copied to {target}, as a name leads out of it.")
    for path, size in ((target / name, size) for name, size in sizes.items()):
        if os.path.lexists(path) and path.is_dir() != (size is None):
            kinds = ("a folder", "a file") if path.is_dir() else ("a file", "a folder")
            raise InputError(f"{path} is {kinds[0]}, and {kinds[1]} would take its place. Choose another target.")
    if blocking := next((path for path in target.parents if path.is_file()), None):
        raise InputError(f"{blocking} is a file, so nothing can be copied into it.")


def _offers(channel: Channel, size: int, **places: Path) -> Iterator[tuple[str, int, str]]:
    for place, path in places.items():
        count = path.stat().st_size if path.is_file() else -1
        if count == size or (place == "staged" and 0 < count < size):
            with path.open("rb") as file:
                yield place, count, _hashed(file, count, channel).hexdigest()


def _take(channel: Channel, path: Path, start: int) -> Iterator[int]:
    """Yields how much of the file there is."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("r+b" if start else "w+b") as file:
        digest = _hashed(file, start, channel)
        while isinstance(message := channel.receive_any(), bytes):
            digest.update(message)
            file.write(message)
            channel.heartbeat()
            yield file.tell()
    if digest.hexdigest() != message["checksum"]:
        path.unlink()
        raise TrainlaneError(f"{path.name} was damaged on the way, and fails its checksum. Repeat the command.")


def _move_in(staged: Path, target: Path, sizes: dict[str, int | None], new: list[str]) -> None:
    if sizes[""] is None and not target.exists():
        for name in (name for name, size in sizes.items() if size is None):
            (staged / name).mkdir(parents=True, exist_ok=True)
        staged.rename(target)
        return
    for name in (name for name, size in sizes.items() if size is None):
        (target / name).mkdir(exist_ok=True)
    for name in new:
        (staged / name).replace(target / name)


def receive(channel: Channel, target: Path, own_name: str, progress: Progress = lambda *_: None) -> Message:
    """A file that is copied to a folder goes into it, under `own_name`."""
    sizes: dict[str, int | None] = channel.receive()["sizes"]
    target = target / own_name if sizes[""] is not None and target.is_dir() else target
    _check(sizes, target)
    files = {name: size for name, size in sizes.items() if size is not None}
    staging = target / _STAGING if target.is_dir() else target.with_name(f".{target.name:.200}{_STAGING}")
    staged, new, done, transferred = staging / ("folder" if sizes[""] is None else "file"), [], 0, 0
    total = sum(files.values())
    with lock(staging / "lock"):  # the pod of an interrupted copy may still be writing
        has = {
            name: list(_offers(channel, size, target=target / name, staged=staged / name))
            for name, size in files.items()
        }
        channel.send(has={name: offers for name, offers in has.items() if offers})
        for name, size in files.items():
            header = channel.receive()
            if header["origin"] == "target":
                channel.receive()
            else:
                for count in _take(channel, staged / name, header["start"]):
                    progress(done + count, total)
                new.append(name)
            transferred += size - header["start"]
            progress(done := done + size, total)
        for name in set(files_in(staged)).difference(files):  # the source had them in an earlier try
            (staged / name).unlink()
        for name in new:
            flush(staged / name)
            channel.heartbeat()
        _move_in(staged, target, sizes, new)
    shutil.rmtree(staging, ignore_errors=True)
    summary = {"target": str(target), "files": len(files), "bytes": total, "transferred": transferred}
    channel.send(**summary)
    return summary
