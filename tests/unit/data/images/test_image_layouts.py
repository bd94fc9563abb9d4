"""Layouts as datasets are published. Each is read as its authors meant it, or refused with what it may be."""

import io
import json
import zipfile

import pyarrow
import pyarrow.parquet
import pytest

from tests.support.samples import dot, manifest, prepared, shades, tar_bytes, write
from trainlane.errors import InputError

TRAIN = {1: "cat", 2: "cat", 3: "dog", 4: "dog"}
EVAL = {5: "cat", 6: "dog"}
SPLITS = {"train": TRAIN, "val": EVAL}
BOTH = TRAIN | EVAL


def images(pattern, splits=SPLITS):
    return {
        pattern.format(split=split, name=name, n=n, day=n % 2): dot(n)
        for split, labels in splits.items()
        for n, name in labels.items()
    }


def lines(pattern, labels, head=""):
    hot = {"cat": "1, 0", "dog": "0, 1"}
    rows = (pattern.format(n=n, name=name, day=n % 2, hot=hot.get(name)) for n, name in labels.items())
    return head + "".join(f"{row}\n" for row in rows)


def tables(file, pattern, head=""):
    return {file.format(split=split): lines(pattern, labels, head) for split, labels in SPLITS.items()}


def zipped(files):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return stream.getvalue()


def parquet(**columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), stream := io.BytesIO())
    return stream.getvalue()


def webdataset(labels):
    return {
        f"{n}.{kind}": part for n, name in labels.items() for kind, part in (("cls", name.encode()), ("png", dot(n)))
    }


def of_class(labels, wanted):
    return {f"{n}.png": dot(n) for n, name in labels.items() if name == wanted}


