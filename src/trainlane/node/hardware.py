"""Samples a node's sensors on a thread, and writes each sample as it comes."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from trainlane import console
from trainlane.node.sensors import Sensor, is_counter
from trainlane.workspace import hwstat

_LAST_SAMPLE_SECONDS = 2  # a sensor may hang, on a dead mount or GPU


class Sampler:
    def __init__(self, sensors: Callable[[], Sequence[Sensor]], interval: float, table: Path, log: Path) -> None:
        self._find_sensors, self._interval = sensors, max(interval, 0.05)
        self._table, self._log = table, log
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._run, name="hardware", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._done.set()
        self._thread.join(_LAST_SAMPLE_SECONDS)

    def _run(self) -> None:
        try:
            sensors = self._find_sensors()
        except Exception as error:
            _append(self._log, f"The sensors are unavailable: {error!r}")
            return
        began = before = time.monotonic()
        counted = _read(sensors)
        columns, counted_at = list(counted), dict.fromkeys(counted, began)
        _append(self._table, ",".join([hwstat.ELAPSED, *columns]))
        while True:
            is_last = self._done.wait(self._interval)
            time.sleep(max(before + 0.05 - time.monotonic(), 0))  # a rate needs some time to be one
            before = time.monotonic()
            values = {name: value for name, value in _read(sensors).items() if math.isfinite(value)}
            for name in filter(is_counter, values.keys() & counted.keys()):
                rise, counted[name] = values[name] - counted[name], values.pop(name)
                if rise >= 0:  # else it was reset
                    values[name] = rise / (before - counted_at[name])
                counted_at[name] = before
            cells = (f"{values[name]:.3f}".rstrip("0").rstrip(".") if name in values else "" for name in columns)
            _append(self._table, ",".join([f"{before - began:.3f}", *cells]))
            _append(self._log, _storage_line({name: values[name] for name in columns if name in values}))
            if is_last:
                return


def _read(sensors: Sequence[Sensor]) -> dict[str, float]:
    values: dict[str, float] = {}
    for sensor in sensors:
        with contextlib.suppress(Exception):  # whatever a sensor does, the others and the training go on
            values |= sensor()
    return values


def _append(path: Path, line: str) -> None:
    with contextlib.suppress(OSError), path.open("a") as file:
        file.write(line + "\n")


def _storage_line(values: dict[str, float]) -> str:
    forms = {"used_bytes": "used {}", "free_bytes": "free {}", "read_bytes_per_s": "read {}/s"}
    parts = [
        form.format(console.size(values[f"disk_{name}"]) if f"disk_{name}" in values else "unavailable")
        for name, form in (forms | {"write_bytes_per_s": "written {}/s"}).items()
    ]
    return f"{time.strftime('%Y-%m-%dT%H:%M:%SZ', time.gmtime())} disk {', '.join(parts)}"


def summary(columns: dict[str, hwstat.Column]) -> list[str]:
    """The lines for the pod's log. Interfaces that carried nothing are left out."""
    size, lines = console.size, []

    def show(column: str, form: Callable[[hwstat.Column], str]) -> str:
        return form(columns[column]) if column in columns else "unavailable"

    def percent(column: hwstat.Column) -> str:
        return f"{column.mean:.0f}% (peak {column.peak:.0f}%)"

    def total(name: str) -> str:
        return show(f"{name}_bytes_per_s", lambda column: size(column.total))

    for gpu in dict.fromkeys(name.partition("_")[0] for name in columns if name.startswith("gpu")):
        memory = show(f"{gpu}_memory_bytes", lambda column: size(column.peak))
        power = show(f"{gpu}_power_watts", lambda column: f"{column.mean:.0f} W")
        lines.append(f"{gpu}: use {show(f'{gpu}_use_percent', percent)}, peak memory {memory}, power {power}")
    lines.append(f"cpu: {show('cpu_percent', percent)} of the limit")
    lines.append(f"memory: {show('memory_percent', percent)} of the limit")
    lines.append(f"disk: read {total('disk_read')}, written {total('disk_write')}")
    for name, sent in hwstat.subjects(columns, "tx_bytes_per_s").items():
        if sent.total:
            lines.append(f"{name}: sent {total(f'{name}_tx')}, received {total(f'{name}_rx')}")
    for name in hwstat.subjects(columns, "sent_bytes_per_s"):
        errors = show(f"{name}_errors_per_s", lambda column: f"{column.total:.0f}")
        moved = f"sent {total(f'{name}_sent')}, received {total(f'{name}_received')}"
        lines.append(f"{name.replace('_rdma', ' RDMA')}: {moved}, errors {errors}")
    return lines
