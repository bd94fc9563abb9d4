"""The GPU kit's runner and its wheels. The checks themselves are `make test-gpu`."""

import json
import os
import subprocess
import sys
import time
import zipfile

import psutil
import pytest

from benchmarks.kit import DETAILS, PYTHON_FILE, gather, runner
from tests.support.command import ROOT

# Its child leaves the session, as nodes and ranks do.
HANG = """
import subprocess, sys, time
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
print("child", child.pid)
time.sleep(600)
"""


def run(folder, scripts, budget=600):
    checks = [runner.Check(name, ["-c", code], seconds) for name, (code, seconds) in scripts.items()]
    results = runner.Results(folder / "results", "kit", checks)
    runner.run(checks, results, folder, dict(os.environ), 1, time.monotonic() + budget)
    return json.loads((folder / "results/kit.json").read_text())["checks"], (folder / "results/kit.log").read_text()


def statuses(checks):
    return [check["status"] for check in checks.values()]


def test_checks_go_on_after_a_failure_and_a_hang_and_results_are_written_meanwhile(tmp_path):
    copy = f"import os, shutil; shutil.copy({str(tmp_path / 'results/kit.json')!r}, os.environ[{DETAILS!r}])"
    checks, log = run(tmp_path, {"fails": ("1 / 0", 60), "hangs": (HANG, 4), "reads": (copy, 60), "last": ("", 60)})
    assert statuses(checks) == ["failed", "timed out", "passed", "passed"]
    meanwhile = checks["reads"]["details"]["checks"]
    assert statuses(meanwhile)[:2] == ["failed", "timed out"] and meanwhile["last"]["status"] == "not run"
    assert "[fails] ZeroDivisionError" in log
    child = int(log.partition("[hangs] child")[2].split()[0])
    assert not [p for p in psutil.process_iter(["status"]) if p.pid == child and p.info["status"] != "zombie"]


def test_the_budget_ends_a_check_and_the_rest_are_listed(tmp_path):
    checks, _ = run(tmp_path, {"hangs": (HANG, 600), "never": ("", 60)}, budget=1)
    assert statuses(checks) == ["out of time", "not run"]


def make_test_gpu(folder, *variables):
    command = ["make", "test-gpu", f"PYTHON={sys.executable}", f"KIT={folder}", f"RESULTS={folder}", *variables]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True)
    assert done.returncode
    return json.loads((folder / "test-gpu.json").read_text())["checks"], done.stdout.decode()


def test_without_a_gpu_the_tests_that_need_one_fail(tmp_path):
    checks, _ = make_test_gpu(tmp_path, "CHECKS=machine batches")
    assert statuses(checks) == ["failed", "failed"]
    on_gpu = [test["status"] for name, test in checks["batches"]["details"].items() if "cuda" in name]
    assert set(on_gpu) == {"failed"}


def test_a_kit_for_another_python_is_refused(tmp_path):
    (tmp_path / PYTHON_FILE).write_text("2.7\n")
    checks, output = make_test_gpu(tmp_path)
    assert set(statuses(checks)) == {"not run"} and "The kit is for Python 2.7" in output


def test_bitsandbytes_keeps_the_libraries_for_one_cuda_and_the_cpu(tmp_path):
    kept = ["b/__init__.py", "b/libbitsandbytes_cpu.so", "b/libbitsandbytes_cuda130.so", "b.dist-info/RECORD"]
    names = ["b/libbitsandbytes_cuda128.so", "b/libbitsandbytes_rocm70.so", *kept]
    with zipfile.ZipFile(tmp_path / "whole.whl", "w") as wheel:
        for name in names:
            wheel.writestr(name, "".join(f"{listed},,\n" for listed in names))
    gather.keep_one_cuda(tmp_path / "whole.whl", tmp_path / "part.whl", "13")
    with zipfile.ZipFile(tmp_path / "part.whl") as wheel:
        assert wheel.namelist() == kept == wheel.read(kept[-1]).decode().replace(",", "").split()
    with pytest.raises(SystemExit, match="no library for CUDA 11"):
        gather.keep_one_cuda(tmp_path / "whole.whl", tmp_path / "part.whl", "11")
