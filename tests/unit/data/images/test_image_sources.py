"""Labelled images as people keep them: folders, tables, Parquet and mapping files."""

import json
import os
import shutil
import unicodedata
import zipfile

import pyarrow
import pyarrow.parquet
import pytest
import webdataset

from tests.support import samples
from tests.support.samples import dot, manifest, prepared, shades, write
from trainlane.errors import InputError

TRAIN = {1: "cat", 2: "cat", 3: "dog", 4: "dog"}
EVAL = {5: "cat", 6: "dog"}


def tree(train="train", evaluation="val"):
    splits = ((train, TRAIN), (evaluation, EVAL))
    return {f"{split}/{name}/{shade}.png": dot(shade) for split, images in splits for shade, name in images.items()}


def both(dataset):
    return shades(dataset), shades(dataset, "eval")


def refused(source, space, message, *overrides):
    with pytest.raises(InputError, match=message):
        prepared(source, space, *overrides)
    assert not list(space.datasets.glob("[!.]*"))


@pytest.mark.parametrize(
    ("train", "evaluation"),
    [
        *(("train", name) for name in ("val", "valid", "validation", "test")),
        ("wrap/Training", "wrap/Testing"),
        ("seg_train/seg_train", "seg_test/seg_test"),
    ],
)
def test_splits_are_known_by_their_names(space, tmp_path, train, evaluation):
    folder = write(tmp_path / "in", tree(train, evaluation) | {"README.txt": "about"})
    assert both(prepared(folder, space)) == (TRAIN, EVAL)


def test_clutter_nesting_links_and_odd_names(space, tmp_path):
    odd, latin = 'it\'s {a}, "b" \\ \n猫', os.fsdecode(b"caf\xe9")
    clutter = [".DS_Store", "a/Thumbs.db", "a/._1.PNG", "a/.ipynb_checkpoints/1.png", "__MACOSX/a/1.png"]
    files = {"a/1.PNG": dot(1), "a/x/y/2.JpG": dot(2), f"{odd}/{odd}.bmp": dot(3), f"{latin}/{latin}.png": dot(4)}
    folder = write(tmp_path / "in", files | dict.fromkeys(clutter, b"junk"))
    elsewhere = write(tmp_path / "elsewhere", {"5.png": dot(5), "deep/6.png": dot(6)})
    (folder / "linked").symlink_to(elsewhere / "deep")
    (folder / "a/5.png").symlink_to(elsewhere / "5.png")
    (folder / "a/x/circle").symlink_to(folder / "a")
    dataset = prepared(folder, space)
    train, held = both(dataset)
    assert train | held == {1: "a", 2: "a", 5: "a", 3: odd, 4: "caf\\xe9", 6: "linked"}
    assert not any("left out" in warning for warning in manifest(dataset).warnings)


def test_a_zip_from_a_mac(space, tmp_path):
    """Its names are UTF-8 without the flag, and their accents may be decomposed."""
    with zipfile.ZipFile(tmp_path / "in.zip", "w") as archive:
        for name, content in tree().items():
            archive.writestr("photos/" + name.replace("train/cat", "train/@@@").replace("val/cat", "val/%%"), content)
        archive.writestr("__MACOSX/photos/._train", b"junk")
    content = (tmp_path / "in.zip").read_bytes().replace(b"@@@", unicodedata.normalize("NFD", "é").encode())
    (tmp_path / "in.zip").write_bytes(content.replace(b"/%%/", "/é/".encode()))
    assert both(prepared(tmp_path / "in.zip", space)) == ({1: "é", 2: "é", 3: "dog", 4: "dog"}, {5: "é", 6: "dog"})


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_an_archive_of_a_folder_names_the_image_without_a_class(space, tmp_path, kind):
    folder = write(tmp_path / "in", tree("pets/train", "pets/val") | {"pets/train/stray.png": dot(9)})
    dataset = prepared(shutil.make_archive(tmp_path / "pets", kind, folder), space)
    assert both(dataset) == (TRAIN, EVAL) and any("stray.png" in text for text in manifest(dataset).warnings)


def test_a_class_may_be_missing_from_either_split(space, tmp_path):
    dataset = prepared(write(tmp_path / "in", tree() | {"train/ant/7.png": dot(7), "val/cow/8.png": dot(8)}), space)
    assert both(dataset) == (TRAIN | {7: "ant"}, EVAL | {8: "cow"})
    first, second = manifest(dataset).warnings
    assert first.startswith("no training image for 1 class ('cow')")
    assert second.startswith("no evaluation image for 1 class ('ant')")


