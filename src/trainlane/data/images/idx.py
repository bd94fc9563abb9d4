"""MNIST's IDX files."""

import math
import re
import struct
from pathlib import Path

import numpy as np

from trainlane.data.images.source import ImageSource, Labelled, Pixels
from trainlane.data.io.compression import CORRUPTION, open_plain
from trainlane.data.parallel import ordered_map
from trainlane.errors import InputError

_NAME = re.compile(r"(?:.*-)?(train|t10k|test)-(images|labels)[-.]idx\d-ubyte(?:\.gz)?", re.IGNORECASE)
MAX_BYTES = 16 << 30
_PIECE = 1 << 20


def _files(folder: Path) -> dict[tuple[str, str], Path]:
    found: dict[tuple[str, str], Path] = {}
    for path in sorted(folder.iterdir()):
        if (match := _NAME.fullmatch(path.name)) and path.is_file() and not path.name.startswith("."):
            key = ("train" if match[1].lower() == "train" else "t10k", match[2].lower())
            if key in found and found[key].name != path.name.removesuffix(".gz"):
                raise InputError(f"{folder} holds both {found[key].name} and {path.name}. Keep one set there.")
            found.setdefault(key, path)
    return found


def detect(folder: Path) -> bool:
    return bool(_files(folder))


def has_test(folder: Path) -> bool:
    return any(name == "t10k" for name, _ in _files(folder))


def parse(path: Path, dimensions: int) -> Pixels:
    try:
        with open_plain(path) as file:
            header = file.read(4 + 4 * dimensions)
            if len(header) != 4 + 4 * dimensions or header[:4] != bytes([0, 0, 8, dimensions]):
                raise InputError(f"{path} is not an IDX file of bytes in {dimensions} dimensions.")
            shape = struct.unpack(f">{dimensions}I", header[4:])
            size = math.prod(shape)
            if not 0 < size <= MAX_BYTES:
                raise InputError(f"{path} claims a shape of {shape}, which is empty or over 16 GiB.")
            values = np.empty(size, np.uint8)  # untouched pages cost nothing if the header lies
            # A decompressor would otherwise make a second copy of the whole.
            read = sum(file.readinto(values.data[start : start + _PIECE]) for start in range(0, size, _PIECE))
            if read != size or file.read(1):
                raise InputError(f"{path} is cut short or too long for its shape of {shape}.")
    except (*CORRUPTION, OSError, MemoryError) as error:
        if isinstance(error, OSError) and error.errno:  # the system's, where bzip2's has no number
            raise
        raise InputError(f"{path} is damaged or cut short ({error}).") from None
    return values.reshape(shape)


def read(folder: Path, *, scoring: bool = False) -> ImageSource:
    files = _files(folder)

    def split(name: str) -> Labelled:
        for part in ("images", "labels"):
            if (name, part) not in files:
                raise InputError(f"{folder} lacks the IDX file {name}-{part}-*.")
        images, labels = parse(files[name, "images"], 3), parse(files[name, "labels"], 1)
        if len(images) != len(labels):
            raise InputError(f"{files[name, 'images']} has {len(images):,} images for {len(labels):,} labels.")
        return Labelled(images[..., None], labels.astype(np.int64))

    names = ["train", "t10k"] if has_test(folder) else ["train"]
    train, *held_out = ordered_map(split, names[-1:] if scoring else names, workers=2)
    return ImageSource(train, held_out[0] if held_out else None, None, eval_is_test=bool(held_out))
