"""The node's shard cache, judged by the bytes that are read from the volume."""

import contextlib
import errno
import functools
import io
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.support import samples
from tests.support.ranks import job, largest_difference
from trainlane import console
from trainlane.data.order import Order
from trainlane.data.shards import cache, disks
from trainlane.data.shards.format import DAMAGED, MANIFEST, Manifest
from trainlane.data.shards.reader import SplitReader
from trainlane.data.shards.writer import Members, pack, write_split
from trainlane.errors import TrainlaneError
from trainlane.node import shard_cache
from trainlane.settings.sections.cluster import Cluster
from trainlane.workspace.observations import CACHE_VARIABLE, Observations

GIB = 1 << 30
_OPEN = Path.open


def counted_open(note, path, *arguments, **options):
    """In place of `Path.open`. `note` hears of each read of a shard or an index."""

    class Counted(io.FileIO):
        def readinto(self, into):
            note(count := super().readinto(into))
            return count

    is_read = path.suffix in (".tar", ".idx") and options.get("buffering") == 0
    return Counted(path) if is_read else _OPEN(path, *arguments, **options)


@pytest.fixture
def reads(monkeypatch):
    found = []
    monkeypatch.setattr(Path, "open", functools.partialmethod(lambda *a, **k: counted_open(found.append, *a, **k)))
    return found


@pytest.fixture
def notes():
    found = []
    with console.sent_to(lambda event: found.append(event.text)):
        yield found


@pytest.fixture
def node(tmp_path, monkeypatch):
    """Starts a node's cache. All but `disk` and `memory` is on NFS, and the disk has 900 of 1,000 GiB free."""
    for name in ("disk", "memory"):
        (tmp_path / name).mkdir()
    table = {"/": "nfs4", f"{tmp_path}/disk": "xfs", f"{tmp_path}/memory": "tmpfs"}
    monkeypatch.setattr(disks, "mounts", lambda: [disks.Mount("", folder, kind, "") for folder, kind in table.items()])
    monkeypatch.setattr(disks, "total_bytes", lambda _: 1000 * GIB)
    monkeypatch.setattr(disks, "free_bytes", lambda _: 900 * GIB)

    def start(cluster=None, **variables):
        given = {"TMPDIR": str(tmp_path / "disk")} | variables
        (handle,) = stack.enter_context(shard_cache.provided(cluster or Cluster(), given)).values()
        monkeypatch.setenv(cache.HANDLE_VARIABLE, handle)
        return cache.Handle.model_validate_json(handle)

    with contextlib.ExitStack() as stack:
        yield start


def write_dataset(folder, stride=1):
    chance = np.random.default_rng(0)
    contents = [chance.bytes(size) for size in chance.integers(100, 30_000, 401)]
    folder.mkdir()
    split = write_split(folder, "train", [pack(0, [Members(["bin"], contents)], [0] * 401)], 2 << 20)
    split.stride = stride
    Manifest(task="", format="", splits={"train": split}).save(folder / MANIFEST)
    return folder


@pytest.fixture
def dataset(tmp_path):
    return write_dataset(tmp_path / "dataset")


def size_of(*folders):
    return sum(
        path.stat().st_size for folder in folders for path in folder.glob("*") if path.suffix in (".tar", ".idx")
    )


def epochs(dataset, count=3, ranks=4):
    """What each rank reads. All run at once, and none waits for another, so they often want the same bytes."""

    def rank_of(rank):
        reader = SplitReader(dataset, "train")
        order = Order(reader.split.samples, reader.sample_bytes, 8, seed=0)
        read = (reader.read(w.ids) for w in order.windows(range(count * order.steps_per_epoch), rank, ranks))
        return [hash(bytes(part.content(row))) for part in read for row in range(len(part))]

    with ThreadPoolExecutor(ranks) as pool:
        return list(pool.map(rank_of, range(ranks)))


@pytest.mark.parametrize("stride", [1, 149])
def test_a_node_reads_each_byte_at_most_once_and_gets_the_same_samples(tmp_path, node, reads, notes, stride):
    dataset = write_dataset(tmp_path / "dataset", stride)
    expected = epochs(dataset)
    assert sum(reads) > 2.9 * size_of(dataset)
    node()
    reads.clear()
    assert epochs(dataset) == expected
    assert 0.99 * size_of(dataset) < sum(reads) <= size_of(dataset) and not notes
    assert cache.of_node().reads.volume_bytes == sum(reads)


