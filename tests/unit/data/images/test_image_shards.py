import errno
import json
import os
import pickle
import resource
import shutil
import tarfile
import threading

import numpy as np
import pytest
import webdataset
import xxhash
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.support import command, samples
from tests.support.samples import prepared as prepare
from tests.support.samples import saved
from trainlane import client, host
from trainlane.data.images import codec, sharding
from trainlane.data.shards import reader, writer
from trainlane.data.shards.format import MANIFEST, Manifest
from trainlane.data.sources import local
from trainlane.errors import InputError, TrainlaneError
from trainlane.workspace import Workspace


def manifest(dataset):
    return json.loads((dataset / "manifest.json").read_text())


def as_stock_reads(dataset, split="train"):
    shards = sorted(map(str, dataset.glob(f"{split}-*.tar")))
    read = webdataset.WebDataset(shards, shardshuffle=False).decode("rgb8").to_tuple("pgm;ppm;png;jpg", "cls")
    return [(image.tobytes(), label) for image, label in read]


@pytest.mark.parametrize("zipped", [True, False])
def test_idx_becomes_shuffled_shards_that_stock_webdataset_reads(space, tmp_path, zipped):
    dataset = prepare(samples.idx_folder(tmp_path / "in", zipped=zipped), space, "data.shard_size=50kB")
    images, labels = samples.pictures(103, seed=103)
    expected = [(np.repeat(image, 3).tobytes(), label) for image, label in zip(images, labels.tolist(), strict=True)]
    assert as_stock_reads(dataset) != expected
    assert sorted(as_stock_reads(dataset)) == sorted(expected)
    splits = manifest(dataset)["splits"]
    assert (splits["train"]["samples"], splits["eval"]["samples"], len(splits["train"]["shards"])) == (103, 31, 5)
    for shard in splits["train"]["shards"]:
        content = (dataset / shard["name"]).read_bytes()
        assert len(content) == shard["bytes"] <= 50_000
        assert xxhash.xxh3_128_hexdigest(content) == shard["xxh128"]


@pytest.mark.parametrize("hundred", [False, True])
@pytest.mark.parametrize("form", ["binary", 2, 4, 5])
def test_cifar_in_each_form(space, tmp_path, hundred, form):
    pixels, labels = np.random.default_rng(0).integers(0, 256, (6, 3072), np.uint8), [0, 1, 2, 2, 1, 0]
    folder, fine = tmp_path / "in" / "cifar", "fine_" * hundred
    folder.mkdir(parents=True)
    for name in ("train", "test") if hundred else ("data_batch_1", "test_batch"):
        if form == "binary":
            rows = np.column_stack([*[[9] * 6] * hundred, labels, pixels]).astype(np.uint8)
            (folder / f"{name}.bin").write_bytes(rows.tobytes())
        else:
            (folder / name).write_bytes(pickle.dumps({b"data": pixels, f"{fine}labels".encode(): labels}, form))
    if form == "binary":
        (folder / ("fine_label_names.txt" if hundred else "batches.meta.txt")).write_text("ant\nbee\ncat\n\n")
    else:
        meta = pickle.dumps({f"{fine}label_names": [b"ant", b"bee", b"cat"]}, form)
        (folder / ("meta" if hundred else "batches.meta")).write_bytes(meta)
    dataset = prepare(folder.parent, space)
    expected = [row.reshape(3, 32, 32).transpose(1, 2, 0).tobytes() for row in pixels]
    assert sorted(as_stock_reads(dataset, "eval")) == sorted(zip(expected, labels, strict=True))
    assert manifest(dataset)["classes"] == ["ant", "bee", "cat"]


@pytest.mark.parametrize("sizes", [[3] * 6, [0, 1, 511, 512, 513, 2000]])
def test_a_member_that_is_read_by_name_is_the_one_that_tarfile_finds(tmp_path, sizes):
    random, ids = np.random.default_rng(0), np.array([4, 0, 5, 1, 1, 3, 2])
    written = {name: [random.bytes(size) for size in sizes] for name in ("chosen.npy", "rejected.npy", "txt")}
    packed = writer.pack(0, [writer.Members([name] * 6, contents) for name, contents in written.items()], range(6))
    split = writer.write_split(tmp_path, "train", [packed], 8000)
    Manifest(task="pairs", format="jsonl", splits={"train": split}).save(tmp_path / MANIFEST)
    stock = {}
    for shard in split.shards:
        with tarfile.open(tmp_path / shard.name) as tar:
            stock |= {info.name: tar.extractfile(info).read() for info in tar}
    shards = reader.SplitReader(tmp_path, "train")
    for asked in ("", *written):
        name, read = asked or "chosen.npy", shards.read(ids, asked)
        contents = [bytes(read.content(row)) for row in range(len(ids))]
        assert contents == [stock[f"{n:010}.{name}"] for n in ids] == [written[name][n] for n in ids]
        assert read.labels.tolist() == ids.tolist()
    with pytest.raises(TrainlaneError, match=r"no member 'jpg', only chosen.npy, rejected.npy, txt"):
        shards.read(ids, "jpg")
    first = tmp_path / split.shards[0].name
    first.write_bytes(first.read_bytes().replace(b"rejected", b"rejectee"))
    with pytest.raises(TrainlaneError, match="fails its checksum"):
        shards.read(ids, "txt")


