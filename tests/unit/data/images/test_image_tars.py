"""WebDataset tars, indexed where they lie."""

import json
import os
import re
import shlex
import shutil

import numpy as np
import pytest
import webdataset
import xxhash

from tests.support import command, ranks, samples
from tests.support.samples import dot, manifest, prepared, shades
from trainlane import client
from trainlane.data.shards.reader import SplitReader
from trainlane.errors import InputError, TrainlaneError
from trainlane.workspace import Workspace


def stock_tars(folder, split, labels, first=0, per_tar=5):
    """Written by the webdataset library. Gives each dot's class."""
    folder.mkdir(parents=True, exist_ok=True)
    with webdataset.ShardWriter(f"{folder}/{split}-%03d.tar", maxcount=per_tar, verbose=0) as sink:
        for shade, label in enumerate(labels, first):
            sink.write({"__key__": f"v1.0/{shade}", "txt": "a dot", "input.png": dot(shade), "cls": label})
    return {shade: str(label) for shade, label in enumerate(labels, first)}


@pytest.mark.parametrize("pattern", ["", "{train-{000..002},val-000}.tar"])
def test_a_folder_or_a_pattern_is_indexed_and_not_copied(space, tmp_path, pattern):
    folder = tmp_path / "in"
    train, held = stock_tars(folder, "train", [0, 2, 1] * 4), stock_tars(folder, "val", [2, 1, 0], 50)
    stock_tars(folder, "test", [0], 60)
    before = samples.files_of(folder)
    dataset = prepared(folder / pattern, space)
    assert (shades(dataset), shades(dataset, "eval")) == (train, held)
    assert not list(space.root.rglob("*.tar")) and samples.files_of(folder) == before
    for shard in manifest(dataset).splits["train"].shards:
        assert xxhash.xxh3_128_hexdigest(shard.file(dataset).read_bytes()) == shard.xxh128
    assert prepared(folder / pattern, space) == dataset
    changed = stock_tars(folder, "train", [1, 2, 0] * 4)
    assert shades(prepared(folder / pattern, space)) == changed


def test_any_member_of_a_tar_in_place_is_read_by_name(space, tmp_path):
    stock_tars(tmp_path / "in", "train", [0, 2, 1] * 4)
    read = SplitReader(prepared(tmp_path / "in", space), "train").read(np.arange(8), "cls")
    assert [int(bytes(read.content(row))) for row in range(8)] == read.labels.tolist()


def test_without_evaluation_tars_some_samples_are_held_out(space, tmp_path):
    everything = stock_tars(tmp_path / "in", "part", [0, 1] * 10, per_tar=99)
    one, other = (prepared(tmp_path / "in/part-000.tar", space, f"data.seed={seed}") for seed in (0, 1))
    assert shades(one) | shades(one, "eval") == everything
    assert (len(shades(one)), sorted(shades(one, "eval").values())) == (18, ["0", "1"])
    assert manifest(one).digest != manifest(other).digest
    assert not list(space.downloads.glob("[!.]*"))


def test_sorted_tars_are_read_in_a_mixed_order(space, tmp_path):
    everything = stock_tars(tmp_path / "in", "train", sorted([0, 1, 2, 3] * 60), per_tar=60)
    dataset = prepared(tmp_path / "in", space)
    assert "sorted by class" in manifest(dataset).warnings[0]
    assert shades(dataset) | shades(dataset, "eval") == everything
    reader = SplitReader(dataset, "train")
    assert all(len(set(reader.read(np.arange(first, first + 8)).labels)) == 4 for first in range(0, 208, 8))


