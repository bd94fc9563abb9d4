"""Servers that limit our requests, and S3 stores that are not as generous as AWS."""

import email.utils
import time
from types import SimpleNamespace

import pytest

from tests.support.hub import Hub
from tests.support.s3_server import S3Server
from trainlane.data.sources import fetch, rate_limits, s3, s3_upload
from trainlane.errors import InputError, TrainlaneError


@pytest.fixture
def pauses(monkeypatch):
    taken = []
    monkeypatch.setattr(rate_limits, "time", SimpleNamespace(sleep=taken.append, time=time.time))
    return taken


@pytest.fixture
def store(monkeypatch):
    with S3Server() as server:
        for name, value in server.variables.items():
            monkeypatch.setenv(name, value)
        server.objects["set/rows.txt"] = b"one\ntwo\n"
        yield server


def test_a_server_is_left_alone_for_as_long_as_it_asks(space, web, pauses):
    web.faults["/a.txt"] = [(429, "200"), (503, email.utils.formatdate(time.time() + 100, usegmt=True))]
    assert fetch(web.put("/a.txt", b"text"), space).transferred
    assert pauses == [200, pytest.approx(100, abs=30)]


@pytest.mark.parametrize(("fault", "longest"), [(429, 65), ((429, "300"), 900)])
def test_a_limit_that_never_lifts_is_named(space, web, pauses, fault, longest):
    web.faults["/a.txt"] = [fault] * 99
    with pytest.raises(TrainlaneError, match="goes on limiting our requests"):
        fetch(web.put("/a.txt", b"text"), space)
    assert longest - 5 < sum(pauses) <= longest


def test_the_hubs_window_is_waited_out(space, pauses, monkeypatch):
    with Hub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        hub.push("team/rows", {"rows.txt": b"one"})
        hub.limited = 1
        assert (fetch("hf://datasets/team/rows", space).path / "rows.txt").read_text() == "one"
    assert pauses == [280]


def test_a_public_bucket_needs_no_credentials(space, store, monkeypatch, tmp_path):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(InputError, match="AWS_ACCESS_KEY_ID"):
        s3.mirror("s3://bucket/set", space)
    store.is_public = True
    assert (s3.mirror("s3://bucket/set", space)[0] / "rows.txt").read_text() == "one\ntwo\n"


def test_one_object_needs_no_right_to_list(space, store):
    store.may_list = False
    assert s3.mirror("s3://bucket/set/rows.txt", space)[0].read_text() == "one\ntwo\n"
    with pytest.raises(InputError, match="AccessDenied"):
        s3.mirror("s3://bucket/set", space)


def test_an_object_that_arrives_damaged_is_fetched_again_and_never_kept(space, store):
    store.garbled = 3
    with pytest.raises(TrainlaneError, match="another checksum"):
        s3.mirror("s3://bucket/set/rows.txt", space)
    store.garbled = 1
    assert s3.mirror("s3://bucket/set/rows.txt", space)[0].read_text() == "one\ntwo\n"


def test_an_upload_has_no_checksum_that_a_store_may_refuse(store, tmp_path):
    (version := tmp_path / "v0001").mkdir()
    (version / "provenance.json").write_text("{}")
    s3_upload.publish(version, "s3://bucket/served")
    assert store.objects["served/v0001/provenance.json"] == b"{}"
