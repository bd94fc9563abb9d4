"""`data.max_side`. The reference is what the loader sees of the original, resized by torch."""

import io
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from PIL import Image

from tests.support import samples
from trainlane.data.images import codec
from trainlane.data.images.survey import ImageDetails
from trainlane.data.shards import identity
from trainlane.errors import InputError
from trainlane.settings import load
from trainlane.tasks.base import Context
from trainlane.tasks.image_classification import transforms
from trainlane.tasks.image_classification.task import ImageClassification

SIDE = 200
PHOTO = samples.photo(505, 333)


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return {"exif": exif}


def half_transparent():
    image = PHOTO.copy()
    image.putalpha(Image.linear_gradient("L").resize(PHOTO.size))
    return image


FILES = {
    **{f"orientation {number}": (PHOTO, "JPEG", turned(number)) for number in range(1, 9)},
    "a quarter": (PHOTO.resize((2403, 1601)), "JPEG", turned(7)),
    "progressive": (PHOTO, "JPEG", {"progressive": True, **turned(6)}),
    "CMYK": (PHOTO.convert("CMYK"), "JPEG", turned(8)),
    "grey": (PHOTO.convert("L"), "JPEG", {"comment": "its own"}),
    "alpha": (half_transparent(), "PNG", turned(6)),
    "palette": (PHOTO.quantize(64), "GIF", {"transparency": 3}),
    "one bit": (PHOTO.convert("1"), "PNG", {}),
    "16 bits": (Image.fromarray(np.asarray(PHOTO.convert("L"), np.uint16) * 257), "TIFF", {}),
    "WebP": (PHOTO, "WEBP", {}),
    "panorama": (PHOTO.resize((3000, 200)), "JPEG", {}),
    "a line": (PHOTO.resize((2, 3000)), "JPEG", {"subsampling": 0}),
}


@pytest.mark.parametrize("name", FILES)
def test_a_shrunk_image_is_what_the_loader_would_have_seen(name):
    image, kind, options = FILES[name]
    content = samples.saved(image, kind, **options)
    whole, small = codec.encode(content, name), codec.encode(content, name, max_side=SIDE)
    height, width, channels = whole.shape
    size = tuple(max(round(side * SIDE / max(height, width)), 1) for side in (height, width))
    seen = codec.decode(small.content, name, channels)
    assert seen.shape == small.shape == (*size, channels) and small.id == whole.id
    expected = transforms.resize(codec.decode(whole.content, name, channels)[None], size, "bicubic")[0]
    assert np.abs(seen - expected.astype(float)).mean() < 3
    assert codec.encode(content, name, max_side=max(height, width)) == whole


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("period", [2, 3, 5])
def test_stripes_too_fine_to_keep_become_grey(kind, period):
    stripes = 128 + 100 * np.cos(np.arange(1400) * 2 * np.pi / period)
    content = samples.saved(Image.fromarray(np.tile(stripes.astype(np.uint8), (200, 1))), kind)
    assert codec.decode(codec.encode(content, "x", max_side=SIDE).content, "x", 1)[:, 2:-2].std() < 6


def photos():
    """With a small one, a PNG and a duplicate."""
    made = [samples.saved(samples.photo(240, 180, number), "JPEG") for number in range(21)]
    made += [samples.saved(samples.photo(140, 90), "JPEG"), samples.saved(samples.photo(200, 260), "PNG"), made[0]]
    return [(content, number % 2) for number, content in enumerate(made)]


def as_folders(folder, splits=("",)):
    named = {f"{splits[n // 2 % len(splits)]}{label}/{n}.jpg": content for n, (content, label) in enumerate(photos())}
    return samples.write(folder, named)


def as_table(folder):
    rows = "".join(f"{label}/{number}.jpg,{label}\n" for number, (_, label) in enumerate(photos()))
    return samples.write(as_folders(folder), {"labels.csv": f"path,label\n{rows}"}) / "labels.csv"


def as_parquet(folder):
    folder.mkdir()
    rows = [{"image": {"bytes": content, "path": None}, "label": label} for content, label in photos()]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "train.parquet")
    return folder


def as_tars(folder):
    members = {"broken.jpg": b"no image", "broken.cls": b"0"}
    for number, (content, label) in enumerate(photos()):
        members |= {f"{number}.jpg": content, f"{number}.cls": b"%d" % label}
    return samples.write(folder, {"train-0.tar": samples.tar_bytes(members, "w")})


