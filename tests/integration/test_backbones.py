"""timm's and transformers' image models, frozen or not. Each library alone says what an export should predict."""

import json
import os
import pkgutil
import signal
from unittest import mock

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

from tests.support import ranks, samples, steps
from trainlane.errors import InputError
from trainlane.evaluation import predictions
from trainlane.settings import load
from trainlane.tasks.image_classification import checks, footprint, preparation, timm_models, transformers_models
from trainlane.tasks.image_classification.task import ImageClassification
from trainlane.tasks.image_classification.transforms import Normalise, Preprocessing

SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
SQUARE = {"height": 32, "width": 32}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for number in range(26):
        place = folder / ("val" if number < 6 else "train") / ("cat", "dog")[number % 2]
        place.mkdir(parents=True, exist_ok=True)
        samples.photo(150 + 7 * number, 190 - 3 * number, number).save(place / f"{number}.png")
    return folder


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    torch.manual_seed(0)
    for name in ("test_resnet", "test_vit"):
        timm.models.save_for_hf(timm.create_model(name, num_classes=2), folder / name, safe_serialization=True)
    transformers.Dinov2Model(transformers.Dinov2Config(**SMALL)).save_pretrained(folder / "dinov2")
    transformers.BitImageProcessor(size={"shortest_edge": 37}, crop_size=SQUARE).save_pretrained(folder / "dinov2")
    vit = transformers.ViTForImageClassification(transformers.ViTConfig(**SMALL, intermediate_size=32, num_labels=5))
    vit.save_pretrained(folder / "vit")
    transformers.ViTImageProcessor(size=SQUARE).save_pretrained(folder / "vit")
    return folder


def run(space, name, base, photos, *overrides, **options):
    given = [f"model.name={base}", f"data.source={photos}", "train.epochs=2", "train.batch_size=4", *overrides]
    with mock.patch.object(preparation, "ask", lambda question, *given: pkgutil.resolve_name(question)(*given)):
        return steps.run(space, name, *given, recipe="few-photos", **options)


@torch.no_grad()
def by_its_library(folder):
    if (folder / "preprocessor_config.json").exists():
        model = transformers.AutoModelForImageClassification.from_pretrained(folder)
        processor = transformers.AutoImageProcessor.from_pretrained(folder)
        return model.config.id2label, lambda image: model(**processor(image, return_tensors="pt")).logits[0]
    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return model.pretrained_cfg["label_names"], lambda image: model(transform(image)[None])[0]


@pytest.mark.parametrize(
    ("base", "overrides"),
    [
        ("test_resnet", ["model.freeze=[conv1, bn1, layer1]", "data.image_size=64", "data.crop_mode=squash"]),
        ("test_vit", ["model.freeze=false", "data.image_size=48", "data.augment=trivial"]),
        ("dinov2", ["gate.metric=accuracy"]),
        ("vit", ["model.freeze=vit.embeddings", "train.parallelism=fsdp", "cluster.nodes=2"]),
    ],
)
def test_the_library_alone_gives_an_exports_predictions(space, bases, photos, base, overrides):
    ran = run(space, "run", bases / base, photos, *overrides)
    names, logits = by_its_library(ran.run.model)
    rows = predictions.read(ran.run.predictions)
    with torch.no_grad():
        asked = ImageClassification.predict(ran.run.model, [str(photos / row["source"]) for row in rows])
        for row, answer in zip(rows, asked, strict=True):
            chances = logits(Image.open(photos / row["source"])).softmax(0)
            assert row["prediction"] == answer["output"] == names[int(chances.argmax())]
            assert row["confidence"] == pytest.approx(float(chances.max()), abs=1e-3)
    assert len(rows) == 6 and "with a new head" in ran.run.attempt("train-1").log(0).read_text()
    if base == "test_resnet":  # BatchNorm's statistics are among the tensors
        before, after = (load_file(folder / "model.safetensors") for folder in (bases / base, ran.run.model))
        kept = {name.partition(".")[0] for name in before if torch.equal(before[name], after[name])}
        changed = {name.partition(".")[0] for name in before if not torch.equal(before[name], after[name])}
        assert kept - changed == {"conv1", "bn1", "layer1"}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("Bit", {"size": {"shortest_edge": 256}}),
        ("CLIP", {}),
        ("ConvNext", {"size": {"shortest_edge": 224}}),
        ("ConvNext", {"size": {"shortest_edge": 384}}),
        ("Levit", {}),
        ("Siglip", {}),
        ("ViT", {}),
    ],
)
def test_images_are_prepared_as_by_the_models_own_processor(tmp_path, kind, options):
    processor = getattr(transformers, f"{kind}ImageProcessor")(**options)
    processor.save_pretrained(tmp_path)
    transformers.ViTConfig().save_pretrained(tmp_path)
    details = mock.Mock(is_small=False, channels=3, longest_side=500, shape=None)
    settings = load("few-photos", ["data.source=photos"])
    steps = Preprocessing.choose(settings, details, transformers_models.pretraining(tmp_path))
    for size in ((500, 375), (333, 502)):
        pixels = np.array(samples.photo(*size))
        ours = Normalise(steps)(torch.from_numpy(steps.fit(pixels).copy())[None])
        theirs = processor(Image.fromarray(pixels), return_tensors="pt")["pixel_values"]
        assert (ours - theirs).abs().max() < 1e-3


