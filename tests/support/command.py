"""Runs the installed `trainlane` command as a user would."""

import json
import os
import subprocess
import sys
from pathlib import Path

from benchmarks.faults.watch import processes as processes
from benchmarks.faults.watch import wait_for as wait_for

TRAINLANE = str(Path(sys.executable).parent / "trainlane")
ROOT = Path(__file__).parents[2]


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