def test_a_short_run_copies_little_more_than_it_reads(tmp_path, node, reads):
    dataset = write_dataset(tmp_path / "dataset", stride=149)
    node()
    read = SplitReader(dataset, "train").read(np.arange(20))
    assert sum(reads) < 1.5 * len(read.buffer) < size_of(dataset) / 10


def test_tars_that_are_read_in_place_are_cached_beside_a_local_workspace(tmp_path, node, reads):
    from trainlane.workspace import Workspace

    files = {}
    for number in range(40):
        files[f"{number}.jpg"] = samples.saved(Image.fromarray(np.asarray(samples.photo(seed=number))), "JPEG")
        files[f"{number}.cls"] = b"%d" % (number % 2)
    samples.write(tmp_path / "tars", {"train-0.tar": samples.tar_bytes(files, "w")})
    dataset = samples.prepared(tmp_path / "tars", Workspace.at(tmp_path / "disk/workspace"))
    assert samples.manifest(dataset).splits["train"].shards[0].path
    expected = samples.stored(dataset)
    node()
    assert samples.stored(dataset) == expected
    reads.clear()
    assert samples.stored(dataset) == expected
    assert sum(reads) == (dataset / "train-000000.idx").stat().st_size  # which is on the local disk


@pytest.mark.parametrize("harm", ["flipped", "cut"])
def test_a_damaged_copy_is_read_again_and_the_dataset_is_not_blamed(dataset, node, reads, harm):
    handle, expected = node(), epochs(dataset, 1)
    content = np.fromfile(handle.data, np.uint8)
    content[::20_000] ^= 1
    content[: len(content) // (2 if harm == "cut" else 1)].tofile(handle.data)
    reads.clear()
    assert epochs(dataset, 1) == expected and not (dataset / DAMAGED).exists()
    assert 0 < sum(reads) < size_of(dataset)
    reads.clear()
    assert epochs(dataset, 1) == expected and not reads


@pytest.mark.parametrize(("harm", "words"), [("flipped", "fails its checksum"), ("cut", "cut short"), ("", "missing")])
def test_a_damaged_shard_is_still_found(dataset, node, harm, words):
    node()
    shard = dataset / "train-000001.tar"
    content = np.fromfile(shard, np.uint8)
    shard.unlink()
    if harm:
        (content[:-9000] if harm == "cut" else content ^ np.uint8(1)).tofile(shard)
    with pytest.raises(TrainlaneError, match=words):
        epochs(dataset, 1)
    assert (dataset / DAMAGED).exists()


@pytest.mark.parametrize(
    ("call", "code", "state"),
    [("pwrite", errno.ENOSPC, "full"), ("pwrite", errno.EROFS, "failed"), ("preadv", errno.EIO, "failed")],
)
def test_a_disk_that_fills_or_fails_midway_is_told_of_once(dataset, node, notes, monkeypatch, call, code, state):
    expected, handle, real, calls = epochs(dataset), node(), getattr(os, call), []

    def failing(descriptor, *arguments):
        if os.path.samestat(os.fstat(descriptor), Path(handle.data).stat()):
            calls.append(descriptor)
            if len(calls) > 10:
                raise OSError(code, os.strerror(code))
        return real(descriptor, *arguments)

    monkeypatch.setattr(os, call, failing)
    assert epochs(dataset) == expected and cache.of_node().reads.cache == state
    assert len(notes) == 1 and "from the volume" in notes[0]


LIMIT = 2 * GIB + (3 << 20)  # 3 MiB beyond what is left for others
SMALL = {"emptyDir": {"sizeLimit": f"{LIMIT >> 20}Mi"}}


@pytest.mark.parametrize("bound", ["container", "volume", "patch", "eviction"])
def test_a_pod_stays_within_its_storage(dataset, node, reads, notes, tmp_path, monkeypatch, bound):
    expected = epochs(dataset, ranks=1)
    cluster = {"volume": {"volumes": {str(tmp_path): SMALL}}, "patch": {"pod_patch": {"spec": {"volumes": [SMALL]}}}}
    limit = LIMIT if bound == "container" else 900 * GIB
    handle = node(Cluster(**cluster.get(bound, {})), KUBERNETES_SERVICE_HOST="", TRAINLANE_STORAGE_LIMIT=str(limit))
    if bound == "eviction":
        monkeypatch.setattr(disks, "free_bytes", lambda data: 200 * GIB + (3 << 20) - os.fstat(data).st_blocks * 512)
    reads.clear()
    assert epochs(dataset, ranks=1) == expected and len(notes) == 1 and "no room" in notes[0]
    assert 1 << 20 < Path(handle.data).stat().st_blocks * 512 < 3.1 * (1 << 20)
    assert sum(reads) < 3 * size_of(dataset) - (2 << 20)  # what it has is still used


def test_the_room_is_given_back_when_others_fill_the_disk(dataset, node, monkeypatch):
    monkeypatch.setattr(shard_cache, "_WATCH_SECONDS", 0.01)
    handle, expected = node(KUBERNETES_SERVICE_HOST=""), epochs(dataset, 1)
    monkeypatch.setattr(disks, "free_bytes", lambda _: 160 * GIB)
    deadline = time.monotonic() + 60
    while Path(handle.data).stat().st_size and time.monotonic() < deadline:
        time.sleep(0.01)
    assert epochs(dataset, 1) == expected and not Path(handle.data).stat().st_size


@pytest.mark.parametrize(
    ("variable", "value", "state"),
    [
        ("TMPDIR", "memory", "no disk"),
        ("TMPDIR", "shared", "no disk"),
        (CACHE_VARIABLE, "memory", "no disk"),
        (CACHE_VARIABLE, "off", "off"),
    ],
)
def test_only_a_local_disk_holds_the_cache(dataset, node, reads, notes, tmp_path, variable, value, state):
    (tmp_path / "shared").mkdir()
    assert not node(**{variable: value if value == "off" else str(tmp_path / value)}).data
    epochs(dataset, 2)
    assert sum(reads) > 1.9 * size_of(dataset) and cache.of_node().reads.cache == state
    assert len(notes) == (state == "no disk")


def test_a_workspace_on_a_local_disk_is_not_copied(tmp_path, node, notes):
    handle = node()
    epochs(write_dataset(tmp_path / "disk/dataset"), 1)
    assert not Path(handle.data).stat().st_size and cache.of_node().reads.cache == "not needed" and not notes


def test_kinds_of_storage(monkeypatch):
    table = [
        ("overlay", "/", "overlay", "rw,upperdir=/run/upper,workdir=/run/work"),
        ("tmpfs", "/run", "tmpfs", ""),
        ("/dev/zram1", "/z", "ext4", ""),
        ("/dev/sda", "/d", "ext4", ""),
        ("/dev/sdb", "/hidden", "ext4", ""),
        ("10.0.0.1@o2ib:/fs", "/hidden", "lustre", ""),
    ]
    monkeypatch.setattr(disks, "mounts", lambda: [disks.Mount(*row) for row in table])
    kinds = {"/dx": "memory", "/z/a": "memory", "/d": "local", "/d/a": "local", "/hidden/a": "network"}
    assert {path: disks.kind(Path(path)) for path in kinds} == kinds


def test_a_killed_node_leaves_nothing(tmp_path):
    code = (
        "import os, signal; from trainlane.data.shards import disks; from trainlane.node import shard_cache as s\n"
        "disks.kind = lambda _: 'local'\n"
        "with s.provided(s.Cluster(), os.environ) as variables:\n"
        "    print(*variables.values(), flush=True); os.kill(os.getpid(), signal.SIGKILL)"
    )
    ended = subprocess.run([sys.executable, "-c", code], env=os.environ | {"TMPDIR": str(tmp_path)}, stdout=-1)
    assert cache.Handle.model_validate_json(ended.stdout).data and not list(tmp_path.iterdir())


def counting_reads(handle, attempt, rank):
    os.environ[cache.HANDLE_VARIABLE] = handle
    disks.free_bytes = lambda _: 900 * GIB  # the disk for which the node chose how much to leave free
    log = (attempt.path / "reads").open("a", buffering=1)
    note = functools.partial(print, file=log)
    Path.open = lambda *arguments, **options: counted_open(note, *arguments, **options)


def test_real_ranks_share_the_cache_over_epochs_and_evaluations(space, digits, node, tmp_path):
    options = [f"data.source={digits}", "model.name=mnist-cnn", "train.batch_size=26", "train.epochs=3"]
    handles = {"plain": "", "cached": node(**{CACHE_VARIABLE: str(tmp_path / "disk/new")}).model_dump_json()}
    plain, cached = (
        job(space, name, *options, "train.eval_epochs=1", ranks=2, hook=functools.partial(counting_reads, handle))
        for name, handle in handles.items()
    )
    assert largest_difference(plain.weights, cached.weights) == 0
    before, after = (sum(map(int, (ran.attempt.path / "reads").read_text().split())) for ran in (plain, cached))
    assert after <= size_of(*space.datasets.iterdir()) < before / 2
    splits = Observations(cached.attempt).splits()
    assert {split.reads.cache for split in splits} == {"on"} and all(split.step_flops for split in splits)