FLAT, BY_CLASS = images("{split}/{n}.png"), images("{split}/{name}/{n}.png")
JSON_ROW = '{{"file_name": "day{day}/{n}.png", "label": "{name}"}}'
LAYOUTS = {
    "metadata.jsonl over folders of days": images("{split}/day{day}/{n}.png")
    | tables("{split}/metadata.jsonl", JSON_ROW),
    "metadata.csv over folders of days": images("{split}/day{day}/{n}.png")
    | tables("{split}/metadata.csv", "day{day}/{n}.png,{name}", "file_name,label\n"),
    "metadata.parquet": FLAT
    | {
        f"{split}/metadata.parquet": parquet(file_name=[f"{n}.png" for n in labels], label=list(labels.values()))
        for split, labels in SPLITS.items()
    },
    "one metadata.jsonl above the splits": FLAT
    | {
        "metadata.jsonl": "".join(
            lines('{{"file_name": "' + split + '/{n}.png", "label": "{name}"}}', labels)
            for split, labels in SPLITS.items()
        )
    },
    "captions beside class folders": BY_CLASS
    | tables("{split}/metadata.jsonl", '{{"file_name": "{name}/{n}.png", "text": "photo {n}"}}'),
    "Roboflow's one-hot columns": FLAT | tables("{split}/_classes.csv", "{n}.png, {hot}", "filename, cat, dog\n"),
    "ISIC's one-hot columns": FLAT
    | {
        f"{split}_GroundTruth.csv": lines("{n},{hot}", labels, "image,cat,dog\n").replace(", ", ".0,")
        for split, labels in SPLITS.items()
    },
    "Tiny ImageNet": images("train/{name}/images/{n}.png", {"": TRAIN})
    | images("val/images/{n}.png", {"": EVAL})
    | {"val/val_annotations.txt": lines("{n}.png\t{name}\t0\t0\t5\t5", EVAL), "wnids.txt": "cat\ndog\n"}
    | {"train/cat/cat_boxes.txt": "1.png\t0\t0\t5\t5\n", "test/images/9.png": dot(9)},
    "Kaggle's ImageNet": images("train/{name}/{n}.png", {"": TRAIN})
    | images("val/{n}.png", {"": EVAL})
    | {"LOC_val_solution.csv": lines("{n},{name} 1 1 4 4 {name} 2 2 5 5", EVAL, "ImageId,PredictionString\n")},
    "Caffe's lists": images("images/{n}.png") | tables("{split}.txt", "images/{n}.png {name}"),
    "a JSON mapping": FLAT
    | {f"{split}.json": json.dumps({f"{n}.png": c for n, c in labels.items()}) for split, labels in SPLITS.items()},
    "a JSON list": FLAT
    | {
        f"{split}.json": json.dumps([{"image": f"{split}/{n}.png", "label": c} for n, c in labels.items()])
        for split, labels in SPLITS.items()
    },
    "Food-101's lists of paths": images("images/{name}/{n}.png") | tables("meta/{split}.txt", "{name}/{n}"),
    "lists of paths beside class folders": images("{name}/{n}.png") | tables("{split}_list.txt", "{name}/{n}.png"),
    "a tar for each class": {
        f"{split}/{name}.tar": tar_bytes(of_class(labels, name), "w")
        for split, labels in SPLITS.items()
        for name in ("cat", "dog")
    },
    "a zip for each split": {f"{split}.zip": zipped(images("{name}/{n}.png", {"": c})) for split, c in SPLITS.items()},
    "zips beside their tables": {f"{split}.zip": zipped(images("{n}.png", {"": c})) for split, c in SPLITS.items()}
    | tables("{split}.csv", "{n}.png,{name}", "id,label\n"),
    "gzipped WebDataset": {f"{split}-0.tar.gz": tar_bytes(webdataset(labels)) for split, labels in SPLITS.items()},
    "unpacked WebDataset": {f"{s}/{name}": part for s, c in SPLITS.items() for name, part in webdataset(c).items()},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_published_layout_gives_its_classes_and_splits(space, tmp_path, layout):
    dataset = prepared(write(tmp_path / "in", LAYOUTS[layout]), space)
    assert (shades(dataset), shades(dataset, "eval")) == (TRAIN, EVAL)


ARCHIVES = {
    "train.tar": tar_bytes({f"{name}.tar": tar_bytes(of_class(BOTH, name), "w") for name in ("cat", "dog")}, "w"),
    "classes.zip": zipped({f"pets/{name}.zip": zipped(of_class(BOTH, name)) for name in ("cat", "dog")}),
    "shard.tgz": tar_bytes(webdataset(BOTH)),
    "shard.tar.xz": tar_bytes(webdataset(BOTH), "w:xz"),
}


@pytest.mark.parametrize("name", ARCHIVES)
def test_one_archive_of_archives_or_of_samples(space, tmp_path, name):
    dataset = prepared(write(tmp_path, {name: ARCHIVES[name]}) / name, space)
    assert shades(dataset) | shades(dataset, "eval") == BOTH
    assert not (dataset / "unpacked").exists()


def test_what_the_datasets_library_writes(space, tmp_path):
    datasets = pytest.importorskip("datasets")
    folder = write(tmp_path / "photos", BY_CLASS)
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=["dog", "cat"]))
    both = datasets.DatasetDict()
    for split, labels in SPLITS.items():
        files = [str(folder / f"{split}/{name}/{n}.png") for n, name in labels.items()]
        both[split] = datasets.Dataset.from_dict({"image": files, "label": list(labels.values())}, features)
        both[split].to_parquet(tmp_path / f"parquet/{split}.parquet")
    both.save_to_disk(tmp_path / "saved")
    for source in ("saved", "parquet"):
        dataset = prepared(tmp_path / source, space)
        assert (shades(dataset), shades(dataset, "eval")) == (TRAIN, EVAL)
        assert manifest(dataset).classes == ["dog", "cat"]


