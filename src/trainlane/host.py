"""What this machine or container allows, and how our processes start and end one another."""

import contextlib
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import psutil

from trainlane.errors import Interrupted


def _cgroup_files(root: Path, controller: str, name: str) -> Iterator[str]:
    """The text of a control file in our cgroup and each one above it, under v1 and v2."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controllers and controller not in controllers.split(","):
            continue
        own = Path(path.lstrip("/"))
        for folder in (own, *own.parents):
            with contextlib.suppress(OSError):
                yield (root / "sys/fs/cgroup" / controllers / folder / name).read_text()


def cpu_count(root: Path = Path("/")) -> int:
    """The cores that we may really use: the affinity mask, capped by the container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    v1 = zip(*(_cgroup_files(root, "cpu", f"cpu.cfs_{part}_us") for part in ("quota", "period")), strict=False)
    v2 = (text.split() for text in _cgroup_files(root, "cpu", "cpu.max"))
    for quota, period in (*v1, *v2):
        if quota.strip().isdigit():
            cores = min(cores, int(quota) // int(period))
    return max(cores, 1)


def oom_kills(root: Path = Path("/")) -> int:
    """How many processes of our cgroup the kernel has killed for want of memory."""
    for name in ("memory.events", "memory.oom_control"):
        for text in _cgroup_files(root, "memory", name):
            return int(dict(line.split() for line in text.splitlines()).get("oom_kill", 0))
    return 0


def python(module: str, *arguments: object) -> list[str]:
    """A command for one of our modules. -P keeps files in the working folder from shadowing packages."""
    return [sys.executable, "-P", "-u", "-m", module, *map(str, arguments)]


def quick_python(module: str, *arguments: object) -> list[str]:
    """The same, for a process that holds no tensors. Collecting garbage seldom saves a third of its imports' time."""
    start = (
        "import atexit, gc, runpy, sys; gc.set_threshold(200_000); atexit.register(gc.freeze); del sys.argv[:2]; "
        "runpy.run_module(sys.argv[0], run_name='__main__', alter_sys=True)"
    )
    return [sys.executable, "-P", "-u", "-c", start, "-m", module, *map(str, arguments)]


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
