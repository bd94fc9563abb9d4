"""Counts a run's file operations in each stage, and holds the process that comes to a chosen one.

A fault can so be placed in a moment that lasts a millisecond, with no change to the product.
While their files exist, the workspace stalls and the scheduler does not answer.
"""

import os
import re
import sys
import time

FOLDER, WORKSPACE = os.environ["FAULT_FOLDER"], os.environ["FAULT_WORKSPACE"]
EVENTS = ("open", "os.rename", "os.mkdir")
STAGES = re.compile(
    re.escape(WORKSPACE)
    + r"/(?:(?P<download>downloads/\.?[0-9a-fp])|(?P<shard>datasets/\.[0-9a-f])"
    + r"|runs/[^/]+/(?:(?P<train>metrics\.jsonl)|(?P<save>checkpoints/\.step-.*partial)"
    + r"|(?P<export>\.model\..*partial)))"
)
_is_patched = False


def _exists(name: str) -> bool:
    return os.path.exists(f"{FOLDER}/{name}")  # noqa: PTH110


def _wait_while(name: str) -> None:
    while _exists(name):
        time.sleep(0.01)


def _allow_outages() -> None:
    """The local launcher has no API server, so its calls fail as the Kubernetes launcher's do without one."""
    global _is_patched
    if _is_patched or not (launcher := getattr(sys.modules.get("trainlane.launch.local"), "LocalLauncher", None)):
        return
    _is_patched = True

    def failing(method):
        def call(*arguments):
            if _exists("outage"):
                raise sys.modules["trainlane.launch.base"].Unreachable("connection refused")
            return method(*arguments)

        return call

    for name in ("submit", "status", "logs", "cancel"):
        setattr(launcher, name, failing(getattr(launcher, name)))


def _watch(event: str, arguments: tuple[object, ...]) -> None:
    if event not in (*EVENTS, "os.listdir", "os.scandir", "os.remove") or not str(arguments[0]).startswith(WORKSPACE):
        return
    _allow_outages()
    _wait_while("stall")
    if event not in EVENTS or not (match := STAGES.match(str(arguments[0]))):
        return
    if match.lastgroup == "train" and arguments[1] != "a":  # it is also read, as often as the timing has it
        return
    with open(f"{FOLDER}/{match.lastgroup}", "ab", buffering=0) as counter:  # noqa: PTH123
        counter.write(b".")
        moment = f"{match.lastgroup}-{counter.tell()}"
    if _exists(f"due-{moment}"):
        os.rename(f"{FOLDER}/due-{moment}", f"{FOLDER}/held-{moment}")  # noqa: PTH104
        _wait_while(f"held-{moment}")


sys.addaudithook(_watch)