def test_an_unlabelled_test_folder_is_no_class_and_no_split(space, tmp_path):
    files = {name: content for name, content in tree().items() if name.startswith("train")}
    dataset = prepared(write(tmp_path / "in", files | {"test/unknown/9.png": dot(9)}), space)
    assert manifest(dataset).classes == ["cat", "dog"]
    assert "SOURCE/test has no folder of a training class" in manifest(dataset).warnings[0]


def test_a_split_among_the_classes_is_refused(space, tmp_path):
    refused(write(tmp_path / "in", tree(".", "val")), space, "val looks like a split")
    vehicles = {"train/steam/1.png": dot(1), "train/diesel/2.png": dot(2), "ship/3.png": dot(3)}
    refused(write(tmp_path / "vehicles", vehicles), space, "train may be the training split, or a class")


def test_unreadable_files_are_all_named_and_skipped_only_within_the_tolerance(space, tmp_path):
    bad = {"train/cat/empty.jpg": b"", "train/dog/cut.png": dot(9)[:45], "val/dog/phone.HEIC": b"....ftypheic"}
    folder = write(tmp_path / "in", tree() | bad)
    (folder / "train/cat/gone.png").symlink_to("nothing")
    for tolerance in (0, 3, 0.39):
        message = r"(?s)4 of 10 images.*max_unreadable=4.*empty.jpg.*is empty.*gone.png.*cut.png.*phone.HEIC"
        refused(folder, space, message, f"data.max_unreadable={tolerance}")
    for tolerance in (4, 0.4):
        dataset = prepared(folder, space, f"data.max_unreadable={tolerance}")
        assert both(dataset) == (TRAIN, EVAL)
    details = manifest(dataset).details
    assert details["skipped"] == 4 and details["skipped_files"][0].startswith("SOURCE/train/cat/empty.jpg")
    assert manifest(dataset).warnings[0].startswith("skipped 4 unreadable images")
    with pytest.raises(InputError, match="4 of 10"):  # the lenient run's dataset does not serve a strict one
        prepared(folder, space)


def test_images_in_both_splits_are_reported(space, tmp_path):
    found = manifest(prepared(write(tmp_path / "in", tree() | {"val/dog/copy.png": dot(3)}), space))
    assert found.details["in_both_splits_files"] == [["SOURCE/val/dog/copy.png", "SOURCE/train/dog/3.png"]]
    assert found.details["in_both_splits"] == 1 and "also holds 1 evaluation image" in found.warnings[0]
    same = manifest(prepared(samples.idx_folder(tmp_path / "idx", train=20, test=20), space))
    assert same.details["in_both_splits"] == 20


def test_large_webp_files_are_not_inflated(space, tmp_path):
    folder = samples.class_folders(tmp_path / "in", {"a": 2, "b": 2}, (130, 20), "webp")
    dataset = prepared(folder, space)
    assert {content for content, _ in samples.stored(dataset)} < set(samples.files_of(folder).values())
    stock = webdataset.WebDataset([str(dataset / "train-000000.tar")], shardshuffle=False).decode("rgb8")
    assert [sample["webp"].shape for sample in stock] == [(20, 130, 3)] * 2


def rows(form, images=TRAIN | EVAL):
    return "".join(form.format(shade, name) + "\n" for shade, name in images.items())


LOOSE = {f"img/{shade}.png": dot(shade) for shade in TRAIN | EVAL}
TABLES = {
    "plain": "path,label\n" + rows("img/{}.png,{}"),
    "no header": rows("img/{}.png,{}"),
    "names only": "breed,id\n" + rows("{1},{0}"),
    "spreadsheet": ("My pets\n\nFile Name; Notes; Class\n" + rows("img\\{}.png; a, b; {}")).encode("utf-16"),
    "pandas": ",image_path,label\n" + rows("{0},./img/{0}.png,{1}"),
}


@pytest.mark.parametrize("form", TABLES)
def test_a_table_of_paths_and_labels(space, tmp_path, form):
    others = {"sample_submission.csv": "path,label\nimg/1.png,0\n", "classes.csv": "id,label\n70,cat\n"}
    folder = write(tmp_path / "in", LOOSE | others | {"labels.csv": TABLES[form]})
    for source in (folder, folder / "labels.csv"):
        train, held = both(prepared(source, space))
        assert train | held == TRAIN | EVAL


