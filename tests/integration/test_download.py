import hashlib
import io
import json
import os
import tarfile
import zipfile

import pytest

from tests.support import command, samples
from trainlane.data.sources import credentials, fetch, http
from trainlane.errors import InputError, TrainlaneError

FILES = {"set/a.txt": b"alpha", "set/b/c.bin": os.urandom(200_000)}
ARCHIVE = samples.tar_bytes(FILES)
DIGEST = hashlib.sha256(ARCHIVE).hexdigest()
PAGE = b"<!DOCTYPE html><html>This domain is for sale</html>"


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(http, "_FIRST_PAUSE", 0)


def published(space):
    return [path for path in space.downloads.glob("*") if not path.name.startswith(".")]


def zip_bytes(files):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return stream.getvalue()


@pytest.mark.parametrize(
    "content", [ARCHIVE, samples.tar_bytes(FILES, "w"), zip_bytes(FILES)], ids=["tgz", "tar", "zip"]
)
def test_archives_are_known_by_their_content(space, web, tmp_path, content):
    (tmp_path / "local").write_bytes(content)
    for address in (web.put("/get", content), str(tmp_path / "local")):
        assert samples.files_of(fetch(address, space).path) == FILES


def test_concurrent_commands_share_one_transfer(space, web, digits):
    web.delay = 1.5
    url = web.put("/digits.tgz", samples.tar_bytes(samples.files_of(digits)))
    running = [command.start("prepare", "mnist", f"data.source={url}", "--workspace", space.root) for _ in range(4)]
    folders = {command.finish(process).stdout.splitlines()[-1] for process in running}
    assert len(folders) == len(web.transfers) == 1


def test_concurrent_commands_fetch_each_listed_file_once(space, web, digits):
    web.delay, files = 0.4, samples.files_of(digits)
    for name, content in files.items():
        web.put(f"/set/{name}", content)
    digests = json.dumps({name: hashlib.sha256(content).hexdigest() for name, content in files.items()})
    given = [f"data.source={web.url}/set", f"data.sha256={digests}", "--workspace", space.root]
    running = [command.start("prepare", "quickstart", *given) for _ in range(4)]
    assert len({command.finish(process).stdout.splitlines()[-1] for process in running}) == 1
    assert sorted(path for _, path, _ in web.requests) == [f"/set/{name}" for name in files]
    assert [samples.files_of(folder) for folder in published(space)] == [files]


def test_a_bad_mirror_is_passed_over(space, web, capsys):
    mirrors = [web.put("/wrong.tgz", ARCHIVE[:-1] + b"x"), web.put("/good.tgz", ARCHIVE)]
    source = fetch(web.put("/page.tgz", PAGE), space, DIGEST, mirrors)
    assert samples.files_of(source.path) == FILES
    assert published(space) == [source.path]
    said = "".join(capsys.readouterr())
    assert "page.tgz: it sent an HTML page" in said and "wrong.tgz: wrong checksum" in said
    assert not {PAGE, web.files["/wrong.tgz"]} & set(samples.files_of(space.root).values())


def test_one_error_lists_every_mirror_after_bounded_tries(space, web):
    urls = [web.put(f"/{name}", ARCHIVE) for name in "abc"]
    web.ranges = False
    web.faults.update({"/a": [403] * 99, "/b": [503] * 99, "/c": ["cut"] * 99})
    with pytest.raises(TrainlaneError, match=r"(?s)/a: HTTP 403.*/b: HTTP 503.*/c: the transfer was cut"):
        fetch(urls[0], space, DIGEST, urls[1:])
    assert len(web.transfers) == 1 + 2 * http.TRIES
    assert not published(space)


@pytest.mark.parametrize("digest", ["", DIGEST], ids=["unchecked", "checked"])
def test_a_cut_transfer_is_continued(space, web, digest):
    web.faults["/x"] = ["cut"] * 6
    assert samples.files_of(fetch(web.put("/x", ARCHIVE), space, digest).path) == FILES
    assert web.transfers[1][2] == f"bytes={len(ARCHIVE) // 2}-"


def test_a_later_run_continues_only_the_same_version(space, web):
    url = web.put("/x", ARCHIVE)
    web.faults["/x"] = ["cut", 403]
    with pytest.raises(InputError):
        fetch(url, space)
    newer = {"new": os.urandom(300_000)}
    web.put("/x", samples.tar_bytes(newer))
    assert samples.files_of(fetch(url, space).path) == newer


@pytest.mark.parametrize("etags", [True, False])
def test_a_changed_url_is_noticed_and_an_unchanged_one_reused_offline(space, web, etags):
    web.etags = etags
    url = web.put("/x", ARCHIVE)
    first = fetch(url, space)
    assert fetch(url, space).digest == first.digest
    assert len(web.transfers) == (1 if etags else 2)
    web.put("/x", samples.tar_bytes({"new": b"1"}))
    second = fetch(url, space)
    assert samples.files_of(second.path) == {"new": b"1"}
    web.__exit__()
    assert fetch(url, space).path == second.path
    assert fetch(url, space, DIGEST).path == first.path


