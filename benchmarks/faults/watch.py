"""Waiting for a run, and finding its processes."""

import contextlib
import time

import psutil

from trainlane.workspace.layout import SHARED_HOST, VARIABLE


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.03)
    return value


def processes(space, module="", **variables):
    """The processes that a pipeline in this workspace started: all, or those of a module, with these variables."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            given, command = process.environ(), process.cmdline()
            is_ours = given.get(VARIABLE) == str(space.root) or given.get(SHARED_HOST, "").startswith(f"{space.root}/")
            runs_module = not module or ("-m" in command and command[command.index("-m") + 1] == module)
            if is_ours and runs_module and all(given.get(key) == str(value) for key, value in variables.items()):
                found.append(process)
    return found
