"""What is measured on a node, under the names of its columns. A name ending in `_per_s` is read as a counter."""

import functools
import math
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

from trainlane.node.cgroup import Cgroup
from trainlane.node.gpus import Gpu
from trainlane.node.sysfs import Sysfs, live_addresses, text

Sensor = Callable[[], dict[str, float]]

CPU = "cpu_percent"  # a counter too
_MAX_INTERFACES = 32
_ERRORS = (
    "counters/port_rcv_errors",
    "counters/port_xmit_discards",
    "counters/symbol_error",
    "counters/link_downed",
    "hw_counters/out_of_sequence",
    "hw_counters/packet_seq_err",
    "hw_counters/local_ack_timeout_err",
)
_CONGESTION = ("hw_counters/np_cnp_sent", "hw_counters/rp_cnp_handled")


def is_counter(column: str) -> bool:
    return column.endswith("_per_s") or column == CPU


def sensors(
    gpus: Sequence[Gpu], cgroup: Cgroup, folder: Path, sysfs: Sysfs, interfaces: Sequence[str], ports: Sequence[str]
) -> list[Sensor]:
    """`interfaces` and `ports` are those of the fabric. Without any ports, all active ones are watched."""
    cores, limit = cgroup.cores(), cgroup.memory_limit()
    watched = list(dict.fromkeys([*interfaces, *live_addresses()]))[:_MAX_INTERFACES]
    ports = ports or [f"{port.device}:{port.number}" for port in sysfs.ports() if port.state == "ACTIVE"]

    def memory() -> dict[str, float]:
        used = cgroup.memory()
        return {"memory_bytes": used, "memory_percent": 100 * used / limit}

    def space() -> dict[str, float]:
        usage = shutil.disk_usage(folder)
        return {"disk_used_bytes": usage.used, "disk_free_bytes": usage.free}

    return [
        *(
            functools.partial(_gauge, f"gpu{index}_{name}", gauge)
            for index, gpu in enumerate(gpus)
            for name, gauge in gpu.gauges.items()
        ),
        lambda: {CPU: 100 * cgroup.cpu_seconds() / cores},
        memory,
        space,
        lambda: dict(zip(("disk_read_bytes_per_s", "disk_write_bytes_per_s"), cgroup.disk_bytes(), strict=True)),
        functools.partial(_interfaces, watched),
        *(_rdma(sysfs, port) for port in ports),
    ]


def _gauge(column: str, read: Callable[[], float]) -> dict[str, float]:
    try:
        return {column: read()}
    except Exception:  # it may answer later, as a GPU that sleeps does, so it keeps its column
        return {column: math.nan}


def _interfaces(names: list[str]) -> dict[str, float]:
    counters = psutil.net_io_counters(pernic=True)
    values: dict[str, float] = {}
    for name in filter(counters.__contains__, names):
        values[f"{name}_rx_bytes_per_s"] = counters[name].bytes_recv
        values[f"{name}_tx_bytes_per_s"] = counters[name].bytes_sent
    return values


def _rdma(sysfs: Sysfs, port: str) -> Sensor:
    """The NIC moves RDMA traffic by itself, so the interface's counters do not show it."""
    device, _, number = port.partition(":")
    folder = sysfs.root / "class/infiniband" / device / "ports" / number
    sources = {
        "received_bytes": (4, ("counters/port_rcv_data",)),  # these two count in words of four bytes
        "sent_bytes": (4, ("counters/port_xmit_data",)),
        "errors": (1, _ERRORS),
        "congestion": (1, _CONGESTION),
    }
    readable = {
        f"{port}_rdma_{quantity}_per_s": (scale, files)
        for quantity, (scale, names) in sources.items()
        if (files := [folder / name for name in names if text(folder / name).isdigit()])
    }
    return lambda: {
        column: scale * sum(int(file.read_text()) for file in files) for column, (scale, files) in readable.items()
    }
