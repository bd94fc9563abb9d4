"""Sources whose images lie in several archives: one for each class or split, or compressed WebDataset shards."""

import contextlib
import itertools
import re
import tarfile
import zipfile
from pathlib import Path
from typing import IO, cast

from trainlane import console
from trainlane.data.images import folders, label_files, splits
from trainlane.data.images.source import is_image
from trainlane.data.io.compression import CORRUPTION, open_plain
from trainlane.data.sources import archives, tars
from trainlane.data.sources.local import entries, is_clutter, matches, unwrap, walk
from trainlane.errors import InputError
from trainlane.settings.sections.data import Data

_PEEKED = 40
_NUMBERED = re.compile(
    r".*(shard|part|chunk|batch|split|data|dataset|images?|train|archive)[-_.]?\d.*|(.*[-_])?0\d{3,}"
)


def _stem(path: Path) -> str:
    """Empty for a file that is not named as an archive."""
    suffix = next((suffix for suffix in archives.NAMES if path.name.lower().endswith(suffix)), None)
    return path.name[: -len(suffix)] if suffix and path.is_file() else ""


def _first_names(path: Path) -> list[str]:
    names: list[str] = []
    with contextlib.suppress(*CORRUPTION, OSError, tarfile.TarError, zipfile.BadZipFile):  # whoever reads it will say
        if path.name.lower().endswith(".zip"):
            with zipfile.ZipFile(path) as archive:
                names = [name for name in archive.namelist() if not name.endswith("/")][: 10 * _PEEKED]
        else:
            with open_plain(path) as stream:
                files = (info for _, info in tars.members(cast(IO[bytes], stream), seekable=False) if info.isfile())
                names.extend(info.name for info in itertools.islice(files, _PEEKED))
    return [name for name in names if not any(is_clutter(part) for part in name.split("/") if part != ".")]


def _has_sidecars(names: list[str]) -> bool:
    images = {name.rpartition(".")[0] for name in names if is_image(name)}
    keys = images | {re.sub(r"\.[^/]*$", "", name) for name in images}
    return any(name.rpartition(".")[0] in keys for name in names if not is_image(name))


def _is_plain_tar(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(262)[257:] == b"ustar"


def _in_splits(folder: Path) -> list[Path]:
    inner = [path for path in folders.subfolders(folder) if splits.role(path.name) or path.name in ("data", "images")]
    return [path for home in (folder, *inner) for path in entries(home) if _stem(path)]


def find(source: Path, data: Data, *, scoring: bool) -> list[Path]:
    """The archives that must be unpacked. There are none where images, or tars to read in place, are at hand."""
    if data.format not in ("auto", "folders", "csv", "webdataset") and not scoring:
        return []
    if not source.is_dir():
        packed = matches(source) or ([source] if _stem(source) else [])
    else:
        folder = unwrap(source)
        training = [path for path in folders.subfolders(folder) if splits.role(path.name) == splits.TRAIN]
        held_out = {path.name for path in folders.subfolders(folder) if splits.role(path.name) in splits.HELD_OUT}
        for home in training or entries(folder):
            for file in walk(str(home), dead_links=True) if home.is_dir() and home.name not in held_out else []:
                if is_image(file) or file.endswith((".parquet", ".arrow")):
                    return []
        packed = _in_splits(folder)
        loose = [path for path in entries(folder) if is_image(path.name) or path.suffix in (".parquet", ".arrow")]
        if len(loose) > len(packed):
            return []
    looked_at = [_first_names(path) for path in packed[:3]]
    if not any(is_image(name) for names in looked_at for name in names):
        return []
    is_webdataset = data.format == "webdataset" or any(map(_has_sidecars, looked_at))
    if is_webdataset:
        return [] if any(map(_is_plain_tar, packed)) else packed
    has_table = source.is_dir() and any(label_files.kind_of(path) for path in entries(unwrap(source)))
    is_flat = all("/" not in name.removeprefix("./") for name in looked_at[0])
    if (
        len(packed) > 1
        and is_flat
        and _NUMBERED.fullmatch(_stem(packed[0]))
        and data.format == "auto"
        and not has_table
    ):
        raise InputError(
            f"{packed[0]} and {packed[1].name} hold images without labels. Each may be a class, or a part of one set.",
            "  If classes: set data.format=folders.",
            "  If parts: give each image a .cls member with its class, or put a CSV file of labels beside them.",
        )
    return packed


def unpack(source: Path, packed: list[Path], into: Path) -> None:
    """Fill a folder with what the source holds, where each archive is a folder and all else is a link."""
    top = source if source.is_dir() else source.parent
    homes = {parent for path in packed for parent in path.parents if parent.is_relative_to(top)}
    for home in sorted(homes):
        (into / home.relative_to(top)).mkdir(parents=True, exist_ok=True)
        for path in entries(home) if source.is_dir() else []:
            if path not in homes and path not in packed:
                (into / path.relative_to(top)).symlink_to(path)
    room = archives.room_for(sum(path.stat().st_size for path in packed))
    progress = console.Progress("unpacking", len(packed))
    for done, path in enumerate(packed, 1):
        target = (into / path.relative_to(top) if path.is_relative_to(top) else into / path.name).with_name(
            _stem(path) or path.name
        )
        if target.is_symlink() and target.is_dir():  # it has been unpacked already
            continue
        if target.exists():
            raise InputError(f"{path} has a namesake beside it, which may hold the same images. Keep one there.")
        target.mkdir()
        room -= archives.extract(path, str(path), target, room)
        progress.update(done, "archives")
