"""A pytest plugin that tells each result at once, as the process may be killed before its summary."""

import json
import os
from pathlib import Path

import pytest

from benchmarks.kit import DETAILS, ON_GPU

_tests = {}


def _save():
    Path(os.environ[DETAILS]).write_text(json.dumps(_tests))


def pytest_collectreport(report):
    if report.failed:
        print(f"\n{report.longreprtext}")


def pytest_collection_finish(session):
    _tests.update({item.nodeid: {"status": "not run"} for item in session.items})
    _save()


def pytest_runtest_logstart(nodeid):
    _tests[nodeid] = {"status": "unfinished", "seconds": 0}
    _save()


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and ON_GPU:
        report.outcome, report.longrepr = "failed", f"A GPU was asked for, so nothing may be skipped: {report.longrepr}"
    return report


@pytest.hookimpl(trylast=True)
def pytest_runtest_logreport(report):
    test = _tests[report.nodeid]
    test.update(report.user_properties, seconds=round(test["seconds"] + report.duration, 1))
    if report.when == "call" or not report.passed:
        test["status"] = report.outcome
    if report.failed:
        print(f"\n{report.longreprtext}\n{report.capstdout}{report.capstderr}")
    _save()
