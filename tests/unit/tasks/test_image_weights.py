"""Starting weights load as people save them, and bring their own preprocessing."""

import argparse
import collections
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from safetensors.torch import save_file
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2 import functional as reference

from tests.support import samples
from trainlane.data.images.survey import ImageDetails
from trainlane.errors import InputError
from trainlane.settings import load
from trainlane.tasks.image_classification import checks, models, pretraining, transforms

PHOTOS = ImageDetails(shape=None, raw=False, longest_side=500, channels=3)
TIMM = {"input_size": [3, 288, 288], "crop_pct": 0.95, "interpolation": "bicubic", "mean": [0.5] * 3, "std": [0.5] * 3}


class EasyDict(dict):
    pass


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def network(classes=3, name="resnet8"):
    return models.create(name, 3, classes, (8, 8), pretrained=False)


def prefixed(model, prefix):
    return {prefix + key: value for key, value in model.state_dict().items()}


def same(one, other):
    return all(torch.equal(value, other.state_dict()[key]) for key, value in one.state_dict().items())


SAVED = {
    "compiled": lambda model: prefixed(model, "_orig_mod."),
    "compiled under DDP": lambda model: prefixed(model, "module._orig_mod."),
    "compiled block by block": lambda m: {k.replace("s.0.", "s.0._orig_mod."): v for k, v in m.state_dict().items()},
    "with its options": lambda model: {"model": model.state_dict(), "args": argparse.Namespace(lr=0.1, out=Path())},
    "as PyTorch's tutorial does": lambda model: {
        "model_state_dict": model.state_dict(),
        "optimizer_state_dict": torch.optim.Adam(model.parameters()).state_dict(),
        "best": np.float64(0.9),
        "history": collections.defaultdict(list, loss=[np.zeros(2)]),
        "config": EasyDict(lr=0.1),
    },
    "by Lightning": lambda model: {"state_dict": prefixed(model, "net.") | {"criterion.weight": torch.ones(3)}},
    "beside its average": lambda model: {"model_ema": network().state_dict(), "model": model.state_dict()},
    "averaged": lambda model: torch.optim.swa_utils.AveragedModel(model).state_dict(),
    "in a list": lambda model: [model.state_dict(), 3],
    "whole": lambda model: model,
}


@pytest.mark.parametrize("how", SAVED)
def test_weights_load_however_they_were_wrapped(tmp_path, how):
    donor, model = network(), network()
    torch.save(SAVED[how](donor), tmp_path / "w.pth")
    models.load_starting_weights(model, tmp_path / "w.pth")
    assert same(model, donor)


def test_the_format_before_zip_files_loads(tmp_path):
    donor, model = network(), network()
    content = {"net": donor.state_dict(), "args": argparse.Namespace(lr=1)}
    torch.save(content, tmp_path / "w.pth", _use_new_zipfile_serialization=False)
    models.load_starting_weights(model, tmp_path / "w.pth")
    assert same(model, donor)


def test_nothing_in_a_file_is_run(tmp_path):
    donor, model = network(), network()
    torch.save({"model": donor.state_dict(), "hook": Trap(tmp_path / "ran")}, tmp_path / "w.pth")
    models.load_starting_weights(model, tmp_path / "w.pth")
    assert same(model, donor) and not (tmp_path / "ran").exists()


def test_what_is_passed_over_is_named(tmp_path):
    state = prefixed(network(), "student.") | prefixed(network(), "teacher.") | {"student.proj.weight": torch.ones(1)}
    torch.save(state, tmp_path / "w.pth")
    words = models.load_starting_weights(network(), tmp_path / "w.pth")
    assert "'student.', not 'teacher.'" in words and "proj.weight" in words


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"), (b"", "damaged"), (b"<html>", "damaged")],
)
def test_a_file_without_weights_is_refused(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        checks.check("resnet8", str(samples.write(tmp_path, {"w.pth": content}) / "w.pth"), None)


@pytest.mark.parametrize(
    ("saved", "wanted"), [("resnet20", "resnet8"), ("resnet8", "resnet20"), ("resnet8", "resnet18")]
)
def test_planning_refuses_another_models_weights(tmp_path, saved, wanted):
    torch.save(network(name=saved).state_dict(), tmp_path / "w.pth")
    with pytest.raises(InputError, match="made for another model"):
        checks.check(wanted, str(tmp_path / "w.pth"), None)


@pytest.mark.parametrize(("ours", "rows"), [("abc", [0, 1, 2]), ("cab", [2, 0, 1]), ("012", [0, 1, 2]), ("xyz", None)])
def test_the_last_layer_is_kept_only_for_its_own_classes(tmp_path, ours, rows):
    donor, model = network(), network()
    fresh = model.head.weight.clone()
    save_file(donor.state_dict(), tmp_path / "w.safetensors")
    models.load_starting_weights(model, tmp_path / "w.safetensors", list("abc"), list(ours))
    assert torch.equal(model.head.weight, donor.head.weight[rows] if rows else fresh)
    assert torch.equal(model.stem[0].weight, donor.stem[0].weight)


def chosen(name, weights, *overrides, details=PHOTOS):
    settings = load("photos", [f"model.name={name}", *overrides])
    return transforms.Preprocessing.choose(settings, details, pretraining.find(name, weights))


def as_input(steps, pixels):
    return transforms.Normalise(steps)(torch.from_numpy(steps.fit(pixels))[None])[0]


@pytest.mark.parametrize(
    ("name", "weights", "is_named"),
    [
        ("inception_v3", "IMAGENET1K_V1", False),
        ("efficientnet_v2_l", "IMAGENET1K_V1", False),
        ("resnet50", "IMAGENET1K_V1", False),
        ("resnet50", "IMAGENET1K_V2", True),
        ("vit_b_16", "IMAGENET1K_SWAG_E2E_V1", True),
    ],
)
def test_torchvisions_weights_see_what_its_own_transforms_give(tmp_path, name, weights, is_named):
    published, pixels = torchvision.models.get_model_weights(name)[weights], np.array(samples.photo(501, 375))
    steps = chosen(name, tmp_path / (published.url.rpartition("/")[2] if is_named else "mine.pth"))
    expected = published.transforms()(torch.from_numpy(pixels).permute(2, 0, 1))
    assert torch.allclose(as_input(steps, pixels), expected, atol=0.04)  # two grey levels, for rounding


def test_timms_configuration_is_followed(tmp_path):
    samples.write(tmp_path, {"config.json": json.dumps({"architecture": "resnet18", "pretrained_cfg": TIMM})})
    weights, pixels = tmp_path / "model.safetensors", np.array(samples.photo(501, 375))
    resized = reference.resize(torch.from_numpy(pixels).permute(2, 0, 1), [303], InterpolationMode.BICUBIC)
    expected = reference.center_crop(resized, [288]) / 127.5 - 1
    assert torch.allclose(as_input(chosen("resnet18", weights), pixels), expected, atol=1e-5)
    assert chosen("resnet18", weights, "data.image_size=96").size == (96, 96)
    small = chosen("resnet18", weights, details=ImageDetails(shape=(28, 28, 1), raw=True, longest_side=28, channels=1))
    assert (small.size, small.mean) == ((28, 28), [0.5] * 3)
    assert chosen("resnet50", tmp_path / "unrelated.pth").size == (224, 224)


def test_a_broken_configuration_is_refused(tmp_path):
    samples.write(tmp_path, {"config.json": json.dumps({"pretrained_cfg": TIMM | {"std": [0, 0, 0]}})})
    with pytest.raises(InputError, match=r"config\.json should say"):
        chosen("resnet18", tmp_path / "model.safetensors")
