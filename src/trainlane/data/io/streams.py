"""Opens data files whatever their compression and encoding."""

import contextlib
import io
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

from charset_normalizer.utils import identify_sig_or_bom

from trainlane.data.io.compression import CORRUPTION, open_plain
from trainlane.errors import InputError

MAX_ROW = 1 << 24  # characters

_NOT_TEXT = re.compile("[\udc80-\udcff]")


class Row(NamedTuple):
    where: str  # the file, and the line or row
    fields: dict[str, Any]


def import_arrow() -> Any:
    """Arrow's own allocator reserves a gigabyte at once, which a limit such as `ulimit -d` counts as used."""
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    import pyarrow

    return pyarrow


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    with path.open("rb") as file:
        is_zstd = file.read(4) == b"\x28\xb5\x2f\xfd"
    try:
        if is_zstd:
            with io.BufferedReader(import_arrow().input_stream(path, compression="zstd")) as stream:
                yield stream
        else:
            with open_plain(path) as plain:
                yield cast(IO[bytes], plain)
    except (*CORRUPTION, OSError) as error:
        if isinstance(error, OSError) and error.errno:  # the system's, where a decompressor's has no number
            raise
        raise InputError(f"{path} is damaged or cut short ({error}). Copy or download it again.") from None


def first_bytes(path: Path) -> bytes:
    with open_bytes(path) as stream:
        return stream.read(1024)


def encoding_of(start: bytes, declared: str = "") -> str:
    """The encoding that a file's byte-order mark names, else the declared one, else UTF-16 or UTF-8."""
    marked, _ = identify_sig_or_bom(start)
    if marked in ("utf_8", "utf_16", "utf_32"):
        return "utf-8-sig" if marked == "utf_8" else marked.replace("_", "-")
    if declared:
        return declared
    # charset-normalizer's own guess is not safe here: it takes some Windows-1252 and UTF-8 files for UTF-16.
    for name, high_bytes in (("utf-16-le", start[1:1024:2]), ("utf-16-be", start[:1024:2])):
        if high_bytes.count(0) > len(high_bytes) / 2:
            return name
    return "utf-8"


def lines(path: Path, encoding: str, longest: int = MAX_ROW, *, split_long: bool = False) -> Iterator[str]:
    """A file's lines, each ending in a plain newline. A long one is refused, or comes in parts.

    `encoding` is the value of `data.encoding`.
    """
    encoding, number = encoding_of(first_bytes(path), encoding), 1
    name = encoding.removesuffix("-sig").upper()
    # Bad bytes are let through the decoder, which reads ahead, so that the error can name their line.
    with open_bytes(path) as stream, io.TextIOWrapper(stream, encoding, "surrogateescape") as text:
        try:
            while line := text.readline(longest):
                if "\0" in line:
                    raise InputError(
                        f"{path}, line {number} holds a NUL character. Remove it, if the file is text. "
                        "For UTF-16 without a byte-order mark, set data.encoding to utf-16-le or utf-16-be."
                    )
                if not line.isascii() and _NOT_TEXT.search(line):
                    raise InputError(
                        f"{path}, line {number} is not {name}. The file is binary, or in a code page such as "
                        "Windows-1252, which cannot be told from others. Save it as UTF-8 ('CSV UTF-8' in Excel), "
                        "or name its encoding in data.encoding."
                    )
                if len(line) == longest and not split_long:
                    raise too_long(f"{path}, line {number}")
                number += line.endswith("\n")
                yield line.removeprefix("\ufeff")  # files that were joined keep their marks
        except UnicodeError:
            raise InputError(
                f"{path} is not valid {encoding} after line {number}. Save it as UTF-8, or name its encoding in "
                "data.encoding."
            ) from None


def too_long(where: str) -> InputError:
    return InputError(f"{where} starts a row of over {MAX_ROW:,} characters. Split it into several rows.")
