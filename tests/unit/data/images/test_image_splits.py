"""Held-out, fixed and test sets of images, in every format."""

import io
import random
import shutil
from pathlib import Path

import numpy as np
import pyarrow
import pytest
from PIL import Image
from pyarrow import parquet

from tests.support import samples
from tests.support.samples import dot, manifest, prepared, saved, shades, tar_bytes, write
from trainlane.data.images import origin
from trainlane.data.shards import identity
from trainlane.errors import InputError
from trainlane.settings import load
from trainlane.stages import download, shard
from trainlane.workspace import ownership

FORMS = ["folders", "tables", "split column", "parquet", "tars", "sidecars", "archives"]
TRAIN, VAL, TEST = {1: "cat", 2: "cat", 3: "dog", 4: "dog"}, {11: "cat", 12: "dog"}, {21: "dog", 22: "cat", 23: "cat"}


def lay_out(folder, form, **splits):
    """A source of dots. Each split maps shades to classes, and its files are named by their order."""
    files = {}
    for split, labels in splits.items():
        rows = [(f"{split}{n}", dot(shade), label) for n, (shade, label) in enumerate(labels.items())]
        members = {
            f"{n}.{kind}": part for n, png, label in rows for kind, part in (("png", png), ("cls", label.encode()))
        }
        by_class = {f"{label}/{name}.png": png for name, png, label in rows}
        if form == "folders":
            files |= {f"{split}/{name}".removeprefix("all/"): png for name, png in by_class.items()}
        elif form == "archives":
            files[f"{split}.tgz"] = tar_bytes(by_class)
        elif form == "tars":
            files[f"{split}.tar"] = tar_bytes(members, "w")
        elif form == "sidecars":
            files |= {f"{split}/{name}": part for name, part in members.items()}
        elif form == "parquet":
            table = pyarrow.Table.from_pylist([{"image": png, "label": label} for _, png, label in rows])
            parquet.write_table(table, stream := io.BytesIO())
            files[f"{split}.parquet"] = stream.getvalue()
        else:
            files |= {f"images/{name}.png": png for name, png, _ in rows}
            table, column = (f"{split}.csv", "") if form == "tables" else ("labels.csv", f",{split}")
            files.setdefault(table, "path,label,split\n" if column else "path,label\n")
            files[table] += "".join(f"images/{name}.png,{label}{column}\n" for name, _, label in rows)
    return write(folder, files)


def splits_of(dataset):
    return {split: shades(dataset, split) for split in manifest(dataset).splits}


def for_evaluation(source, space, *overrides):
    settings = load("quickstart", [f"data.source={source}", *overrides])
    return shard.make_dataset(settings, space, download.fetch_all(settings, space), evaluation_only=True).path


def test_an_image_keeps_its_side_through_growth_new_names_labels_and_formats(space, tmp_path):
    rng, sides, forms = random.Random(0), {}, ["folders", "tables", "parquet", "tars", "sidecars", "idx"]
    for night, form in enumerate(forms):
        count, folder = 60 + 8 * night, tmp_path / form
        labels = {shade: rng.choice("01") for shade in rng.sample(range(count), count)}
        if form == "idx":
            arrays = {"images-idx3": np.tile(list(labels), (6, 6, 1)).T, "labels-idx1": list(map(int, labels.values()))}
            write(folder, {f"train-{name}-ubyte": samples.idx_bytes(np.uint8(a)) for name, a in arrays.items()})
        else:
            lay_out(folder, form, all=labels)
        found = splits_of(prepared(folder, space, "data.eval_fraction=0.3"))
        assert found["train"] | found["eval"] == labels
        assert all(sides.setdefault(shade, split) == split for split in found for shade in found[split])
    assert 18 < list(sides.values()).count("eval") < 42


def test_copies_fall_on_one_side_whatever_their_format_and_label(space, tmp_path):
    names = {"a/{}.png": "PNG", "b/copy{}.bmp": "BMP", "a/{}.jpg": "JPEG", "b/copy{}.jpg": "JPEG"}
    files = {name.format(n): saved(samples.photo(130, 4, n), kind) for n in range(20) for name, kind in names.items()}
    dataset = prepared(write(tmp_path / "in", files), space, "data.eval_fraction=0.4")
    held, trained = identity.sample_ids(dataset, "eval"), identity.trained_ids(dataset)
    assert len(held) == 2 * len(set(held)) and len({*held, *trained}) == len(held) // 2 + len(trained) == 40
    assert not manifest(dataset).warnings