def counting_images(attempt, rank):
    """Each batch that is decoded leaves its size. The first attempt is asked to stop after one."""
    from trainlane.tasks.image_classification.batches import Batcher

    decode = Batcher.__call__

    def counting(self, given, seeds):
        with (attempt.run.workspace.root / f"{attempt.run.name}.txt").open("a") as file:
            print(len(given), file=file)
        if attempt.name == "train-1" and attempt.run.name == "stopped":
            os.kill(os.getpid(), signal.SIGUSR1)
        return decode(self, given, seeds)

    Batcher.__call__ = counting


def test_a_frozen_backbones_features_are_computed_once_and_change_nothing(space, bases, photos):
    def job(name, *overrides, **options):
        given = [f"model.name={bases / 'dinov2'}", f"data.source={photos}", "train.epochs=3", "train.batch_size=3"]
        given += ["train.global_batch_size=8", "train.eval_epochs=1", "train.optimizer=sgd", "train.learning_rate=0.1"]
        return ranks.job(space, name, *given, *overrides, recipe="few-photos", hook=counting_images, **options)

    def decoded(name):
        return sum(map(int, (space.root / f"{name}.txt").read_text().split()))

    once, always = job("once"), job("always", "model.freeze=dinov2")
    assert decoded("once") == 20 + 6 and decoded("always") > 3 * 20
    assert ranks.largest_difference(once.weights, always.weights) < 1e-5
    assert not job("stopped", ranks=2).outcome.finished and 0 < decoded("stopped") < 20
    assert ranks.largest_difference(once.weights, job("stopped", ranks=2).weights) < 1e-5
    assert decoded("stopped") == 20 + 6
    space.run("once").precomputed("train").write_bytes(b"damaged")
    assert job("once", "train.epochs=4").outcome.step == 12 and decoded("once") == 20 + 6 + 20


def test_planning_refuses_what_cannot_work(bases, tmp_path):
    with pytest.raises(InputError, match=r"cannot take data\.image_size=64.*its own is 32"):
        checks.check_library(str(bases / "vit"), 64, False)
    with pytest.raises(InputError, match=r"names 'layr1'.*Did you mean 'layer1'"):
        checks.check_library(str(bases / "test_resnet"), None, ["layr1"])
    with pytest.raises(InputError, match="no model 'resnet81'"):
        timm_models.hub_name("resnet81")
    for kind, message in (
        ("detr", "detection or segmentation is not"),
        ("llava", "Vision-lang"),
        ("gpt2", "causal-lm"),
    ):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": kind}))
        with pytest.raises(InputError, match=message):
            checks.check_library(str(tmp_path), None, False)
    transformers.MobileViTConfig().save_pretrained(tmp_path)
    transformers.MobileViTImageProcessor(size={"shortest_edge": 288}).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="another order than RGB"):
        checks.check_library(str(tmp_path), None, False)
    with pytest.raises(InputError, match="would keep random weights"):
        load("quickstart", ["model.freeze=true"])
    assert timm_models.hub_name("resnet18") == "timm/resnet18.a1_in1k"
    assert not load("photos", ["model.name=timm/resnet50"]).model.weights


def test_an_estimate_counts_only_what_is_trained(bases):
    settings = [load("few-photos", [f"model.name={bases}/dinov2", f"model.freeze={how}"]) for how in (True, False)]
    frozen, whole = (footprint.footprint(one, bases / "dinov2", 8, torch.float32) for one in settings)
    assert 0 < frozen.activations < whole.activations / 10 and frozen.evaluation == whole.evaluation
