"""Opens files that may be compressed."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

try:  # it inflates over twice as fast, but is not built for every machine
    from isal.igzip import open as _open_gzip
    from isal.isal_zlib import error as _InflateError
except ImportError:
    _open_gzip, _InflateError = gzip.open, zlib.error  # type: ignore[assignment]

_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": _open_gzip,
    **{b"BZh%d1A" % level: bz2.open for level in range(1, 10)},
    b"\xfd7zXZ\0": lzma.open,
}
_INFLATING = cast(type[Exception], _InflateError)  # its stub calls it an instance
CORRUPTION = (EOFError, zlib.error, _INFLATING, lzma.LZMAError, gzip.BadGzipFile)


def open_plain(path: Path) -> io.BufferedIOBase:
    """Open a file whether it is compressed or not, whatever its name says."""
    with path.open("rb") as file:
        start = file.read(6)
    opener = next((opener for magic, opener in _DECOMPRESSORS.items() if start.startswith(magic)), open)
    stream: io.BufferedIOBase = opener(path, "rb")
    return stream
