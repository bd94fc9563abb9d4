"""What every image format is read into."""

import contextlib
import io
import os
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainlane.data.order import Ids
from trainlane.data.sources.local import UNREADABLE
from trainlane.errors import InputError

Pixels = NDArray[np.uint8]

MAX_FILE_BYTES = 1 << 30
EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff", ".pgm", ".ppm"),
    *(".heic", ".heif", ".jxl"),  # these cannot be read, but must not go missing unnoticed
)


class Unreadable(InputError):
    def __init__(self, name: object, reason: object) -> None:
        super().__init__(f"{name} cannot be read as an image: {str(reason).rstrip('.')}.")


class Part(NamedTuple):
    """An image file inside another file."""

    name: str
    path: str
    start: int
    size: int

    def __str__(self) -> str:
        return self.name


File = str | Part


@dataclass(frozen=True)
class Labelled:
    """Files, or equally sized images as an (image, height, width, channel) array, with their labels."""

    images: Sequence[File] | Pixels
    labels: Ids

    def name(self, row: int) -> str:
        return f"number {row}" if isinstance(self.images, np.ndarray) else str(self.images[row])


class Named(NamedTuple):
    """Images with classes of their own, which are matched to a dataset's by name."""

    split: Labelled
    classes: list[str] | None


@dataclass(frozen=True)
class ImageSource:
    """Of a source that is read only for scoring, `train` is what is scored."""

    train: Labelled
    eval: Labelled | None
    classes: list[str] | None  # None where the format has only numbers
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    is_plain: bool = False  # version 0.1 read these label files alike, so its dataset serves
    has_tags: bool = False  # the labels' column is named as one of tags is
    test: Named | None = None
    eval_is_test: bool = False

    def names(self, split: Labelled | None) -> dict[str, str]:
        """Each file's class."""
        pairs = zip(split.images, split.labels.tolist(), strict=True) if split else ()
        return {str(file): self.classes[label] if self.classes else str(label) for file, label in pairs}


def is_image(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS)


def read_file(file: File) -> bytes:
    try:
        with io.FileIO(file.path if isinstance(file, Part) else file) as stream:
            start, size = (file.start, file.size) if isinstance(file, Part) else (0, os.fstat(stream.fileno()).st_size)
            if size > MAX_FILE_BYTES:
                raise Unreadable(file, "it is larger than 1 GiB")
            return os.pread(stream.fileno(), size, start)
    except OSError as error:
        if error.errno not in UNREADABLE:
            raise
        raise Unreadable(file, str(error.strerror).lower()) from None


def class_name(text: str) -> str:
    """One spelling for a name, as macOS stores accents apart from their letters. It need not be UTF-8."""
    return unicodedata.normalize("NFC", text.encode(errors="backslashreplace").decode().replace("\\udc", "\\x"))


def is_number(name: str) -> bool:
    """Whether a label is a plain number. 007 is a name."""
    return name.isascii() and name.isdigit() and len(name) < 10 and name == str(int(name))


def in_order(names: Iterable[str]) -> list[str]:
    distinct = set(names)
    return sorted(distinct, key=int) if all(map(is_number, distinct)) else sorted(distinct)


def labelled(images: Sequence[File], names: Iterable[str], classes: list[str]) -> Labelled:
    numbers = {name: number for number, name in enumerate(classes)}
    return Labelled(images, np.fromiter(map(numbers.__getitem__, names), np.int64))


def named(images: Sequence[File], names: Sequence[str]) -> Named | None:
    classes = in_order(names)
    return Named(labelled(images, names, classes), classes) if images else None


@contextlib.contextmanager
def optional_test(warnings: list[str]) -> Iterator[None]:
    """Training needs no test split, so one that cannot be read is only warned of."""
    try:
        yield
    except InputError as error:
        warnings.append(f"the test split is left out: {error.args[0]}")
