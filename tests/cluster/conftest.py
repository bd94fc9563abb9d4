import fcntl
import os
import time

import pytest

from tests.cluster.api import Api, state
from tests.cluster.project import Project
from tests.cluster.pytorchjobs import PyTorchJobs
from tests.cluster.trainjobs import TrainJobs


def pytest_configure(config):
    config.addinivalue_line("markers", "alone: disturbs the whole cluster, so nothing runs beside it")


def pytest_collection_modifyitems(items):
    """The longest start first. The failures, which are timed, come when those have freed the cores."""
    turns = {
        "test_runs.py": 0,
        "test_laptop.py": 1,
        "test_portability.py": 1,
        "test_life_cycle.py": 2,
        "test_failures.py": 4,
    }
    items.sort(key=lambda item: (bool(item.get_closest_marker("alone")), turns.get(item.path.name, 3)))


def pytest_terminal_summary(terminalreporter):
    reports = [report for kind in ("passed", "failed") for report in terminalreporter.getreports(kind)]
    terminalreporter.section("measured")
    for name, value in sorted(pair for report in reports for pair in report.user_properties):
        terminalreporter.line(f"{name}: {value}")


@pytest.fixture
def api(request):
    if "TRAINLANE_BED" not in os.environ:
        pytest.exit("These tests need the test bed. Run them with tests/cluster/run.sh.")
    with (state() / "tests.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if request.node.get_closest_marker("alone") else fcntl.LOCK_SH)
        yield Api()


@pytest.fixture
def empty_project(api, request):
    project = getattr(request, "param", Project)(api)
    yield project
    print(project.account_of_pods())  # shown when the test fails
    project.remove()


@pytest.fixture
def project(empty_project):
    empty_project.set_up()
    return empty_project


@pytest.fixture
def operator(empty_project):
    with PyTorchJobs(empty_project) as controller:
        yield controller


@pytest.fixture
def trainer(empty_project):
    with TrainJobs(empty_project) as controller:
        yield controller


@pytest.fixture
def within(record_property):
    """`within(limit, what, since)` records the seconds that have passed, and holds them to the limit."""

    def check(limit, what, since):
        seconds = time.time() - since
        record_property(what, f"{seconds:.1f} s (limit {limit} s)")
        assert seconds <= limit, what

    return check
