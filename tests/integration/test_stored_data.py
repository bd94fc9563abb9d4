"""Downloads and datasets hold what their keys say, whatever has happened to them or to their source."""

import hashlib
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import samples, steps
from tests.support.s3_server import S3Server
from trainlane import client
from trainlane.client.cleaning import clean
from trainlane.data.images import sharding
from trainlane.data.sources import archives, credentials, fetch, http
from trainlane.errors import InputError, TrainlaneError


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(http, "_FIRST_PAUSE", 0)


@pytest.fixture
def photos(tmp_path):
    return samples.class_folders(tmp_path / "photos", {"cat": 10, "dog": 10})


@pytest.fixture
def s3(monkeypatch):
    with S3Server() as server:
        for name, value in server.variables.items():
            monkeypatch.setenv(name, value)
        yield server


def count(dataset):
    return sum(split.samples for split in samples.manifest(dataset).splits.values())


def archive_of(folder):
    return samples.tar_bytes(samples.files_of(folder))


@pytest.mark.parametrize("query", [f"{name}={{}}.tar&token=t0ken" for name in ("file", "key", "author", "exp", "st")])
def test_two_signed_urls_of_one_path_never_share_a_download(space, web, tmp_path, query):
    web.put("/get", b"")
    urls = {}
    for name in "AB":
        folder = samples.class_folders(tmp_path / name, {f"{name}1": 3, f"{name}2": 3})
        urls[name] = web.put(f"/get?{query.format(name)}", archive_of(folder))
    assert samples.manifest(samples.prepared(urls["A"], space)).classes == ["A1", "A2"]
    web.heads, web.faults["/get"] = False, [503] * 99
    with pytest.raises(TrainlaneError, match="503"):
        samples.prepared(urls["B"], space)
    web.faults.clear()
    assert samples.manifest(samples.prepared(urls["B"], space)).classes == ["B1", "B2"]


def test_two_signed_urls_at_once(space, web, monkeypatch):
    web.delay, _ = 0.3, web.put("/get", b"")
    urls = [web.put(f"/get?file={name}&token=t0ken", samples.tar_bytes({"name": name.encode()})) for name in "AB"]
    monkeypatch.setenv("TRAINLANE_SIGNED_URLS", " ".join(urls))
    with ThreadPoolExecutor() as pool:
        found = pool.map(lambda url: (fetch(credentials.redact(url), space).path / "name").read_text(), urls)
    assert list(found) == ["A", "B"]
    with pytest.raises(InputError, match="stands for 2 different"):
        fetch(f"{web.url}/get", space)


def test_a_url_that_is_signed_anew_is_not_downloaded_again(space, web, photos):
    url = web.put("/photos.tgz", archive_of(photos))
    for day in "12":
        samples.prepared(f"{url}?versionId=7&X-Amz-Date={day}&X-Amz-Expires=60&X-Amz-Signature=5ig{day}", space)
    assert len(web.transfers) == 1


def delete(file):
    file.unlink()


def swap(file):
    """For another valid image, with the same size and time."""
    before = file.stat()
    file.write_bytes(samples.dot(9).ljust(before.st_size, b"\0"))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("harm", [delete, swap])
@pytest.mark.parametrize("route", ["url", "url with a checksum", "archive", "s3", "archive on s3"])
def test_a_damaged_download_is_fetched_again(space, web, s3, photos, tmp_path, route, harm):
    content = archive_of(photos)
    (tmp_path / "photos.tgz").write_bytes(content)
    s3.objects = {"photos.tgz": content} | {f"photos/{name}": data for name, data in samples.files_of(photos).items()}
    url = web.put("/photos.tgz", content)
    source, *more = {
        "url": [url],
        "url with a checksum": [url, f"data.sha256={hashlib.sha256(content).hexdigest()}"],
        "archive": [tmp_path / "photos.tgz"],
        "s3": ["s3://bucket/photos"],
        "archive on s3": ["s3://bucket/photos.tgz"],
    }[route]
    dataset = samples.prepared(source, space, *more)
    expected = samples.files_of(dataset)
    shutil.rmtree(dataset)
    (file,) = space.downloads.glob("*/cat/3.png")
    harm(file)
    samples.write(file.parent.parent, {".mine": "kept"})
    assert samples.files_of(samples.prepared(source, space, *more)) == expected
    assert (file.parent.parent / ".mine").read_text() == "kept"


