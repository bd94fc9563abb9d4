"""A forked step is, to KFP, the process that it started. test_pipeline.py and test_faults.py run real steps so."""

import os
import subprocess
import sys
import tempfile

import psutil
import pytest

from tests.support.command import wait_for
from trainlane.pipelines import fork_server

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere each step is a plain process")

_STEP = """
import os, sys
print(os.getpid(), "trainlane.stages.train" in sys.modules, os.environ["GIVEN"], flush=True)
sys.exit(int(input()))
"""


@pytest.fixture(scope="module")
def executor():
    with tempfile.TemporaryDirectory() as scratch, fork_server.executor_command(scratch) as command:
        yield command


def start(command, folder):
    """Gives the process, the pid that runs the step, and whether that was forked."""
    (folder / "step.py").write_text(_STEP)
    arguments = ["--component_module_path", folder / "step.py", "--function_to_execute", "step"]
    variables = os.environ | {"GIVEN": "Zoë", "_KFP_RUNTIME": "true"}
    process = subprocess.Popen(
        [*command, *arguments], env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )
    pid, is_forked, given = next(line for line in process.stdout if line[0].isdigit()).split()
    assert given == "Zoë"
    return process, int(pid), is_forked == "True"


@pytest.mark.parametrize("code", [0, 3])
def test_a_step_has_the_commands_streams_variables_and_exit_code(executor, tmp_path, code):
    process, pid, is_forked = start(executor, tmp_path)
    process.communicate(f"{code}\n")
    assert (process.returncode, is_forked) == (code, True) and pid != process.pid


def test_whichever_of_the_two_is_killed_the_other_ends(executor, tmp_path):
    process, pid, _ = start(executor, tmp_path)
    with process:
        psutil.Process(pid).kill()
        assert process.wait(60) == 137
    process, pid, _ = start(executor, tmp_path)
    with process:
        process.kill()
        wait_for(lambda: not psutil.pid_exists(pid))


def test_without_a_server_the_plain_command_runs(executor, tmp_path):
    process, pid, is_forked = start(
        [f"{part}-gone" if part.endswith("/steps") else part for part in executor], tmp_path
    )
    process.communicate("0\n")
    assert (process.returncode, pid, is_forked) == (0, process.pid, False)
