"""This node's GPUs: NVIDIA's through NVML, and AMD's through sysfs."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainlane.node.sysfs import Sysfs, names_in, text


@dataclass(frozen=True)
class Gpu:
    vendor: str
    name: str
    driver: str
    gauges: dict[str, Callable[[], float]]  # apart, since a model may lack any one of them


def find(sysfs: Sysfs) -> list[Gpu]:
    return _nvidia() or _amd(sysfs)


def _nvidia() -> list[Gpu]:
    with contextlib.suppress(Exception):  # no library, no driver, or two that do not match
        import pynvml

        pynvml.nvmlInit()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return [_nvidia_gpu(pynvml, handle) for handle in handles]
    return []


def _nvidia_gpu(nvml: Any, handle: object) -> Gpu:
    gauges = {
        "use_percent": lambda: nvml.nvmlDeviceGetUtilizationRates(handle).gpu,
        "memory_bytes": lambda: nvml.nvmlDeviceGetMemoryInfo(handle).used,
        "power_watts": lambda: nvml.nvmlDeviceGetPowerUsage(handle) / 1000,
    }
    return Gpu("nvidia", nvml.nvmlDeviceGetName(handle), nvml.nvmlSystemGetDriverVersion(), gauges)


def _amd(sysfs: Sysfs) -> list[Gpu]:
    """sysfs shows all of the host's cards, so only those whose render node we were given count."""
    drm, driver = sysfs.root / "class/drm", text(sysfs.root / "module/amdgpu/version")
    return [
        _amd_gpu(drm / name / "device", driver)
        for name in names_in(drm)
        if name.startswith("renderD")
        and text(drm / name / "device/vendor") == "0x1002"
        and (not sysfs.is_live or os.access(f"/dev/dri/{name}", os.R_OK))
    ]


def _amd_gpu(device: Path, driver: str) -> Gpu:
    meters = [*device.glob("hwmon/*/power1_average"), *device.glob("hwmon/*/power1_input")]
    gauges: dict[str, Callable[[], float]] = {
        "use_percent": lambda: int((device / "gpu_busy_percent").read_text()),
        "memory_bytes": lambda: int((device / "mem_info_vram_used").read_text()),
        "power_watts": lambda: int(meters[0].read_text()) / 1e6,
    }
    return Gpu("amd", text(device / "product_name") or "AMD GPU", driver, gauges)
