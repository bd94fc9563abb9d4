"""The run's metrics as TensorBoard events, in RUN/tensorboard. Losing them is no reason to fail."""

import contextlib
import functools
import secrets
import struct
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary

from trainlane.workspace import RunFolder

Row = Mapping[str, Any]

_CRC_TABLE = [functools.reduce(lambda c, _: c >> 1 ^ 0x82F63B78 * (c & 1), range(8), byte) for byte in range(256)]


class TensorBoard:
    def __init__(self, run: RunFolder, rows: Iterable[Row]) -> None:
        """Replace the earlier events, which may tell of lost steps, with these rows."""
        with contextlib.suppress(OSError):
            for earlier in run.path.glob("tensorboard/events.out.tfevents.*.trainlane-*"):
                earlier.unlink()
        self._path = _new_file(run)
        _append(self._path, rows)

    def log(self, row: Row) -> None:
        _append(self._path, [row])


def add_evaluation(run: RunFolder, evaluation: Row) -> None:
    scores = {f"eval_{name}": value for name, value in evaluation.items() if isinstance(value, float)}
    _append(_new_file(run), [{"step": run.state().trained_steps or max(run.checkpoint_steps(), default=0), **scores}])


def _new_file(run: RunFolder) -> Path:
    return run.path / f"tensorboard/events.out.tfevents.{time.time():.6f}.trainlane-{secrets.token_hex(2)}"


def _append(path: Path, rows: Iterable[Row]) -> None:
    with contextlib.suppress(OSError):
        path.parent.mkdir(exist_ok=True)
        with path.open("ab") as file:
            events = [] if file.tell() else [Event(wall_time=time.time(), file_version="brain.Event:2")]
            for event in (*events, *map(_event, rows)):
                file.write(_framed(event.SerializeToString()))


def _framed(content: bytes) -> bytes:
    """A TFRecord. TensorBoard's own writer takes 0.3 s to import, and far longer where TensorFlow is installed."""
    length = struct.pack("<Q", len(content))
    return length + _checksum(length) + content + _checksum(content)


def _checksum(content: bytes) -> bytes:
    """CRC-32C, masked as the format wants it."""
    crc = 0xFFFFFFFF
    for byte in content:
        crc = _CRC_TABLE[(crc ^ byte) & 0xFF] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _event(row: Row) -> Any:
    values = [
        Summary.Value(tag=f"eval/{name[5:]}" if name.startswith("eval_") else f"train/{name}", simple_value=value)
        for name, value in row.items()
        if name not in ("step", "time") and isinstance(value, int | float)
    ]
    return Event(wall_time=row.get("time") or time.time(), step=row["step"], summary=Summary(value=values))
