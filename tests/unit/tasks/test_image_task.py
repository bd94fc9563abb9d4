import numpy as np
import pytest
import torch
import torchvision
from safetensors.torch import save_file
from torchvision.transforms.v2 import functional as reference

from tests.support import samples
from trainlane.data.order import mix
from trainlane.errors import InputError
from trainlane.settings import load
from trainlane.tasks.base import Context
from trainlane.tasks.image_classification import BUILT_IN_MODELS, models, transforms
from trainlane.tasks.image_classification.task import ImageClassification

SEEDS = mix(np.arange(400))


@pytest.mark.parametrize("name", BUILT_IN_MODELS)
def test_built_in_models_have_their_depth(name):
    model = models.create(name, 3, 7, (32, 20), pretrained=False)
    assert model(torch.zeros(2, 3, 32, 20)).shape == (2, 7)
    layers = [n for n, m in model.named_modules() if isinstance(m, torch.nn.Conv2d | torch.nn.Linear)]
    assert sum("shortcut" not in layer for layer in layers) == (4 if name == "mnist-cnn" else int(name[6:]))


def test_every_family_of_torchvision_classifiers_takes_its_smallest_input():
    names = torchvision.models.list_models(torchvision.models)
    families = {torchvision.models.get_model_builder(name).__module__: name for name in reversed(names)}
    families["regnet"] = "regnet_x_400mf"
    del families["torchvision.models.regnet"]  # it cannot be built without memory
    for name in families.values():
        side = models.smallest_input(name)
        with torch.device("cpu" if name.startswith(("regnet", "maxvit")) else "meta"):
            model = models.create(name, 3, 5, (side, side), pretrained=False).train()
            assert model(torch.zeros(2, 3, side, side)).shape == (2, 5), name


@pytest.mark.parametrize("suffix", ["safetensors", "pth"])
def test_starting_weights_get_a_new_head(tmp_path, suffix):
    donor, model = (models.create("resnet8", 3, classes, (8, 8), pretrained=False) for classes in (100, 3))
    path = tmp_path / f"weights.{suffix}"
    (save_file if suffix == "safetensors" else torch.save)(donor.state_dict(), path)
    models.load_starting_weights(model, path)
    assert torch.equal(model.stem[0].weight, donor.stem[0].weight) and model.head.out_features == 3
    with pytest.raises(InputError, match="made for another model"):
        models.load_starting_weights(models.create("resnet20", 3, 3, (8, 8), pretrained=False), path)


def test_torchvisions_weights_are_found_by_name():
    assert models.weights_url("resnet18", "default") == torchvision.models.ResNet18_Weights.DEFAULT.url
    with pytest.raises(InputError, match="Did you mean 'resnet18'"):
        models.weights_url("resnet-18", "")


def test_pad_crop_gives_every_shift_and_nothing_else():
    image = np.random.default_rng(0).integers(1, 256, (16, 16, 3), np.uint8)
    padded = np.pad(image, ((2, 2), (2, 2), (0, 0)))
    shifts = {padded[top : top + 16, left : left + 16].tobytes() for top in range(5) for left in range(5)}
    assert {crop.tobytes() for crop in transforms.pad_crop(np.stack([image] * len(SEEDS)), SEEDS)} == shifts


@pytest.mark.parametrize("shape", [(2, 2, 3), (4, 6, 1), (3, 3, 1)])
def test_flip_mirrors_about_half(shape):
    image = np.arange(np.prod(shape), dtype=np.uint8).reshape(shape)
    assert np.array_equal(transforms.flip(image[None].copy(), np.zeros(1, np.uint64))[0], image)
    flipped = transforms.flip(np.stack([image] * len(SEEDS)), SEEDS)
    mirrored = sum(np.array_equal(one, image[:, ::-1]) for one in flipped)
    assert 160 < mirrored < 240 and mirrored + sum(np.array_equal(one, image) for one in flipped) == len(SEEDS)


def test_random_crops_have_the_sizes_of_torchvisions():
    torch.manual_seed(0)
    image = np.zeros((375, 500, 1), np.uint8)
    ours = [transforms.random_crop(image, draws).shape[:2] for draws in transforms.crop_draws(SEEDS)]
    draw = torchvision.transforms.RandomResizedCrop.get_params
    theirs = [draw(torch.zeros(1, 375, 500), (0.08, 1), (3 / 4, 4 / 3))[2:] for _ in SEEDS]
    assert np.mean(ours, axis=0) == pytest.approx(np.mean(theirs, axis=0), rel=0.06)


def test_evaluation_sees_what_torchvision_gives():
    pixels = np.random.default_rng(0).integers(0, 256, (375, 501, 3), np.uint8)
    steps = transforms.Preprocessing(size=(224, 224), resize_shorter=256, channels=3, mean=[0.4] * 3, std=[0.2] * 3)
    ours = transforms.Normalise(steps)(torch.from_numpy(steps.fit(pixels))[None])[0]
    resized = reference.center_crop(reference.resize(torch.from_numpy(pixels).permute(2, 0, 1), [256]), [224])
    assert torch.allclose(ours, reference.normalize(resized / 255, steps.mean, steps.std), atol=1e-5)


def task_for(dataset, *overrides):
    return ImageClassification(Context(load("quickstart", overrides), samples.manifest(dataset), None))


def test_a_loaded_model_brings_its_own_preprocessing(space, digits, tmp_path):
    grey = task_for(samples.prepared(digits, space))
    model = grey.build()
    grey.export(model, model.state_dict(), tmp_path)
    colour = samples.prepared(samples.class_folders(tmp_path / "in", dict.fromkeys("abcd", 2), (20, 20)), space)
    task = task_for(colour)
    model = task.load(tmp_path)
    batch = task.collate(samples.everything(colour), None)
    assert batch["pixels"].shape == (4, 12, 12, 1)
    assert len({row["label"] for row in task.measure(model, batch)}) == 4