def test_a_plain_file_is_checked_for_changes_where_only_get_is_allowed(space, web):
    web.heads = False
    url = web.put("/my%20rows.csv", b"a,b\n1,2\n")
    assert fetch(url, space).transferred and not fetch(url, space).transferred
    web.put("/my%20rows.csv", b"a,b\n3,4\n")
    assert samples.files_of(fetch(url, space).path) == {"my rows.csv": b"a,b\n3,4\n"}


def test_listed_files_are_fetched_once(space, web, digits):
    files = samples.files_of(digits)
    for name, content in files.items():
        web.put(f"/b/{name}", content)
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    assert samples.files_of(fetch(f"{web.url}/a", space, digests, [f"{web.url}/b/"]).path) == files
    web.requests.clear()
    assert not fetch(f"{web.url}/a", space, digests).transferred and not web.requests


def test_a_local_folder_is_read_in_place_and_any_change_noticed(space, tmp_path):
    folder = samples.idx_folder(tmp_path / "data", zipped=False)
    first = fetch(str(folder), space)
    assert first.path == folder and not published(space)
    file = folder / "train-labels-idx1-ubyte"
    before = file.stat()
    file.touch()
    assert fetch(str(folder), space).digest == first.digest
    file.write_bytes(file.read_bytes()[:-1] + b"\0")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert fetch(str(folder), space).digest != first.digest


def link(target, kind=tarfile.SYMTYPE):
    return {"type": kind, "linkname": target}


BAD = {
    "page": (PAGE, "HTML page"),
    "dots": (samples.tar_bytes({"../../../escaped": b"x"}), "leaves"),
    "absolute": (samples.tar_bytes({"/escaped": b"x"}), "leaves"),
    "zip": (zip_bytes({"a/../../escaped": b"x"}), "leaves"),
    "link": (samples.tar_bytes({"a": link("../..")}), "leaves"),
    "chained links": (samples.tar_bytes({"a": link("b/.."), "b": link(".")}), "leaves"),
    "hard link": (samples.tar_bytes({"a": link("../x", tarfile.LNKTYPE)}), "leaves"),
    "pipe": (samples.tar_bytes({"a": {"type": tarfile.FIFOTYPE}}), "device or a pipe"),
    "cut gzip": (ARCHIVE[:-4], "cut short"),
    "cut between members": (samples.tar_bytes(FILES, "w")[:1024], "cut short"),
    "no archive": (b"words", "neither tar nor zip"),
}


@pytest.mark.parametrize("case", BAD)
def test_bad_archives_are_refused_and_leave_nothing(space, web, tmp_path, case):
    content, message = BAD[case]
    (tmp_path / "x.tar.gz").write_bytes(content)
    for address in (web.put("/x.tar.gz", content), str(tmp_path / "x.tar.gz")):
        with pytest.raises(InputError, match=message):
            fetch(address, space)
    assert not published(space) and not list(tmp_path.rglob("escaped"))


def test_a_wrong_checksum_shows_both(space, web, tmp_path):
    (tmp_path / "x").write_bytes(ARCHIVE)
    for address in (web.put("/x", ARCHIVE), str(tmp_path / "x")):
        with pytest.raises(InputError, match=f"wrong checksum.*{DIGEST}.*{'0' * 64}"):
            fetch(address, space, "0" * 64)
    assert not published(space)


@pytest.mark.parametrize(
    ("address", "shown"),
    [
        ("https://h/x?X-Amz-Signature=s&X-Amz-Date=1", "https://h/x"),
        ("https://user:password@h/x?v=2", "https://h/x?v=2"),
        ("https://h/x?file=A.tar&token=t&jwt=j&code=c", "https://h/x?file=A.tar"),
        ("https://h/x?sv=2024&se=1&sp=r&sig=s&snapshot=3", "https://h/x?snapshot=3"),
        ("https://h:8080/a@b?design=2&author=me&barcode=5", "https://h:8080/a@b?design=2&author=me&barcode=5"),
        ("https://user:p@ss@h/x#access_token=t", "https://h/x"),
        ("s3://KEY:SEC/RET+@bucket/x", "s3://bucket/x"),
        ("hf://datasets/a/b@main/c", "hf://datasets/a/b@main/c"),
        ("docker://ubuntu:24.04@sha256:ab", "docker://ubuntu:24.04@sha256:ab"),
        ("https://h/x?id=7", "https://h/x?id=7"),
        ("a/path?token=1", "a/path?token=1"),
    ],
)
def test_only_secrets_are_cut_from_an_address(address, shown):
    assert credentials.redact(address) == shown
