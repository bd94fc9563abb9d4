"""Whatever the bytes, our parsers give the right samples or one clear refusal."""

import gzip
import io
import pickle
import tarfile
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from tests.support import samples
from trainlane.data.images import cifar, idx
from trainlane.data.sources import archives, fetch, tars
from trainlane.errors import InputError

edits = st.lists(st.tuples(st.floats(0, 1), st.integers(0, 8), st.binary(max_size=8)), min_size=1, max_size=3)


def edited(content, changes):
    for where, length, new in changes:
        at = int(where**3 * len(content))  # mostly near the start, where the headers are
        content = content[:at] + new + content[at + length :]
    return content


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    def holding(content, name="file"):
        (folder / name).write_bytes(content)
        return folder / name

    folder = tmp_path_factory.mktemp("parsers")
    return holding


@given(arrays(np.uint8, array_shapes(min_dims=3, max_dims=3)), st.booleans(), st.floats(0, 0.999))
def test_idx_is_read_whole_or_not_at_all(file, array, zipped, share):
    content = gzip.compress(samples.idx_bytes(array)) if zipped else samples.idx_bytes(array)
    assert np.array_equal(idx.parse(file(content), 3), array)
    with pytest.raises(InputError):
        idx.parse(file(content[: int(share * len(content))]), 3)


@given(edits)
def test_edited_idx_is_what_its_header_says(file, changes):
    content = edited(samples.idx_bytes(samples.pictures(3)[0]), changes)
    try:
        array = idx.parse(file(content), 3)
    except InputError:
        return
    assert samples.idx_bytes(array) == content


@given(edits, st.sampled_from([2, 4, 5, "bin"]))
def test_edited_cifar_has_a_label_for_each_image(file, changes, form):
    batch = {b"labels": [1, 2], b"data": np.ones((2, 3072), np.uint8)}
    content = bytes(2 * 3073) if form == "bin" else pickle.dumps(batch, form)
    try:
        read = cifar.read_batch(file(edited(content, changes), f"batch.{form}"), cifar.CIFAR10)
    except InputError:
        return
    assert read.images.shape == (len(read.labels), 32, 32, 3)


def test_a_pickle_cannot_claim_memory(file):
    for content in (b"\x80\x04Nr\xff\xff\xff\x7f.", b"\x80\x05\x96" + (1 << 36).to_bytes(8, "little")):
        with pytest.raises(InputError, match=r"not a readable CIFAR pickle: (it claims|expected)"):
            cifar.read_batch(file(content), cifar.CIFAR10)


members = st.dictionaries(st.sampled_from(["jpg", "cls", "seg.png"]), st.binary(max_size=600), min_size=1)
keys = st.text("abé猫 -", min_size=1, max_size=120)


def index(path):
    every = bytearray()
    found = [{name: sample.content(name) for name in sample.members} for sample in tars.samples(path, every.extend)]
    assert every == path.read_bytes()
    return found


@given(st.dictionaries(keys, members, min_size=1, max_size=4), st.floats(0, 0.999))
def test_the_tar_index_finds_every_member_and_every_cut(file, expected, share):
    content = samples.tar_bytes({f"{k}.{name}": v for k, one in expected.items() for name, v in one.items()}, "w")
    assert index(file(content)) == list(expected.values())
    with pytest.raises(InputError, match="cut short"):
        index(file(content[: int(share * len(content.rstrip(b"\0")))]))


@given(edits)
def test_an_edited_tar_loses_no_sample_silently(file, changes):
    content = samples.tar_bytes({f"{key}.{name}": b"1" for key in "abc" for name in ("jpg", "cls")}, "w")
    try:
        found = index(file(edited(content, changes)))
    except InputError:
        return
    assert [list(sample) for sample in found] == [["jpg", "cls"]] * 3


def test_an_archive_that_expands_beyond_reason_is_refused_before_it_is_written(space, file):
    huge = tarfile.TarInfo("zeros")
    huge.size = 5 << 30
    with pytest.raises(InputError, match=r"unpacks to over .* 1\.1 GB"):
        fetch(str(file(gzip.compress(huge.tobuf() + bytes(1 << 20)))), space)
    huge.type = tarfile.XHDTYPE
    with pytest.raises(InputError, match="a header claims 5,368,709,120 bytes"):
        fetch(str(file(gzip.compress(huge.tobuf() + bytes(1 << 20)))), space)
    assert not list(space.downloads.glob("[!.]*"))


def test_too_many_entries_are_refused(space, file, monkeypatch):
    monkeypatch.setattr(archives, "MAX_ENTRIES", 3)
    zipped = io.BytesIO()
    with zipfile.ZipFile(zipped, "w") as archive:
        for name in "abcd":
            archive.writestr(name, b"")
    for content in (zipped.getvalue(), samples.tar_bytes(dict.fromkeys("abcd", b""))):
        with pytest.raises(InputError, match="over 3 entries"):
            fetch(str(file(content)), space)
