"""Passes requests from the shared volume on to this node's ranks, so that one process polls it and not each of them.

Each rank has a named pipe, which `training.monitor` reads. Signals would not do: a user's script may take them over.
"""

import contextlib
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

_VARIABLE = "TRAINLANE_RELAY"


class Relay:
    def __init__(self, ranks: int) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="trainlane-", ignore_cleanup_errors=True)
        self._pipes: list[int] = []
        with contextlib.suppress(OSError):  # a rank that finds no pipe polls the volume itself
            for rank in range(ranks):
                os.mkfifo(path := Path(self._folder.name, str(rank)))
                # Opened for reading too, as the rank has not started. It sees the pipe's end when we die.
                self._pipes.append(os.open(path, os.O_RDWR | os.O_NONBLOCK))
        self.environment = {_VARIABLE: self._folder.name}

    def send(self, requests: Iterable[Path]) -> None:
        """Name the requests' files in one line. An empty line is a heartbeat."""
        line = " ".join(path.name for path in requests).encode() + b"\n"
        for pipe in self._pipes:
            with contextlib.suppress(BlockingIOError):  # the rank is frozen or gone, and its pipe is full
                os.write(pipe, line)

    def close(self) -> None:
        for pipe in self._pipes:
            os.close(pipe)
        self._folder.cleanup()
