"""Runs the installed `trainlane` command as a user would."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

from trainlane.workspace.layout import SHARED_HOST, VARIABLE

TRAINLANE = str(Path(sys.executable).parent / "trainlane")
ROOT = Path(__file__).parent.parent


def start(*arguments, env=None, **options):
    return subprocess.Popen(
        [TRAINLANE, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | (env or {}),
        **options,
    )


def finish(process, code=0, seconds=400):
    try:
        out, err = process.communicate(timeout=seconds)
    finally:
        process.kill()
    assert code is None or process.returncode == code, out + err
    assert "Traceback" not in out + err
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def trainlane(*arguments, code=0, **options):
    return finish(start(*arguments, **options), code)


def result(run):
    return json.loads(run.result.read_text())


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