def test_photos_are_split_by_the_hashes_from_their_folders_digest_or_else_read_again(space, tmp_path, monkeypatch):
    source, read = samples.class_folders(tmp_path / "in", {"a": 15, "b": 15}, extension="jpg"), []
    write(source, {"a/really-a-png.jpg": dot(1)})
    monkeypatch.setattr(origin, "read_file", lambda file: read.append(file) or Path(file).read_bytes())
    first = manifest(dataset := prepared(source, space))
    assert read == [f"{source}/a/really-a-png.jpg"]
    shutil.rmtree(dataset)
    (kept,) = space.downloads.glob(".seen/*.npz")
    kept.write_bytes(kept.read_bytes()[:-200])
    assert manifest(prepared(source, space)) == first and len(read) == 1 + 31


def test_limits_choose_the_same_images_in_any_order(space, tmp_path):
    train, val = ({shade: "ab"[shade % 2] for shade in range(first, first + 20)} for first in (0, 100))
    one = lay_out(tmp_path / "one", "folders", train=train, val=val)
    other = lay_out(tmp_path / "other", "tars", train=dict(reversed(train.items())), val=dict(reversed(val.items())))
    first, second = (
        splits_of(prepared(s, space, "data.max_samples=8", "data.max_eval_samples=5")) for s in (one, other)
    )
    assert first == second and list(map(len, first.values())) == [8, 5]


@pytest.mark.parametrize("form", FORMS)
def test_a_test_split_is_kept_beside_a_validation_split_and_adds_no_class(space, tmp_path, form):
    source = lay_out(tmp_path / "in", form, train=TRAIN, val=VAL, test=TEST | {24: "ant"})
    dataset = prepared(source, space)
    assert splits_of(dataset) == {"train": TRAIN, "eval": VAL, "test": TEST}
    assert manifest(dataset).classes == ["cat", "dog"]
    assert "left out 1 test image of 1 class ('ant') that the model will not have" in manifest(dataset).warnings
    scored = for_evaluation(source, space)
    assert splits_of(scored) == {"eval": VAL, "test": TEST | {24: "ant"}}
    assert set(ownership.datasets(space)) == {dataset, scored}
    assert ownership.foreign_files(space, dataset) == ownership.foreign_files(space, scored) == []


@pytest.mark.parametrize("form", FORMS)
def test_a_source_without_training_data_is_scored(space, tmp_path, form):
    only_test = lay_out(tmp_path / "a", form, test={7: "cat"})
    assert splits_of(for_evaluation(only_test, space)) == {"eval": {7: "cat"}}
    both = lay_out(tmp_path / "b", form, val=VAL, test=TEST)
    assert splits_of(for_evaluation(both, space, "data.format=idx")) == {"eval": VAL, "test": TEST}
    whole = lay_out(tmp_path / "c", form, **{"train" if form == "split column" else "all": TRAIN})
    assert splits_of(for_evaluation(whole, space)) == {"eval": TRAIN}


@pytest.mark.parametrize(
    ("form", "files", "said"),
    [
        ("folders", {"test/1.png": dot(9)}, "not used: test/"),
        ("folders", {"test/cat/1.png": "cut"}, "skipped 1 unreadable test image"),
        ("tables", {"test.csv": "path,label\nimages/gone.png,cat\n"}, "skipped 1 unreadable test image"),
        ("tables", {"test.csv": "path,label\nx.png,cat\nx.png,dog\n"}, "the test split is left out"),
        ("tars", {"test.tar": tar_bytes({"1.png": dot(9)}, "w")}, "the test split is left out"),
        ("parquet", {"test.parquet": "cut"}, "not used: test.parquet"),
    ],
)
def test_an_unusable_test_split_is_left_out(space, tmp_path, form, files, said):
    dataset = prepared(write(lay_out(tmp_path / "in", form, train=TRAIN, val=VAL), files), space)
    assert splits_of(dataset) == {"train": TRAIN, "eval": VAL} and not list(dataset.glob("test*"))
    assert any(said in line for line in manifest(dataset).notes + manifest(dataset).warnings)


def test_a_test_split_does_not_choose_the_input(space, tmp_path):
    source = lay_out(tmp_path / "in", "folders", train=TRAIN, val=VAL)
    before = manifest(prepared(source, space))
    deep = saved(Image.fromarray(np.full((3, 3), 1000, np.uint16)), "PNG")
    write(source, {"test/cat/large.jpg": saved(samples.photo(), "JPEG"), "test/dog/deep.png": deep})
    after = manifest(prepared(source, space))
    assert after.details == before.details | {"raw": False} and after.splits.pop("test").samples == 2
    assert after.splits == before.splits


