"""`cp` and pvc:// workspaces, with the real agent as a process in place of its pod. tests/cluster has the pod."""

import contextlib
import os
import random

import pytest

from tests.support import samples, steps
from tests.support.command import wait_for
from trainlane import client
from trainlane.client import copying, remotely
from trainlane.client.cleaning import clean
from trainlane.remote import address, pod
from trainlane.remote.channel import Channel
from trainlane.workspace import Workspace

MIB = 1 << 20


@pytest.fixture
def volume(tmp_path, monkeypatch):
    (folder := tmp_path / "volume").mkdir()
    for module in (address, copying, remotely):
        monkeypatch.setattr(module, "MOUNT", str(folder))
    monkeypatch.setattr(pod, "connected", lambda claim: copying._on_this_machine())
    monkeypatch.chdir(tmp_path)
    return folder


@pytest.fixture
def photos(tmp_path):
    chance = random.Random(0)
    files = {
        "cat/é 1.jpg": chance.randbytes(100),
        "cat/empty": b"",
        ".state/x": b"x",
        "large": chance.randbytes(5 * MIB),
    }
    samples.write(folder := tmp_path / "photos", files | {os.fsdecode(b"latin-\xe9"): b"y"})
    (folder / "none").mkdir()
    (folder / "linked").symlink_to("cat")
    (folder / "cat/circle").symlink_to("..")
    return folder


def expected(photos):
    files = samples.files_of(photos)
    return files | {name.replace("cat/", "linked/"): content for name, content in files.items() if "cat/" in name}


@contextlib.contextmanager
def meddling(monkeypatch, change):
    """`change` gets the number and the bytes of each piece that this end sends."""
    send, pieces = Channel.send_data, iter(range(99))
    with monkeypatch.context() as patch:
        patch.setattr(Channel, "send_data", lambda self, data: send(self, change(next(pieces), data)))
        yield


def test_a_folder_goes_there_and_back_and_only_changes_are_sent_again(volume, photos, tmp_path):
    made = client.cp("photos", "pvc://claim/data/photos")
    assert (made.target, made.files, made.transferred) == ("pvc://claim/data/photos", 7, made.bytes)
    assert samples.files_of(volume / "data/photos") == expected(photos) and (volume / "data/photos/none").is_dir()
    (photos / ".state/x").write_bytes(b"z")
    (volume / "data/photos/mine").write_bytes(b"kept")
    assert client.cp("photos/", "pvc://claim/data/").transferred == 1
    assert client.cp("pvc://claim/data/photos", "back").files == 8
    assert samples.files_of(tmp_path / "back") == expected(photos) | {"mine": b"kept"}
    assert os.listdir(volume / "data") == ["photos"]  # noqa: PTH208


@pytest.mark.parametrize(
    ("source", "target", "file"),
    [
        ("photos/large", "pvc://claim", "volume/large"),
        ("photos/large", "pvc://claim/old", "volume/old/large"),
        ("photos/large", "pvc://claim/old/a", "volume/old/a"),
        ("photos", "pvc://claim/", "volume/photos/large"),
        ("pvc://claim/old", ".", "old/a"),
        ("photos/large", "here", "here"),
    ],
)
def test_where_a_copy_goes(volume, photos, tmp_path, source, target, file):
    samples.write(volume, {"old/a": b"a"})
    client.cp(source, target)
    assert (tmp_path / file).read_bytes() == (b"a" if source.endswith("old") else (photos / "large").read_bytes())


@pytest.mark.parametrize("changes", [False, True])
def test_an_interrupted_copy_shows_nothing_and_goes_on_where_it_was(volume, photos, monkeypatch, changes):
    def interrupt(number, data):
        if number == 6:
            wait_for(lambda: any(file.stat().st_size > 2 * MIB for file in volume.rglob("large")))
            raise KeyboardInterrupt
        return data

    with meddling(monkeypatch, interrupt), pytest.raises(KeyboardInterrupt):
        client.cp("photos", "pvc://claim/photos")
    assert not (volume / "photos").exists()
    if changes:
        (photos / "large").write_bytes(b"!" + (photos / "large").read_bytes()[1:])
        (photos / ".state/x").unlink()
    made = client.cp("photos", "pvc://claim/photos")
    assert made.transferred >= 5 * MIB if changes else 0 < made.transferred < 3 * MIB
    assert samples.files_of(volume / "photos") == expected(photos) and len(list(volume.iterdir())) == 1


def test_damage_on_the_way_is_found(volume, photos, monkeypatch):
    with meddling(monkeypatch, lambda n, data: data[::-1]), pytest.raises(client.TrainlaneError, match="checksum"):
        client.cp("photos", "pvc://claim/photos")
    assert not (volume / "photos").exists()


@pytest.mark.parametrize(
    ("source", "target", "said"),
    [
        ("nothing", "pvc://claim/x", "There is no file or folder nothing"),
        ("pvc://claim/nothing", "x", "There is no file or folder pvc://claim/nothing"),
        ("photos", "pvc://claim/file", "pvc://claim/file is a file"),
        ("photos", "pvc://claim/file/x", "pvc://claim/file is a file"),
        ("photos", "pvc://claim/../x", "should be pvc://CLAIM/PATH"),
        ("photos", "pvc://", "should be pvc://CLAIM/PATH"),
        ("photos", "s3://bucket/x", "takes paths"),
        ("pvc://a/x", "pvc://b/x", "Only one of the two"),
    ],
)
def test_a_copy_that_cannot_be_made_is_refused(volume, photos, source, target, said):
    (volume / "file").write_text("mine")
    with pytest.raises(client.InputError, match=said):
        client.cp(source, target)
    assert samples.files_of(volume) == {"file": b"mine"}


def test_the_commands_answer_as_they_do_where_the_workspace_is_mounted(volume, digits, tmp_path):
    space, far = Workspace.at(volume / "team"), "pvc://claim/team"
    for seed in (1, 2):
        given = ["model.name=mnist-cnn", "train.max_steps=1", "gate.metric=loss", "gate.no_worse=false"]
        steps.run(space, f"run-{seed}", f"data.source={digits}", *given, f"train.seed={seed}")
    assert client.rollback("quickstart", workspace=far).version == "v0001"
    for listing in (client.runs, client.models, lambda **where: list(client.logs("run-1", **where))):
        assert listing(workspace=far) == listing(workspace=space.root) != []
    page = client.report("run-1", workspace=far)
    assert (tmp_path / "run-1-report.html").read_text() == page.html and "run-1" in page.html
    with pytest.raises(client.InputError, match=r"There is no run 'run-3' in pvc://claim/team\."):
        client.stop("run-3", workspace=far)
    assert clean(lambda offered: True, days=0, workspace=far) == [space.run("run-2").path]
    with pytest.raises(client.InputError, match="takes no pvc:// path"):
        client.run("quickstart", workspace=far)