LOOSE = images("{n}.png")
TAGS = {1: "green red", 2: "red green", 3: "red", 4: "green", 5: "red", 6: "green"}
COCO = {
    "images": [{"id": n, "file_name": f"{n}.png"} for n in BOTH],
    "annotations": [{"image_id": n, "category_id": 1, "bbox": [0, 0, 2, 2]} for n in BOTH],
    "categories": [{"id": 1, "name": "cat"}],
}
REFUSED = {
    "tags with spaces": (LOOSE | {"labels.csv": lines("{n}.png,{name}", TAGS, "path,label\n")}, "multi-label"),
    "tags with bars": (
        LOOSE | {"labels.csv": lines("{n}.png,{name}", TAGS, "path,label\n").replace(" ", "|")},
        "multi-label",
    ),
    "a column of tags": (LOOSE | {"train.csv": lines("{n},clear {name}", BOTH, "image_name,tags\n")}, "multi-label"),
    "lists of labels": (
        LOOSE | {"metadata.jsonl": lines('{{"file_name": "{n}.png", "labels": ["{name}", "pet"]}}', BOTH)},
        "multi-label",
    ),
    "several hot columns": (
        LOOSE | {"_classes.csv": lines("{n}.png, {hot}, 1", BOTH, "filename, cat, dog, pet\n")},
        "multi-label",
    ),
    "a row for each box": (
        LOOSE
        | {
            "_annotations.csv": lines(
                "{n}.png,6,6,{name},0,0,2,2", BOTH, "filename,width,height,class,xmin,ymin,xmax,ymax\n"
            )
            + "1.png,6,6,dog,3,3,5,5\n"
        },
        "detection",
    ),
    "boxes in metadata.jsonl": (
        LOOSE
        | {
            "metadata.jsonl": lines(
                '{{"file_name": "{n}.png", "objects": {{"bbox": [[0, 0, 2, 2]], "categories": [0]}}}}', BOTH
            )
        },
        "detection",
    ),
    "COCO": (FLAT | {f"{split}/_annotations.coco.json": json.dumps(COCO) for split in SPLITS}, "detection"),
    "YOLO": (
        images("images/{split}/{n}.png") | {f"labels/train/{n}.txt": "0 0.5 0.5 0.2 0.2\n" for n in TRAIN},
        "detection",
    ),
    "Roboflow's YOLO": (
        images("{split}/images/{n}.png") | {f"train/labels/{n}.txt": "0 0.5 0.5 0.2 0.2\n" for n in TRAIN},
        "detection",
    ),
    "Pascal VOC": (
        images("JPEGImages/{n}.png") | {f"Annotations/{n}.xml": "<object><bndbox></bndbox></object>" for n in BOTH},
        "detection",
    ),
    "masks": (images("images/{n}.png") | images("masks/{n}.png"), "(?s)two readings.*folders.*segmentation"),
    "splits inside classes": (images("{name}/{split}/{n}.png"), "(?s)two readings.*folders cat, dog.*splits"),
    "classes inside domains": (images("day{day}/{name}/{n}.png"), "(?s)two readings.*day0, day1.*cat, dog"),
    "a table of another name against the folders": (
        images("day{day}/{n}.png") | {"notes.jsonl": lines(JSON_ROW, BOTH)},
        "(?s)two readings.*day0, day1.*cat, dog",
    ),
    "a table of unknown columns over folders": (
        images("day{day}/{n}.png")
        | {"metadata.csv": lines("day{day}/{n}.png,{name},site{day}x{name}", BOTH, "file_name,species,place\n")},
        "(?s)two readings.*day0, day1.*species.*data.label_field",
    ),
    "a first row without its label": (
        images("day{day}/{n}.png") | {"metadata.jsonl": lines(JSON_ROW, BOTH, '{"file_name": "day1/1.png"}\n')},
        "line 1 lacks its label",
    ),
    "numbered archives": (
        {f"part-{day}.tar": tar_bytes({f"{n}.png": dot(n) for n in BOTH if n % 2 == day}, "w") for day in (0, 1)},
        "(?s)If classes.*If parts",
    ),
}


@pytest.mark.parametrize("layout", REFUSED)
def test_another_task_or_two_readings_are_named(space, tmp_path, layout):
    files, message = REFUSED[layout]
    with pytest.raises(InputError, match=message):
        prepared(write(tmp_path / "in", files), space)
    assert not list(space.datasets.glob("[!.]*"))


@pytest.mark.parametrize(
    ("layout", "setting", "expected"),
    [
        ("a table of another name against the folders", "data.format=csv", BOTH),
        ("a table of another name against the folders", "data.format=folders", {n: f"day{n % 2}" for n in BOTH}),
        ("a table of unknown columns over folders", "data.label_field=species", BOTH),
        ("splits inside classes", "data.format=folders", BOTH),
        ("numbered archives", "data.format=folders", {n: f"part-{n % 2}" for n in BOTH}),
    ],
)
def test_the_setting_that_a_refusal_names_settles_it(space, tmp_path, layout, setting, expected):
    dataset = prepared(write(tmp_path / "in", REFUSED[layout][0]), space, setting)
    assert shades(dataset) | shades(dataset, "eval") == expected


@pytest.mark.parametrize(
    "names",
    [
        ["golden retriever", "labrador retriever", "pug"],
        ["Tomato early blight", "Tomato late blight", "Potato early blight", "Potato late blight", "Tomato healthy"],
        ["tench, Tinca tinca", "goldfish, Carassius auratus"],
        ["fresh apple", "rotten apple", "fresh banana", "rotten banana"],
        ["ace of clubs", "ace of hearts", "two of clubs", "two of hearts", "joker"],
        ["no tumor", "tumor"],
        ["Mild Demented", "Very Mild Demented", "Non Demented", "Moderate Demented"],
        ["red fox", "fox squirrel", "red wolf", "grey fox", "grey wolf"],
    ],
)
def test_names_of_several_words_are_not_tags(space, tmp_path, names):
    labels = dict(enumerate(names * 2))
    files = images("{n}.png", {"": labels}) | {"labels.csv": lines('{n}.png,"{name}"', labels, "path,label\n")}
    assert manifest(prepared(write(tmp_path / "in", files), space)).classes == sorted(names)
