"""What our container uses and may use, under cgroup v1 and v2. Outside one, the machine's values are used."""

import re
from pathlib import Path

import psutil

from trainlane import host
from trainlane.node.sysfs import SYS, text


class Cgroup:
    def __init__(self, sysfs: Path = SYS, membership: Path = Path("/proc/self/cgroup")) -> None:
        self._place = sysfs, membership
        self._cpu = self._files("cpuacct", "cpuacct.usage") or self._files("", "cpu.stat")
        self._memory = self._files("memory", "memory.usage_in_bytes") or self._files("", "memory.current")
        self._io = self._files("blkio", "blkio.throttle.io_service_bytes") or self._files("", "io.stat")

    def _files(self, controller: str, name: str) -> list[Path]:
        return host.cgroup_files(controller, name, *self._place)

    def cores(self) -> float:
        return host.cpu_quota(*self._place)

    def memory_limit(self) -> int:
        return host.memory_limit(*self._place)

    def cpu_seconds(self) -> float:
        if not self._cpu:
            times = psutil.cpu_times()
            return times.user + times.nice + times.system
        content = self._cpu[0].read_text()
        return int(content) / 1e9 if self._cpu[0].name == "cpuacct.usage" else _sum("usage_usec ", content) / 1e6

    def memory(self) -> int:
        """Less the cache that the kernel can drop, as Kubernetes counts it."""
        if not self._memory:
            machine = psutil.virtual_memory()
            return machine.total - machine.available
        file = self._memory[0]
        key = "inactive_file " if file.name == "memory.current" else "total_inactive_file "
        return max(int(file.read_text()) - _sum(key, text(file.with_name("memory.stat"))), 0)

    def disk_bytes(self) -> tuple[int, int]:
        """Read from and written to block devices. Network storage shows in the interfaces instead."""
        if content := text(self._io[0]).removeprefix("Total 0") if self._io else "":
            return _sum("(?:rbytes=|Read )", content), _sum("(?:wbytes=|Write )", content)
        disks = psutil.disk_io_counters()
        if disks is None:
            raise OSError("no disk has counters")
        return disks.read_bytes, disks.write_bytes


def _sum(key: str, content: str) -> int:
    return sum(map(int, re.findall(rf"\b{key}(\d+)", content)))
