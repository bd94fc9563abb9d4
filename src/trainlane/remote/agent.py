"""The pod's two processes. One answers a single request on its standard streams, and the first ends with it."""

import fcntl
import inspect
import os
import pkgutil
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any

from trainlane import host
from trainlane.errors import InputError, explain
from trainlane.remote import transfer
from trainlane.remote.channel import PROTOCOL, Channel, Message, Pipes

_START_SECONDS = 120


def _wait(sign: Path) -> None:
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))  # a container's first process has no default
    deadline = time.monotonic() + _START_SECONDS
    while not sign.exists() and time.monotonic() < deadline:
        time.sleep(0.1)
    if sign.exists():
        fcntl.flock(os.open(sign, os.O_RDONLY), fcntl.LOCK_SH)


def _hold(sign: Path) -> None:
    """The lock comes before the name, and goes with this process."""
    fcntl.flock(os.open(first := sign.with_suffix(".new"), os.O_CREAT | os.O_WRONLY), fcntl.LOCK_EX)
    first.rename(sign)


def _end(*_: object) -> None:
    host.send(host.family(os.getpid())[1:])
    os._exit(0)


def _call(channel: Channel, request: Message) -> None:
    from pydantic_core import to_jsonable_python

    os.environ.update(request["variables"])
    answer: Any = pkgutil.resolve_name(request["function"])(**request["arguments"])
    if inspect.isgenerator(answer):
        for item in answer:
            channel.send(item=item)
        answer = None
    channel.send(answer=to_jsonable_python(answer, inf_nan_mode="constants"))


def _serve() -> None:
    os.umask(0o002)  # pods of other UIDs in our group write here too
    pipes = Pipes(0, os.dup(1), _end)
    os.dup2(2, 1)  # what a library prints must not get between the messages
    channel = Channel(pipes)

    def beat() -> None:
        try:
            while not pipes.is_silent:
                channel.heartbeat()
                time.sleep(1)
        finally:
            _end()

    threading.Thread(target=beat, daemon=True).start()
    try:
        request = channel.receive()
        if request["protocol"] != PROTOCOL:
            raise InputError("The image's Trainlane and this one do not fit together. Use the same release.")
        if "send" in request:
            transfer.send(channel, Path(request["send"]))
        elif "receive" in request:
            transfer.receive(channel, Path(request["receive"]), request["name"])
        else:
            _call(channel, request)
    except Exception as error:
        known = explain(error)
        channel.send(error=str(known or repr(error)), exit_code=known.exit_code if known else 1)
    while True:  # the pod goes with us, and would take our last message with it
        pipes.read(1)


if __name__ == "__main__":
    if sys.argv[1] == "wait":
        _wait(Path(sys.argv[2]))
    else:
        for path in sys.argv[2:]:
            _hold(Path(path))
        _serve()