def test_a_pickle_cannot_run_code(space, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "in").mkdir()
    (tmp_path / "in/data_batch_1").write_bytes(pickle.dumps({b"data": Trap()}))
    with pytest.raises(InputError, match="mkdir, which is refused"):
        prepare(tmp_path / "in", space)
    assert not (tmp_path / "ran").exists()


def test_a_missing_split_is_seeded_and_has_every_class_that_can_spare_an_image(space, tmp_path):
    folder = samples.class_folders(tmp_path / "in", {"cat": 40, "train": 10, "été": 2, "one": 1})
    dataset = prepare(folder, space, "data.eval_fraction=0.2")
    train, held = samples.stored(dataset), samples.stored(dataset, "eval")
    assert manifest(dataset)["classes"] == ["cat", "one", "train", "été"]
    assert {label for _, label in held} == {0, 2, 3} and {label for _, label in train} == {0, 1, 2, 3}
    assert 5 <= len(held) <= 16
    assert len({*train, *held}) == len(train) + len(held) == 53
    assert set(samples.stored(prepare(folder, space, "data.eval_fraction=0.2", "data.seed=1"), "eval")) != set(held)


def test_jpegs_pass_through_and_labels_follow_names_across_splits(space, tmp_path):
    samples.class_folders(tmp_path / "in/train", {"a": 2, "b": 3, "c": 2}, (200, 150), "JPEG")
    samples.class_folders(tmp_path / "in/val", {"c": 2}, (90, 300), "jpg")
    samples.class_folders(tmp_path / "in/test", {"a": 1})
    (tmp_path / "in/train/a/._0.JPEG").write_text("clutter")
    dataset = prepare(tmp_path / "in", space)
    assert len(samples.stored(dataset)) == 7
    expected = {(content, 2) for content in samples.files_of(tmp_path / "in/val").values()}
    assert set(samples.stored(dataset, "eval")) == expected


def test_the_same_input_gives_the_same_bytes_anywhere_on_any_cores(tmp_path, monkeypatch):
    first = samples.class_folders(tmp_path / "first", {"a": 700, "b": 500}, (4, 4))
    second = shutil.copytree(first, tmp_path / "second")
    written = []
    for source, cores in ((first, 1), (second, 3)):
        monkeypatch.setattr(host, "cpu_count", lambda cores=cores: cores)
        overrides = {"data.source": source, "data.shard_size": "1MB"}
        written.append(samples.files_of(client.prepare("quickstart", overrides, workspace=tmp_path / f"w{cores}")))
    assert written[0] == written[1]


@pytest.mark.parametrize("chunk_bytes", [1, 20_000], ids=["too large for shared memory", "in shared memory"])
def test_photos_give_the_same_shards_from_processes_as_from_threads(tmp_path, monkeypatch, chunk_bytes):
    source = samples.class_folders(tmp_path / "in", {"a": 120, "b": 80}, (20, 20), "jpg")
    few = manifest(prepare(source, Workspace.at(tmp_path / "threads")))
    monkeypatch.setattr(sharding, "_CHUNK_BYTES", chunk_bytes)
    monkeypatch.setattr(local, "_FEW_FILES", 0)
    dataset = prepare(source, Workspace.at(tmp_path / "processes"))
    assert manifest(dataset) == few and (tmp_path / "threads/datasets" / dataset.name).exists()
    assert len(set(samples.stored(dataset))) == few["splits"]["train"]["samples"]