SOURCES = {
    "folders": as_folders,
    "splits": lambda folder: as_folders(folder, ("train/", "val/", "test/")),
    "table": as_table,
    "parquet": as_parquet,
    "tars": as_tars,
    "idx": samples.idx_folder,
}


@pytest.mark.parametrize("name", SOURCES)
def test_every_format_keeps_its_samples_ids_and_splits(space, tmp_path, name):
    source, side = SOURCES[name](tmp_path / "in"), 8 if name == "idx" else SIDE
    options = ["data.eval_fraction=0.3", "data.max_unreadable=1"]
    whole, small = (samples.prepared(source, space, *options, *more) for more in ([], [f"data.max_side={side}"]))
    before, after = samples.manifest(whole), samples.manifest(small)
    assert whole != small and list(before.splits) == list(after.splits) and before.warnings == after.warnings
    total = sum(split.samples for split in after.splits.values())
    assert after.notes[-1].startswith(f"shrank {total - (name != 'idx')} of {total} images to {side} px, from ")
    for split in after.splits:
        ids = identity.sample_ids(small, split).tolist()
        stored = dict(zip(ids, samples.stored(small, split), strict=True))
        originals = dict(zip(identity.sample_ids(whole, split).tolist(), samples.stored(whole, split), strict=True))
        assert sorted(ids) == sorted(identity.sample_ids(whole, split).tolist())
        for key, (content, label) in originals.items():
            longer = max(Image.open(io.BytesIO(content)).size)
            assert max(Image.open(io.BytesIO(stored[key][0])).size) == min(longer, side)
            assert (stored[key][0] == content) == (longer <= side)
            assert stored[key][1] == label or content == photos()[0][0]  # the duplicate has both labels
        assert not any(shard.path for shard in after.splits[split].shards)
        (small / f"{split}.ids").unlink()
        assert identity.sample_ids(small, split).tolist() == ids


def test_twelve_bit_images_are_scaled_before_they_are_shrunk(space, tmp_path):
    files = {f"{n % 2}/{n}.png": samples.saved(Image.new("I;16", (260, 160), 4095 - n), "PNG") for n in range(6)}
    dataset = samples.prepared(samples.write(tmp_path / "in", files), space, f"data.max_side={SIDE}")
    assert all(codec.decode(content, "x", 1).min() > 250 for content, _ in samples.stored(dataset))


def test_it_is_in_no_key_until_it_is_set():
    settings = load("quickstart")
    assert "max_side" not in settings.dataset_options() and "data.max_side" not in settings.fixed_options()


def test_photos_stay_photos_however_small_they_become(space, tmp_path):
    source, settings = as_folders(tmp_path / "in"), load("quickstart")
    manifests = [samples.manifest(samples.prepared(source, space, *more)) for more in ([], ["data.max_side=64"])]
    whole, small = (transforms.Preprocessing.choose(settings, ImageDetails(**made.details)) for made in manifests)
    assert whole == small


def test_a_side_too_small_for_the_model_is_refused_or_warned_of(space, tmp_path, capsys):
    source = as_folders(tmp_path / "in")
    with pytest.raises(InputError, match=r"data\.max_side is 100, less than the data\.image_size of 112"):
        samples.prepared(source, space, "data.max_side=100", "data.image_size=112")
    samples.prepared(source, space, "data.max_side=160", "data.image_size=112")
    assert "blurred" not in "".join(capsys.readouterr())
    samples.prepared(source, space, "data.max_side=120", "data.image_size=112")
    assert "about 90 px, so they are scaled up again to 112, and blurred. Raise it to 171" in "".join(
        capsys.readouterr()
    )


@torch.no_grad()
def test_predict_answers_for_an_original_as_evaluation_did(space, tmp_path):
    source = as_folders(tmp_path / "in", ("train/", "val/"))
    dataset = samples.prepared(source, space, "data.max_side=48")
    task = ImageClassification(Context(load("quickstart"), samples.manifest(dataset), None))
    model = task.build().eval()
    task.export(model, model.state_dict(), tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["max_side"] == 48
    rows = task.measure(model, task.collate(samples.everything(dataset, "eval"), None))
    answers = task.predict(tmp_path, [str(source / name) for name in identity.sample_names(dataset, "eval")])
    said = [answer["probabilities"][answer["output"]] for answer in answers]
    assert said == pytest.approx([row["confidence"] for row in rows], abs=1e-6)
