"""Messages between the command and its pod: JSON objects, and pieces of files."""

import collections
import json
import os
import queue
import struct
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol

from trainlane.errors import TrainlaneError, from_exit_code

PROTOCOL = 1
HEARTBEAT_SECONDS = 10

_TIMEOUT = 90  # without a heartbeat
_HEADER = struct.Struct("!cI")
_JSON, _DATA, _HEARTBEAT = b"j", b"d", b"h"

Message = dict[str, Any]


class Lost(TrainlaneError):
    def __init__(self) -> None:
        super().__init__("The connection to the pod was lost. Repeat the command; a copy goes on where it was.")


class Link(Protocol):
    def write(self, data: bytes) -> None:
        """Raises `OSError` when the other end has gone."""

    def read(self, seconds: float) -> bytes | None:
        """None if nothing came in time, and no bytes when the other end has gone."""


class Pipes:
    """A thread reads ahead, so that the other end's going is noticed in the middle of any work."""

    def __init__(self, source: int, sink: int, on_end: Callable[[], object] = lambda: None) -> None:
        self._sink, self._chunks, self._heard = sink, queue.Queue[bytes](64), time.monotonic()

        def pump() -> None:
            while chunk := os.read(source, 1 << 20):
                self._chunks.put(chunk)
                self._heard = time.monotonic()
            on_end()
            self._chunks.put(b"")

        threading.Thread(target=pump, daemon=True).start()

    @property
    def is_silent(self) -> bool:
        return time.monotonic() - self._heard > _TIMEOUT and not self._chunks.full()

    def write(self, data: bytes) -> None:
        view = memoryview(data)
        while view:
            view = view[os.write(self._sink, view) :]

    def read(self, seconds: float) -> bytes | None:
        try:
            return self._chunks.get(timeout=seconds)
        except queue.Empty:
            return None


class Channel:
    def __init__(self, link: Link) -> None:
        self._link, self._buffer, self._lock = link, bytearray(), threading.Lock()
        self._sent, self._is_closed = time.monotonic(), False
        self._waiting = collections.deque[Message | bytes]()

    def _write(self, kind: bytes, content: bytes) -> None:
        try:
            with self._lock:
                self._link.write(_HEADER.pack(kind, len(content)) + content)
        except OSError:
            while self._pull(1):  # its last words may say why
                pass
            self._raise_error()
            raise Lost from None
        self._sent = time.monotonic()

    def send(self, **message: Any) -> None:
        self._write(_JSON, json.dumps(message).encode())

    def send_data(self, content: bytes) -> None:
        self._pull(0)  # the receiver may have failed
        self._raise_error()
        self._write(_DATA, content)

    def heartbeat(self) -> None:
        """To be called often in long work."""
        if time.monotonic() - self._sent >= HEARTBEAT_SECONDS:
            self._write(_HEARTBEAT, b"")

    def _pull(self, seconds: float) -> bool:
        """Whether anything came."""
        chunk = b"" if self._is_closed else self._link.read(seconds)
        self._is_closed = chunk == b""
        self._buffer += chunk or b""
        while len(self._buffer) >= _HEADER.size:
            kind, size = _HEADER.unpack_from(self._buffer)
            if len(self._buffer) < (end := _HEADER.size + size):
                break
            content = bytes(self._buffer[_HEADER.size : end])
            del self._buffer[:end]
            if kind != _HEARTBEAT:
                self._waiting.append(json.loads(content) if kind == _JSON else content)
        return bool(chunk)

    def _raise_error(self) -> None:
        """That of the other end, if it is the next message."""
        if self._waiting and isinstance(first := self._waiting[0], dict) and "error" in first:
            raise from_exit_code(first["exit_code"], first["error"])

    def receive_any(self) -> Message | bytes:
        heard = time.monotonic()
        while not self._waiting:
            if self._is_closed or time.monotonic() - heard > _TIMEOUT:
                raise Lost
            self.heartbeat()
            if self._pull(HEARTBEAT_SECONDS):
                heard = time.monotonic()
        self._raise_error()
        return self._waiting.popleft()

    def receive(self) -> Message:
        message = self.receive_any()
        assert isinstance(message, dict)
        return message