def test_a_write_that_fails_behind_our_back_fails_the_dataset(space, digits, monkeypatch):
    def fsync(_):
        if threading.current_thread().name.startswith("flush"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(TrainlaneError, match="disk is full"):
        prepare(digits, space)
    assert not list(space.datasets.glob("[!.]*"))


def test_small_records_are_read_and_checked_piece_by_piece(space, digits, monkeypatch):
    dataset = prepare(digits, space, "data.shard_size=100kB")
    monkeypatch.setattr(reader, "_PIECE_BYTES", 10_000)
    split, ids = reader.SplitReader(dataset, "train"), np.random.default_rng(0).permutation(103)[:90]
    read, alone = split.read(ids), [split.read(ids[row : row + 1]) for row in range(90)]
    assert [bytes(read.content(row)) for row in range(90)] == [bytes(one.content(0)) for one in alone]
    assert read.labels.tolist() == [one.labels[0] for one in alone] and read.buffer.size == read.lengths.sum()
    with (dataset / "train-000001.tar").open("r+b") as file:
        file.seek(90_000)
        file.write(b"?")
    with pytest.raises(TrainlaneError, match="fails its checksum"):
        split.read(np.arange(103))


def test_a_dataset_is_reused_until_it_is_wiped_or_its_source_changes(space, tmp_path):
    folder = samples.idx_folder(tmp_path / "in")
    dataset = prepare(folder, space)
    written = (dataset / "manifest.json").stat().st_mtime_ns
    assert (prepare(folder, space, "train.epochs=9") / "manifest.json").stat().st_mtime_ns == written
    shutil.rmtree(space.root)
    assert len(samples.stored(prepare(folder, space))) == 103
    assert prepare(samples.idx_folder(folder, seed=1), space) != dataset


@pytest.fixture(scope="module")
def whole(tmp_path_factory, digits):
    return client.prepare("quickstart", {"data.source": digits}, workspace=tmp_path_factory.mktemp("w"))


@given(st.sampled_from(["tar", "idx"]), st.floats(0, 0.99), st.sampled_from(["flip", "cut", "zero"]))
def test_any_damage_is_an_error_that_names_the_shard(whole, suffix, where, how):
    path = whole / f"train-000000.{suffix}"
    content = path.read_bytes()
    at = int(where * len(content))
    damaged = {"flip": bytes([content[at] ^ 16]) + content[at + 1 :], "cut": b"", "zero": bytes(len(content) - at)}
    path.write_bytes(content[:at] + damaged[how])
    try:
        with pytest.raises(TrainlaneError, match="train-000000"):
            samples.stored(whole)
    finally:
        path.write_bytes(content)


def test_a_damaged_dataset_is_written_again_by_the_next_run(space, digits):
    dataset = prepare(digits, space)
    good = samples.files_of(dataset)
    os.truncate(dataset / "eval-000000.tar", 2048)
    with pytest.raises(TrainlaneError, match=r"eval-000000\.tar is cut"):
        prepare(digits, space)
    assert samples.files_of(prepare(digits, space)) == good


def test_bad_sources_name_their_cause(space, tmp_path):
    def refused(source, message):
        with pytest.raises(InputError, match=message):
            prepare(source, space)

    refused(tmp_path / "nowhere", "nowhere does not exist")
    (tmp_path / "empty").mkdir()
    refused(tmp_path / "empty", "no known format")
    refused(samples.class_folders(tmp_path / "one", {"a": 2, "b": 0}), "needs two or more")
    photos = samples.class_folders(tmp_path / "photos", {"a": 2, "b": 2}, (200, 200), "jpg")
    os.truncate(photos / "b/1.jpg", 3000)
    refused(photos, r"b/1\.jpg cannot be read")
    cut = samples.idx_folder(tmp_path / "cut", zipped=False)
    os.truncate(cut / "train-images-idx3-ubyte", 500)
    refused(cut, "train-images-idx3-ubyte is cut short")
    assert not list(space.datasets.glob("[!.]*")) and not list(space.datasets.glob("*partial"))


def test_a_full_disk_is_one_message_and_leaves_nothing(space, digits):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    arguments = ["prepare", "quickstart", f"data.source={digits}", "--workspace", space.root]
    assert "The disk is full" in command.trainlane(*arguments, code=1, preexec_fn=limit).stderr
    assert [path.name for path in space.datasets.iterdir()] == [".locks"]


def test_images_are_stored_as_a_viewer_shows_them():
    def seen(content):
        stored = codec.encode(content, "x")
        return codec.decode(stored.content, "x", stored.shape[2])

    assert seen(saved(Image.fromarray(np.full((2, 2), 0x8000, np.uint16)), "PNG")).tolist() == [[[128]] * 2] * 2
    assert seen(saved(Image.new("RGBA", (1, 1), (9, 9, 9, 0)), "PNG")).tolist() == [[[255] * 3]]
    assert seen(saved(Image.new("RGB", (200, 1), (51, 0, 0)).convert("P"), "BMP"))[0, 0].tolist() == [51, 0, 0]
    exif = Image.Exif()
    exif[0x0112] = 6
    turned = saved(Image.new("CMYK", (30, 10)), "JPEG", exif=exif)
    assert seen(turned).shape == codec.encode(turned, "x").shape == (30, 10, 3)
