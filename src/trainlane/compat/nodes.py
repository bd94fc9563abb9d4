"""Which node this is, and where the first one listens."""

import contextlib
import ipaddress
import os
import socket
from collections.abc import Iterator
from pathlib import Path

import psutil
from filelock import Timeout

from trainlane.errors import InputError
from trainlane.workspace.files import lock, write_text

# The training operator sets the first, and RANK counts nodes wherever an entry point runs before torchrun.
_RANKS = ("PET_NODE_RANK", "NODE_RANK", "JOB_COMPLETION_INDEX", "SLURM_NODEID", "RANK")
_ADDRESSES = ("PET_MASTER_ADDR", "MASTER_ADDR")


def _first_set(names: tuple[str, ...]) -> tuple[str, str]:
    return next(((name, os.environ[name]) for name in names if os.environ.get(name)), ("", ""))


def _own_address(interfaces: list[str]) -> str:
    for entry in (entry for name in interfaces for entry in psutil.net_if_addrs().get(name, [])):
        if entry.family == socket.AF_INET:
            return entry.address
    try:
        address = socket.gethostbyname(socket.gethostname())  # a pod's name means nothing to other pods
    except OSError:
        return socket.gethostname()
    return socket.gethostname() if ipaddress.ip_address(address).is_loopback else address


@contextlib.contextmanager
def place(nodes: int, folder: Path, interfaces: list[str]) -> Iterator[tuple[int, str]]:
    """Yields this node's number and the first one's address: the scheduler's, or else by order of arrival."""
    (name, number), (_, address) = _first_set(_RANKS), _first_set(_ADDRESSES)
    if nodes == 1:
        yield 0, "127.0.0.1"
    elif number and address:
        if not number.isdigit() or int(number) >= nodes:
            raise InputError(f"{name} is {number}, but with NNODES={nodes} it should be from 0 to {nodes - 1}.")
        yield int(number), address
    else:
        with _by_arrival(nodes, folder, interfaces) as found:
            yield found


@contextlib.contextmanager
def _by_arrival(nodes: int, folder: Path, interfaces: list[str]) -> Iterator[tuple[int, str]]:
    """Each number is a lock, which its holder's death frees. So the address is always that of a live node."""
    with contextlib.ExitStack() as held:
        with lock(folder / "arriving.lock"):
            for number in range(nodes):
                with contextlib.suppress(Timeout):
                    held.enter_context(lock(folder / f"node-{number}.lock").acquire(timeout=0))
                    break
            else:
                raise InputError(
                    f"{nodes} nodes already use this SHARED_PATH and MASTER_PORT. Check NNODES, or change the port."
                )
            if number == 0:
                write_text(folder / "address", _own_address(interfaces))
            address = (folder / "address").read_text()
        yield number, address