def test_tables_give_splits_by_their_names_or_by_a_column(space, tmp_path):
    header = "file,label\n"
    named = {"train.csv": header + rows("{}.png,{}", TRAIN), "val.csv": header + rows("{}.png,{}", EVAL)}
    column = {"all.csv": "file,label,split\n" + rows("{}.png,{},train", TRAIN) + rows("{}.png,{},Test", EVAL)}
    beside = {
        f"{split}/metadata.csv": header + rows("../img/{}.png,{}", part)
        for split, part in [("train", TRAIN), ("test", EVAL)]
    }
    for number, tables in enumerate([named, column, beside]):
        assert both(prepared(write(tmp_path / f"in{number}", LOOSE | tables), space)) == (TRAIN, EVAL)


def test_a_name_that_both_splits_have_is_looked_for_in_the_tables_own(space, tmp_path):
    files = {}
    for split, images in (("train", TRAIN), ("val", EVAL)):
        files |= {f"{split}_images/{place}.png": dot(shade) for place, shade in enumerate(images)}
        files[f"{split}.csv"] = "file,label\n" + rows("{}.png,{}", dict(enumerate(images.values())))
    assert both(prepared(write(tmp_path / "in", files), space, "data.format=csv")) == (TRAIN, EVAL)


def test_labels_stay_text_and_numbers_sort_as_numbers(space, tmp_path):
    for number, names in enumerate([["007", "7", "NA"], ["2", "9", "10"]]):
        table = "path,label\n" + rows("img/{}.png,{}", dict(enumerate(names * 2, 1)))
        assert manifest(prepared(write(tmp_path / f"in{number}", LOOSE | {"x.csv": table}), space)).classes == names


def test_a_change_in_an_image_that_a_table_names_is_noticed(space, tmp_path):
    table = write(tmp_path / "in", LOOSE | {"labels.csv": TABLES["plain"]}) / "labels.csv"
    first = prepared(table, space)
    assert prepared(table, space) == first
    write(tmp_path / "in", {"img/1.png": dot(99)})
    train, held = both(prepared(table, space))
    assert (train | held)[99] == "cat"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("img/1.png,dog", "line 8 labels img/1.png 'dog', but an earlier row 'cat'"),
        ("img/7.png,", "line 8 lacks its label"),
        ("img/7.png,cat", "img/7.png cannot be read as an image: no such file"),
        ("8.png,cat", "line 8: '8.png' may be .*a/8.png or .*b/8.png"),
    ],
)
def test_a_doubtful_row_is_refused(space, tmp_path, row, message):
    files = LOOSE | {"a/8.png": dot(8), "b/8.png": dot(9), "labels.csv": TABLES["plain"] + row}
    refused(write(tmp_path / "in", files), space, message)


def test_other_columns_can_be_named(space, tmp_path):
    table = write(tmp_path / "in", LOOSE | {"x.csv": "photo,age,animal\n" + rows("img/{}.png,3,{}")}) / "x.csv"
    refused(table, space, "data.image_field and data.label_field")
    assert manifest(prepared(table, space, "data.image_field=photo", "data.label_field=animal")).classes == [
        "cat",
        "dog",
    ]


