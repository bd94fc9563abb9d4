"""What is counted, not timed, of the image path at scale."""

import multiprocessing
import os
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from benchmarks import counts
from tests.support import samples
from trainlane import host
from trainlane.data.images import idx, sharding
from trainlane.data.images.source import Labelled
from trainlane.data.order import Order
from trainlane.data.shards.format import MANIFEST, Manifest, Shard, Split
from trainlane.data.shards.reader import SplitReader
from trainlane.settings.load import RECIPES
from trainlane.workspace import Workspace


def linked_photos(folder, count):
    """JPEGs of ImageNet's mean size, which take no room."""
    samples.write(folder, {"one": samples.saved(samples.photo(), "JPEG").ljust(110_000, b"\0")})
    for number in range(count):
        (folder / f"{number % 2}").mkdir(exist_ok=True)
        os.link(folder / "one", folder / f"{number % 2}/{number}.jpg")
    return folder


def peak_of(work):
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.fixture(scope="module")
def sizes(tmp_path_factory):
    """A dataset of 500 MB, and the peak memory of writing a tenth of it and all of it on two cores."""
    root = tmp_path_factory.mktemp("scale")
    space = Workspace.at(root / "workspace")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(host, "cpu_count", lambda: 2)
        sources = [linked_photos(root / str(count), count) for count in (460, 4600)]
        exact = ["data.eval_fraction=0.05", "data.max_samples=4140"]  # a held-out share is only approximate
        (_, small), (dataset, large) = (peak_of(lambda s=s: samples.prepared(s, space, *exact)) for s in sources)
    yield dataset, small, large
    shutil.rmtree(root)


def test_memory_does_not_follow_the_data(sizes):
    _, small, large = sizes
    assert large < small + 16e6 and large < 50e6


@pytest.mark.skipif(not Path("/proc/thread-self/io").exists(), reason="the kernel does not count reads")
@pytest.mark.parametrize("ranks", [1, 8, 64])
def test_an_epoch_reads_the_dataset_once_in_large_reads(sizes, ranks):
    amplification, size = counts.reads(sizes[0], 1024, ranks)
    assert 0.999 < amplification < 1.01 and size > 1e6


def test_a_batch_of_a_hundred_million_samples_is_found_in_little_memory(tmp_path):
    shards = [Shard(name=f"train-{n:06}.tar", samples=10**4, bytes=11 * 10**8, xxh128="0" * 32) for n in range(10**4)]
    Manifest(task="", format="", splits={"train": Split(samples=10**8, shards=shards)}).save(tmp_path / MANIFEST)

    def find():
        reader = SplitReader(tmp_path, "train")
        return Order(reader.split.samples, reader.sample_bytes, 64 * 1024, seed=3).batch(123_456, 1023, 1024)

    batch, peak = peak_of(find)
    assert len(set(batch.tolist())) == 64 and peak < 100e6


def test_sharding_gives_work_to_every_core(space, tmp_path, monkeypatch):
    monkeypatch.setattr(host, "cpu_count", lambda: 3)
    monkeypatch.setattr(sharding, "_CHUNK_BYTES", 1)
    meeting, read_file, parent = multiprocessing.get_context("fork").Barrier(3), sharding.read_file, os.getpid()

    def read_together(file):
        if os.getpid() != parent:
            meeting.wait(timeout=60)  # only three processes that work at once can pass
            (tmp_path / f"{os.getpid()}.met").touch()
        return read_file(file)

    monkeypatch.setattr(sharding, "read_file", read_together)
    samples.class_folders(tmp_path / "in/train", {"a": 2, "b": 1})
    samples.class_folders(tmp_path / "in/val", {"a": 1, "b": 2})
    assert len(samples.stored(samples.prepared(tmp_path / "in", space))) == 3
    assert len(list(tmp_path.glob("*.met"))) == 6  # three for each split


def test_sorted_data_trains_as_well_as_after_a_full_shuffle(space, tmp_path):
    images = idx.read(RECIPES / "samples/fashion-mnist")
    by_class = np.argsort(images.train.labels, kind="stable")
    train = Labelled(images.train.images[by_class], images.train.labels[by_class])
    files = {}
    for name, split in (("train", train), ("t10k", images.eval)):
        files[f"{name}-images-idx3-ubyte"] = samples.idx_bytes(split.images[..., 0])
        files[f"{name}-labels-idx1-ubyte"] = samples.idx_bytes(split.labels.astype(np.uint8))
    dataset = samples.prepared(samples.write(tmp_path / "in", files), space)

    def mean_accuracy(batches):
        return np.mean([counts.accuracy(batches(seed), images.eval, seed) for seed in range(3)])

    shuffled = mean_accuracy(lambda seed: counts.batches_in(np.random.default_rng(seed).permutation(6000), train))
    assert mean_accuracy(lambda seed: counts.our_batches(dataset, seed)) > shuffled - 0.015
    assert mean_accuracy(lambda _: counts.batches_in(np.arange(6000), train)) < shuffled - 0.2
