"""What this machine or container allows, and how our processes start and end one another."""

import atexit
import contextlib
import gc
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import psutil

from trainlane.errors import Interrupted

_SYS, _MEMBERSHIP = Path("/sys"), Path("/proc/self/cgroup")
_GC_THRESHOLD = 200_000


def _text(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text()
    return ""


def cgroup_files(controller: str, name: str, sysfs: Path = _SYS, membership: Path = _MEMBERSHIP) -> list[Path]:
    """A control file in our cgroup and in each above it. Version 2 has no controller's name."""
    return [
        path
        for _, controllers, own in (line.split(":", 2) for line in _text(membership).splitlines())
        if controller in controllers.split(",")
        for folder in (Path(own.lstrip("/")), *Path(own.lstrip("/")).parents)
        if os.access(path := sysfs / "fs/cgroup" / controllers / folder / name, os.R_OK)
    ]


def cpu_quota(sysfs: Path = _SYS, membership: Path = _MEMBERSHIP) -> float:
    """The cores that we may really use: the affinity mask, capped by the container's quota."""
    quotas = [_text(path).split() for path in cgroup_files("", "cpu.max", sysfs, membership)]
    for path in cgroup_files("cpu", "cpu.cfs_quota_us", sysfs, membership):
        quotas.append(f"{_text(path)} {_text(path.with_name('cpu.cfs_period_us'))}".split())
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([allowed, *(int(pair[0]) / int(pair[1]) for pair in quotas if len(pair) == 2 and pair[0].isdigit())])


def cpu_count(root: Path = Path("/")) -> int:
    """The same, in whole cores."""
    return max(int(cpu_quota(root / "sys", root / "proc/self/cgroup")), 1)


def memory_limit(sysfs: Path = _SYS, membership: Path = _MEMBERSHIP) -> int:
    """The machine's memory, capped by the container's limit."""
    names = {"memory": "memory.limit_in_bytes", "": "memory.max"}
    limits = [_text(path).strip() for item in names.items() for path in cgroup_files(*item, sysfs, membership)]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdigit())])


def oom_kills() -> int:
    """How many processes of our cgroup the kernel has killed for want of memory."""
    for path in (*cgroup_files("", "memory.events"), *cgroup_files("memory", "memory.oom_control")):
        return int(dict(line.split() for line in _text(path).splitlines()).get("oom_kill", 0))
    return 0


def has_gpu_driver() -> bool:
    return any(Path("/dev", name).exists() for name in ("nvidiactl", "kfd", "dxg"))


def python(module: str, *arguments: object) -> list[str]:
    """A command for one of our modules. -P keeps files in the working folder from shadowing packages."""
    return [sys.executable, "-P", "-u", "-m", module, *map(str, arguments)]


def quick_python(module: str, *arguments: object) -> list[str]:
    """The same, for a process that does not train. Collecting garbage seldom saves a third of its imports' time."""
    start = (
        f"import atexit, gc, runpy, sys; gc.set_threshold({_GC_THRESHOLD}); atexit.register(gc.freeze); "
        "del sys.argv[:2]; runpy.run_module(sys.argv[0], run_name='__main__', alter_sys=True)"
    )
    return [sys.executable, "-P", "-u", "-c", start, "-m", module, *map(str, arguments)]


def collect_seldom() -> None:
    """What `quick_python` does, for a process that somebody else has started."""
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(gc.freeze)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])


def when_closed(descriptor: int, action: Callable[[], object]) -> None:
    """Act when the writer of a pipe is gone. That notices a parent's death, SIGKILL included."""

    def watch() -> None:
        while os.read(descriptor, 4096):
            pass
        action()

    threading.Thread(target=watch, daemon=True).start()


def send(processes: Iterable[psutil.Process], number: int = signal.SIGKILL) -> None:
    """Signal processes, some of which may have ended already."""
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def family(pid: int) -> list[psutil.Process]:
    """A process and its descendants."""
    try:
        process = psutil.Process(pid)
        return [process, *process.children(recursive=True)]
    except psutil.Error:
        return []


@contextlib.contextmanager
def on_signals(handler: Callable[[int], object], *numbers: int) -> Iterator[None]:
    """Handle signals for the length of a block. Only the main thread can, so others are left alone."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = {number: signal.signal(number, lambda got, _: handler(got)) for number in numbers}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)


def interruptible() -> contextlib.AbstractContextManager[None]:
    """Turn Ctrl-C and SIGTERM into an error, so that half-written files are cleared away."""

    def interrupt(number: int) -> None:
        raise Interrupted(f"Stopped by {signal.Signals(number).name}.")

    return on_signals(interrupt, signal.SIGTERM, signal.SIGINT)
