"""One workspace through two NFS clients, with the default caching. Either remembers a missing file for 30 s."""

import threading
import time
from pathlib import Path

import pytest
from filelock import Timeout

from tests.vm import nodes
from trainlane.errors import TrainlaneError
from trainlane.workspace import AttemptFolder, Workspace
from trainlane.workspace.files import lock
from trainlane.workspace.models import ModelFolder
from trainlane.workspace.records import STOPPED_EARLY, Failure, Lease, Outcome


@pytest.fixture
def here(tmp_path):
    return Workspace(Path("/a", tmp_path.name))


def there(path):
    return Path("/b", *path.parts[2:])


def test_the_second_client_does_remember_a_missing_file(here):
    here.root.mkdir()
    assert not there(here.root / "file").exists()
    (here.root / "file").touch()
    assert not there(here.root / "file").exists()


def test_a_node_sees_the_outcome_that_its_machine_has_just_found_missing(here, tmp_path):
    attempt = nodes.new_attempt(here, "train")
    node = nodes.start(AttemptFolder(there(attempt.path)), tmp_path)
    nodes.until_started(tmp_path, node)
    assert not there(attempt.outcome).exists()  # as a step does that runs beside the node
    Outcome(finished=True).save(attempt.outcome)
    (tmp_path / "end").touch()
    assert node.wait(120) == 0 and not attempt.failures()


def test_a_node_hears_a_request_to_stop_before_its_cache_expires(here, tmp_path):
    attempt = nodes.new_attempt(here, "train")
    node = nodes.start(AttemptFolder(there(attempt.path)), tmp_path)
    nodes.until_started(tmp_path, node)
    time.sleep(1)
    Failure(cause="preempted", message="was stopped").leave(attempt.save_request)
    assert node.wait(20) == STOPPED_EARLY


def test_a_lease_holds_while_it_is_renewed_and_ends_at_once(here):
    attempt = nodes.new_attempt(here, "train")
    seen = AttemptFolder(there(attempt.path))

    def renew():
        for beat in range(100):
            Lease(attempt=attempt.name, beat=beat).save(attempt.run.lease, durable=False)

    (renewing := threading.Thread(target=renew)).start()
    while renewing.is_alive():
        seen.check_lease()
    Lease(attempt="train-2", beat=0).save(attempt.run.lease)
    with pytest.raises(TrainlaneError, match="replaced"):
        seen.check_lease()


def test_a_node_ends_when_its_lease_is_replaced(here, tmp_path):
    attempt = nodes.new_attempt(here, "train")
    node = nodes.start(AttemptFolder(there(attempt.path)), tmp_path)
    nodes.until_started(tmp_path, node)
    time.sleep(1)
    Lease(attempt="train-2", beat=0).save(attempt.run.lease)
    assert node.wait(20) == 1


def test_a_lock_holds_on_both_clients(here):
    path = here.run("run").step_lock
    with lock(path), pytest.raises(Timeout):
        lock(there(path)).acquire(timeout=0)
    with lock(there(path)).acquire(timeout=0):
        pass


def test_the_other_client_sees_each_published_version_at_once(here):
    ours, theirs = (ModelFolder(Workspace(root), "model") for root in (here.root, there(here.root)))
    ours.path.mkdir(parents=True)
    assert theirs.current_version() is None
    for version in ("v0001", "v0002"):
        (ours.path / version).mkdir()
        (ours.path / version / "provenance.json").touch()
        ours._link(version)
        assert theirs.current_version() == version


def test_nfs_has_all_that_a_run_needs(here, capsys):
    from trainlane.workspace import requirements

    requirements.check(here.root, needs_links=True)
    assert not capsys.readouterr().out
