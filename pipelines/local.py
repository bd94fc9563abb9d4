"""Runs the compiled pipeline through kfp.local. The first line of standard input gives its arguments.

This is a process of its own, because kfp.local replaces `print` and the logging handlers as it goes.
"""

import functools
import json
import os
import shlex
import signal
import sys
import tempfile
import warnings

from trainlane import host
from trainlane.pipelines import COMPILED, fork_server


def _adapt(scratch: str, executor: list[str], command: list[str], _: str) -> list[str]:
    """Run a step with our interpreter. KFP's own way rewrites `python3` in users' paths too, and does not quote."""
    shell, flags, script, *rest = command
    script = script.replace("mktemp -d", f"mktemp -d {shlex.quote(scratch)}/XXXXXX", 1)  # KFP never removes it
    return [shell, flags, script.replace(f"python3 -P -m {fork_server.EXECUTOR}", shlex.join(executor), 1), *rest]


def main() -> int:
    arguments = json.loads(sys.stdin.readline())
    # Signals go to the whole group. The step cleans up, and we wait for it.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    host.when_closed(0, lambda: os.killpg(0, signal.SIGTERM))
    warnings.simplefilter("ignore")  # about images and volumes, which mean nothing here
    with tempfile.TemporaryDirectory(prefix="trainlane-") as scratch, fork_server.executor_command(scratch) as executor:
        from kfp import components, local  # while the server does its own imports
        from kfp.local import subprocess_task_handler

        subprocess_task_handler.replace_python_executable = functools.partial(_adapt, scratch, executor)
        # KFP deletes its "workspace" afterwards, so that must never be ours.
        local.init(local.SubprocessRunner(use_venv=False), f"{scratch}/artifacts", f"{scratch}/workspace")
        try:
            components.load_component_from_file(str(COMPILED))(**arguments)
        except RuntimeError as error:
            print(error)
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
