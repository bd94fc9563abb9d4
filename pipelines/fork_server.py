"""Imports what the steps share once, and forks a process for each. That saves half a second a step.

KFP still runs each step's command. Its Python is `fork_client`, which hands over its arguments, environment and
standard streams, and ends as the forked process does.
"""

import contextlib
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from trainlane import host

EXECUTOR = "kfp.dsl.executor_main"
_PRELOADED = (
    "kfp.dsl.executor",
    *(f"trainlane.stages.{name}" for name in ("plan", "download", "shard", "train", "evaluate", "promote")),
    "trainlane.report.page",
)


@contextlib.contextmanager
def executor_command(scratch: str) -> Iterator[list[str]]:
    """Yields what to run in place of `python3 -m EXECUTOR`. Only we can reach into `scratch`."""
    plain, address = host.quick_python(EXECUTOR), f"{scratch}/steps"
    if sys.platform != "linux" or len(os.fsencode(address)) > 100:  # forking is unsafe, or no socket can lie there
        yield plain
        return
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        server = subprocess.Popen(
            host.quick_python(__name__, listener.fileno()),
            env=os.environ | {"_KFP_RUNTIME": "true"},
            stdin=subprocess.PIPE,  # it closes when we die, however that happens
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,  # if it fails, the plain command runs, and shows why
            pass_fds=[listener.fileno()],
        )
    with server:
        yield [sys.executable, "-I", "-S", str(Path(__file__).with_name("fork_client.py")), address, *plain]


def _serve(listener: socket.socket) -> socket.socket | None:
    """Returns in each forked process, with its client. The steps run one after another."""
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        client, _ = listener.accept()
        if not (pid := os.fork()):
            return client
        with client, contextlib.suppress(OSError):
            client.sendall(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    return None


def _become_step(client: socket.socket) -> None:
    client.sendall(b"?")
    for number, descriptor in enumerate(socket.recv_fds(client, 1, 3)[1]):
        os.dup2(descriptor, number)
        os.close(descriptor)
    with client.makefile("rb") as stream:
        command, variables = json.loads(stream.readline())
    os.environ.clear()
    os.environ.update(variables)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    host.when_closed(client.detach(), lambda: os.kill(os.getpid(), signal.SIGKILL))
    sys.argv = command[command.index(EXECUTOR) :]
    runpy.run_module(EXECUTOR, run_name="__main__", alter_sys=True)


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # they go to the whole group, and are for the step
        signal.signal(number, lambda *_: None)
    with socket.socket(fileno=int(sys.argv[1])) as listener:
        for module in _PRELOADED:
            importlib.import_module(module)
        client = _serve(listener)
    if client:
        _become_step(client)


if __name__ == "__main__":
    main()