def test_a_file_added_to_a_download_is_neither_taken_for_data_nor_removed(space, web, photos):
    url = web.put("/photos.tgz", archive_of(photos))
    shutil.rmtree(samples.prepared(url, space))
    (folder,) = space.downloads.glob("*/cat")
    (folder / "mine.png").write_bytes(samples.dot(1))
    with pytest.raises(InputError, match=r"mine\.png is no part of the download"):
        samples.prepared(url, space)
    assert (folder / "mine.png").exists()


@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_download_from_before_files_were_listed(space, web, photos, is_damaged):
    url = web.put("/photos.tgz", archive_of(photos))
    shutil.rmtree(samples.prepared(url, space))
    shutil.rmtree(space.downloads / ".listings", ignore_errors=True)
    for path in space.downloads.rglob("*"):
        os.utime(path, (then := path.stat().st_mtime - 3600, then))
    if is_damaged:
        next(space.downloads.glob("*/cat/3.png")).unlink()
    assert count(samples.prepared(url, space)) == 20 and len(web.transfers) == 1 + is_damaged


def test_a_source_that_changes_between_the_download_and_shard_steps_is_refused(space, photos):
    ran = steps.Stepwise(space, "run", f"data.source={photos}").through("download")
    moved = (photos / "cat/3.png").rename(photos / "dog/33.png")
    assert "changed after its digest was taken" in ran.finish(2).said("error")
    moved.rename(photos / "cat/3.png")
    assert not list(space.datasets.glob("[!.]*"))


def test_a_source_that_changes_and_changes_back_while_it_is_sharded_is_refused(space, photos, monkeypatch):
    write, file = sharding.write, photos / "cat/3.png"

    def disturbed(*arguments):
        content = file.read_bytes()
        file.write_bytes(samples.dot(1))
        written = write(*arguments)
        file.write_bytes(content)
        return written

    monkeypatch.setattr(sharding, "write", disturbed)
    with pytest.raises(InputError, match="changed after its digest was taken"):
        samples.prepared(photos, space)


def test_an_archive_that_changes_before_it_is_unpacked_is_refused(space, tmp_path, monkeypatch):
    (file := tmp_path / "set.tgz").write_bytes(samples.tar_bytes({"a": b"old"}))
    unpack = archives.unpack
    monkeypatch.setattr(
        archives, "unpack", lambda *a: file.write_bytes(samples.tar_bytes({"a": b"new"})) and unpack(*a)
    )
    with pytest.raises(InputError, match="changed while it was unpacked"):
        fetch(str(file), space)


def test_only_a_new_object_is_fetched_and_the_old_copy_can_be_cleaned(space, s3, photos):
    s3.objects = {f"photos/{name}": content for name, content in samples.files_of(photos).items()}
    first = fetch("s3://bucket/photos", space).path
    s3.objects["photos/cat/new.png"], s3.sent = samples.dot(1), []
    second = fetch("s3://bucket/photos", space).path
    assert s3.sent == ["photos/cat/new.png"]
    assert clean(lambda offered: True, days=1, workspace=space.root) == []
    assert clean(lambda offered: True, days=0, workspace=space.root) == [first]
    assert {f"photos/{name}": content for name, content in samples.files_of(second).items()} == s3.objects


def test_a_users_file_in_a_mirror_from_before_files_were_listed_is_not_cleaned(space, s3):
    s3.objects = {"set/a": b"a"}
    first = samples.write(fetch("s3://bucket/set", space).path, {"mine.csv": "mine"})
    shutil.rmtree(space.downloads / ".listings", ignore_errors=True)
    assert not fetch("s3://bucket/set", space).transferred
    s3.objects["set/b"] = b"b"
    fetch("s3://bucket/set", space)
    assert clean(lambda offered: True, days=0, workspace=space.root) == [first]
    assert samples.files_of(first) == {"mine.csv": b"mine"}


def test_an_outdated_download_stays_while_a_dataset_reads_it_in_place(space, web):
    def tar(shade):
        members = {f"{n}.{kind}": value for n in range(8) for kind, value in pair(shade + n, n % 2)}
        return samples.tar_bytes(members, "w")

    def pair(shade, label):
        return [("png", samples.dot(shade)), ("cls", b"%d" % label)]

    url = web.put("/set.tar", tar(0))
    kept = steps.run(
        space, "kept", f"data.source={url}", "model.name=mnist-cnn", "train.max_steps=1", "gate.metric=loss"
    )
    for shade in (50, 100):
        client.prepare("quickstart", [f"data.source={web.put('/set.tar', tar(shade))}"], workspace=space.root)
    removed = clean(lambda offered: True, days=0, workspace=space.root)
    assert [path.parent.name for path in removed] == ["datasets", "datasets", "downloads"]
    assert len(samples.stored(space.root / kept.result.dataset.path)) == 6