@pytest.mark.parametrize(("form", "other"), [("folders", "tars"), ("tars", "tables"), ("parquet", "folders")])
def test_a_fixed_set_is_matched_by_name_and_replaces_the_held_out_share(space, tmp_path, form, other):
    source, fixed = lay_out(tmp_path / "in", form, all=TRAIN), {31: "ant", 32: "dog", 3: "dog"}
    given = f"data.eval_source={lay_out(tmp_path / 'fixed', other, all=fixed)}"
    dataset = prepared(source, space, given)
    assert splits_of(dataset) == {"train": TRAIN, "eval": fixed} and manifest(dataset).classes == ["cat", "dog", "ant"]
    assert any("also holds 1 evaluation image" in line for line in manifest(dataset).warnings)
    assert str(tmp_path) not in "".join(identity.sample_names(dataset, "eval") + manifest(dataset).warnings)
    lay_out(tmp_path / "fixed", other, all=fixed | {33: "cat"})
    assert shades(prepared(source, space, given), "eval") == fixed | {33: "cat"}


@pytest.mark.parametrize("form", ["folders", "tables", "tars"])
def test_with_a_fixed_set_a_sources_only_held_out_split_is_a_test_split_if_so_named(space, tmp_path, form):
    given = f"data.eval_source={lay_out(tmp_path / 'fixed', 'folders', train={41: 'cat'}, val=VAL)}"
    tested = prepared(lay_out(tmp_path / "a", form, train=TRAIN, test=TEST | {24: "ant"}), space, given)
    assert splits_of(tested) == {"train": TRAIN, "eval": VAL, "test": TEST}
    assert manifest(tested).classes == ["cat", "dog"]
    replaced = prepared(lay_out(tmp_path / "b", form, train=TRAIN, val=TEST), space, given)
    assert splits_of(replaced) == {"train": TRAIN, "eval": VAL}


def test_a_fixed_set_of_numbers_gets_the_names_that_training_has(space, tmp_path, digits):
    source, fixed = lay_out(tmp_path / "in", "folders", all=TRAIN), lay_out(tmp_path / "b", "tars", all={9: "1"})
    with pytest.raises(InputError, match=r"has 1 class \('1'\), and none is among the 2 classes"):
        prepared(source, space, f"data.eval_source={fixed}")
    names = write(tmp_path, {"map.txt": "dog 0\ncat 1\n"}) / "map.txt"
    assert shades(prepared(source, space, f"data.eval_source={fixed}", f"data.class_map={names}"), "eval") == {9: "cat"}
    named = prepared(digits, space, f"data.eval_source={source}", "data.classes=[ant,dog,cat,eel]")
    assert shades(named, "eval") == TRAIN and manifest(named).splits["test"].samples == 31


def test_a_bad_fixed_set_is_named(space, tmp_path, digits):
    flat = write(tmp_path / "flat", {"1.png": dot(1)})
    for given, message in [
        ([f"data.eval_source={tmp_path}/gone"], "data.eval_source: .*gone does not exist"),
        ([f"data.eval_source={flat}"], "data.eval_source: .*flat is in no known format"),
        ([f"data.eval_source={flat}", "data.eval_fraction=0.2"], "data.eval_fraction does not apply"),
        (["data.eval_source=synthetic"], "does not go with synthetic"),
    ]:
        with pytest.raises(InputError, match=message):
            prepared(digits, space, *given)


@pytest.mark.parametrize("form", ["folders", "tars"])
def test_ids_follow_the_readers_order_and_are_the_same_from_the_shards(space, tmp_path, form):
    train = {shade: "ab"[shade >= 40] for shade in range(80)}  # sorted, so that tars get a stride
    source = lay_out(tmp_path / "in", form, train=train, val={5: "b", 200: "a"})
    if form == "folders":
        write(source, {"val/a/x.jpg": saved(samples.photo(), "JPEG"), "val/a/y.bmp": saved(samples.photo(), "BMP")})
    dataset = prepared(source, space)
    kept = {split: identity.sample_ids(dataset, split).tolist() for split in ("train", "eval")}
    assert set(kept["eval"]) & set(kept["train"]) == {kept["train"][list(shades(dataset)).index(5)]}
    (dataset / "train.ids").unlink()
    (dataset / "eval.ids").write_bytes(bytes(24))
    assert {split: identity.sample_ids(dataset, split).tolist() for split in kept} == kept


def test_names_follow_the_samples_past_an_unreadable_one(space, tmp_path):
    source = write(lay_out(tmp_path / "in", "folders", train=TRAIN, val=TEST), {"val/cat/bad.png": "cut"})
    dataset = prepared(source, space, "data.max_unreadable=1")
    names = identity.sample_names(dataset, "eval")
    assert [(source / name).read_bytes() for name in names] == list(map(dot, shades(dataset, "eval")))
    assert sorted(names) == ["val/cat/val1.png", "val/cat/val2.png", "val/dog/val0.png"]