def test_labels_may_be_names_in_json_and_bad_images_skipped(space, tmp_path):
    members = {"./": {"type": b"5"}, "./._0.png": b"junk"}
    for shade, name in enumerate(["cat", "dog"] * 3):
        members |= {
            f"./{shade}.json": json.dumps({"kind": name}).encode(),
            f"./{shade}.png": dot(shade)[: 9 if shade == 2 else None],
        }
    folder = samples.write(tmp_path / "in", {"a.tar": samples.tar_bytes(members, "w")})
    with pytest.raises(InputError, match=r"a.tar: ./0 has no label.*data.label_field"):
        prepared(folder, space)
    with pytest.raises(InputError, match=r"a.tar: ./2.png cannot be read"):
        prepared(folder, space, "data.label_field=kind")
    dataset = prepared(folder, space, "data.label_field=kind", "data.max_unreadable=1")
    assert shades(dataset) | shades(dataset, "eval") == {0: "cat", 1: "dog", 3: "dog", 4: "cat", 5: "dog"}


def test_bad_tars_and_patterns_name_their_cause(space, tmp_path):
    stock_tars(tmp_path / "in", "train", [0, 1] * 10, per_tar=10)
    with pytest.raises(InputError, match=r"train-002.tar does not exist, but is part of the pattern"):
        prepared(tmp_path / "in/train-{000..002}.tar", space)
    tar = tmp_path / "in/train-001.tar"
    whole = tar.read_bytes()
    sample = 3 * 4 * 512  # three members, each with a pax header
    for content, message in [
        (whole[:sample], "cut short"),
        (whole[:sample].ljust(len(whole), b"\0"), "goes on after an end mark"),
        (whole + whole, "goes on after an end mark"),
        (samples.tar_bytes({"0.cls": b"0"}), "is compressed"),
    ]:
        tar.write_bytes(content)
        with pytest.raises(InputError, match=f"train-001.tar.*{message}"):
            prepared(tmp_path / "in", space)


def test_a_tar_that_changes_under_a_run_is_an_error(space, tmp_path):
    stock_tars(tmp_path / "in", "train", [0, 1] * 5)
    dataset = prepared(tmp_path / "in", space)
    os.truncate(tmp_path / "in/train-001.tar", 100)
    with pytest.raises(TrainlaneError, match=r"train-001.tar is cut short. It is read in place"):
        samples.stored(dataset)


def test_tars_inside_the_workspace_move_with_it(space, tmp_path):
    train = stock_tars(space.root / "mine", "train", [0, 1] * 3)
    stock_tars(space.root / "mine", "val", [0, 1], 50)
    name = prepared(space.root / "mine", space).name
    moved = Workspace.at(shutil.move(space.root, tmp_path / "moved"))
    assert shades(moved.datasets / name) == train and prepared(moved.root / "mine", moved).name == name


def test_training_on_tars_in_place_equals_training_on_our_own(space, digits, tmp_path):
    own = prepared(digits, space, "data.shard_size=50kB")
    shutil.copytree(own, tmp_path / "in", ignore=shutil.ignore_patterns("*.idx", "*.json"))
    one, other = (
        ranks.job(space, f"run{number}", f"data.source={source}", "data.shard_size=50kB", "train.max_steps=3")
        for number, source in enumerate([digits, tmp_path / "in"])
    )
    assert ranks.largest_difference(one.weights, other.weights) == 0


def test_the_manuals_examples_work(tmp_path, monkeypatch):
    blocks = re.findall(r"```(\w+)\n(.*?)```", (command.ROOT / "docs/data.md").read_text(), re.DOTALL)
    samples.class_folders(tmp_path / "photos", {"cat": 2, "dog": 2})
    stock_tars(tmp_path / "tars", "train", [0, 1] * 5)
    stock_tars(tmp_path / "tars", "val", [0, 1], 50)
    monkeypatch.chdir(tmp_path)
    found = []
    for kind, text in blocks:
        if kind == "sh":
            _, name, recipe, *overrides = shlex.split(text)
            found.append(manifest(getattr(client, name)(recipe, overrides)))
        else:
            samples.write(tmp_path, {{"csv": "photos/labels.csv", "text": "classes.txt"}[kind]: text})
    assert [one.format for one in found[:3]] == ["folders", "csv", "webdataset"]
    assert found[3].classes == ["dog", "cat"]
