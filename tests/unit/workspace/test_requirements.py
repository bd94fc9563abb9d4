"""File systems that lack something are played by calls that fail as theirs do."""

import errno
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from trainlane.errors import InputError
from trainlane.workspace import files, requirements


def failing(number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    return fail


def test_a_local_disk_passes_and_is_left_clean(tmp_path, capsys):
    requirements.check(tmp_path, needs_links=True)
    assert not capsys.readouterr().out and not any((tmp_path / "runs").iterdir())


@pytest.mark.parametrize(("call", "words"), [("replace", "replace a file"), ("symlink_to", "symbolic link")])
def test_what_is_missing_is_named(tmp_path, monkeypatch, call, words):
    monkeypatch.setattr(Path, call, failing(errno.ENOSYS))
    with pytest.raises(InputError, match=words):
        requirements.check(tmp_path, needs_links=True)


def test_locks_that_are_missing_or_local_are_warned_of(tmp_path, monkeypatch, capsys):
    mount = SimpleNamespace(mountpoint=str(tmp_path), opts="rw,vers=3,nolock")
    monkeypatch.setattr(requirements.psutil, "disk_partitions", lambda all: [mount])
    requirements.check(tmp_path, needs_links=False)
    assert "mounted with nolock" in capsys.readouterr().out
    monkeypatch.setattr(requirements.fcntl, "flock", failing(errno.ENOSYS))
    requirements.check(tmp_path, needs_links=False)
    assert "has no flock" in capsys.readouterr().out


def test_an_export_survives_a_file_system_without_modes(tmp_path, monkeypatch):
    (tmp_path / "model").write_text("weights")
    monkeypatch.setattr(Path, "chmod", failing(errno.EPERM))
    files.seal(tmp_path)
    assert (tmp_path / "model").read_text() == "weights"
