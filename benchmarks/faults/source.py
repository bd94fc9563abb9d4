"""The campaign's data: an archive of small IDX files, served on loopback so that there is a download to disturb."""

import contextlib
import functools
import http.server
import shutil
import struct
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

import numpy as np


class _Quiet(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_: object) -> None:
        pass


def _write_idx(path: Path, array: np.ndarray) -> None:
    path.write_bytes(struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.tobytes())


@contextlib.contextmanager
def served_digits() -> Iterator[str]:
    """Yields the archive's address."""
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "digits")).mkdir()
        for split, count in (("train", 103), ("t10k", 31)):
            images = np.random.default_rng(count).integers(0, 256, (count, 12, 12), np.uint8)
            _write_idx(folder / f"{split}-images-idx3-ubyte", images)
            _write_idx(folder / f"{split}-labels-idx1-ubyte", np.arange(count, dtype=np.uint8) % 4)
        shutil.make_archive(str(folder), "gztar", folder)
        with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(_Quiet, directory=scratch)) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            try:
                yield f"http://127.0.0.1:{server.server_port}/digits.tar.gz"
            finally:
                server.shutdown()