def hub_file(path, images, names=("dog", "cat"), labels=("label",)):
    """With the schema and the metadata that the datasets library writes."""
    features = {"img": {"_type": "Image"}} | {key: {"names": names, "_type": "ClassLabel"} for key in labels}
    numbers = [names.index(name) if name else -1 for name in images.values()]
    table = pyarrow.table(
        {"img": [{"bytes": dot(shade), "path": "x.png"} for shade in images]} | dict.fromkeys(labels, numbers),
        metadata={"huggingface": json.dumps({"info": {"features": features}})},
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(table, path, row_group_size=2)
    return path


def test_parquet_as_the_hub_stores_it(space, tmp_path):
    folder = write(tmp_path / "in", {"README.md": "a card", "teaser.png": dot(0)})
    hub_file(folder / "data/train-00000-of-00002.parquet", {1: "cat", 3: "dog", 4: "dog"})
    hub_file(folder / "data/train-00001-of-00002.parquet", {2: "cat"})
    hub_file(folder / "data/validation-00000-of-00001.parquet", EVAL)
    dataset = prepared(folder, space)
    assert both(dataset) == (TRAIN, EVAL) and manifest(dataset).classes == ["dog", "cat"]
    assert {path.suffix for path in dataset.iterdir()} == {".json", ".tar", ".idx", ".ids", ".names"}


def test_parquet_with_plain_bytes_and_names_for_labels(space, tmp_path):
    (tmp_path / "in").mkdir()
    for split, images in (("train", TRAIN), ("test", EVAL)):
        table = pyarrow.table({"image": list(map(dot, images)), "label": list(images.values())})
        pyarrow.parquet.write_table(table, tmp_path / f"in/{split}.parquet")
    assert both(prepared(tmp_path / "in", space)) == (TRAIN, EVAL)


def test_a_parquet_split_with_withheld_labels_is_not_evaluated_on(space, tmp_path):
    hub_file(tmp_path / "in/train.parquet", TRAIN)
    hub_file(tmp_path / "in/test.parquet", {9: None})
    train, held = both(prepared(tmp_path / "in", space))
    assert train | held == TRAIN


def test_parquet_that_is_ambiguous_or_cut_is_refused(space, tmp_path):
    file = hub_file(tmp_path / "x.parquet", TRAIN, labels=("fine_label", "coarse_label"))
    refused(file, space, "fine_label, coarse_label. Name the one with the labels in data.label_field")
    (tmp_path / "cut.parquet").write_bytes(file.read_bytes()[:-20])
    refused(tmp_path / "cut.parquet", space, "cut.parquet cannot be read as Parquet")
    assert manifest(prepared(file, space, "data.label_field=fine_label")).classes == ["dog", "cat"]


@pytest.mark.parametrize(
    "content",
    [
        "dog 0\ncat 1\n",
        "\ufeff# ours\r\nclass_name\tlabel_id\r\n\r\ncat\t1\r\ndog\t0",
        '"cat",1,\n"dog",0,\n'.encode("utf-16"),
    ],
)
def test_a_mapping_file_numbers_the_classes(space, tmp_path, content):
    write(tmp_path, {"map.txt": content})
    dataset = prepared(write(tmp_path / "in", tree()), space, f"data.class_map={tmp_path}/map.txt")
    assert both(dataset) == (TRAIN, EVAL) and manifest(dataset).classes == ["dog", "cat"]


def test_a_table_and_a_mapping_file_in_a_code_page(space, tmp_path):
    table = TABLES["plain"].replace("cat", "bête").encode("cp1252")
    folder = write(tmp_path / "in", LOOSE | {"labels.csv": table})
    write(tmp_path, {"map": "dog 0\nbête 1\n".encode("cp1252")})
    option = f"data.class_map={tmp_path}/map"
    refused(folder, space, r"labels.csv, line \d is not UTF-8.*data\.encoding")
    refused(folder, space, r"map, line 2 is not UTF-8.*data\.encoding", option)
    assert manifest(prepared(folder, space, option, "data.encoding=cp1252")).classes == ["dog", "bête"]


def test_a_mapping_file_may_merge_classes_leave_gaps_and_name_numbers(space, tmp_path, digits):
    folder, option = write(tmp_path / "in", tree() | {"train/big cat/7.png": dot(7)}), f"data.class_map={tmp_path}/map"
    write(tmp_path, {"map": "cat 1\nbig cat 1\ndog 3\n"})
    assert manifest(prepared(folder, space, option)).classes == ["0", "cat + big cat", "2", "dog"]
    write(tmp_path, {"map": "cat 1\nbig cat 2\ndog 3\nant 0\n"})
    assert shades(prepared(folder, space, option)) == TRAIN | {7: "big cat"}
    assert manifest(prepared(digits, space, option)).classes == ["ant", "cat", "big cat", "dog"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("cat 0\n", r"lacks 1 class \('dog'\)"),
        ("cat 0\ndog 1\ncat 2\n", "line 3 gives 'cat' a second number"),
        ("0 cat\n1 dog\n", "line 1 is '0 cat'"),
        ("cat 0\ndog -1\n", "line 2 is 'dog -1'"),
        ("cat 0\ndog 1.5\n", "line 2 is 'dog 1.5'"),
        ("\n", "has no 'class_name label_id' line"),
    ],
)
def test_a_bad_mapping_file_is_refused(space, tmp_path, content, message):
    write(tmp_path, {"map": content})
    refused(write(tmp_path / "in", tree()), space, message, f"data.class_map={tmp_path}/map")
