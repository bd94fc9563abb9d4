"""What is said before an image model trains, and what it takes over from its starting weights."""

import json
import pkgutil
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.support import samples, steps
from trainlane.data.sources import fetch
from trainlane.settings import load
from trainlane.tasks.image_classification import models, preparation

BRIEF = ["train.max_steps=2", "train.batch_size=4", "train.eval_epochs=0"]


@pytest.fixture(autouse=True)
def asked_here(monkeypatch):
    """A process of its own would import torch for each question."""
    monkeypatch.setattr(preparation, "ask", lambda question, *given: pkgutil.resolve_name(question)(*given))


def until(space, last_step, *overrides, **options):
    return steps.Stepwise(space, "run", *overrides, **options).through(last_step)


def preprocessing(ran):
    return json.loads((ran.run.model / "config.json").read_text())["preprocessing"]


def strips(folder):
    """All that tells the classes apart lies in the left quarter."""
    noise = np.random.default_rng(0)
    for name, colour in (("cracked", (220, 30, 30)), ("sound", (30, 30, 220))):
        for number in range(12):
            strip = noise.integers(90, 130, (60, 240, 3), np.uint8)
            strip[:, :60] = colour
            samples.write(folder, {f"{name}/{number}.png": samples.saved(Image.fromarray(strip), "PNG")})
    return folder


def test_wide_images_are_warned_of_and_squashing_keeps_them_whole(space, tmp_path):
    source = f"data.source={strips(tmp_path / 'in')}"
    warning = until(space, "shard", source).said("warning")
    assert "cuts off 78%" in warning and "data.crop_mode=squash" in warning
    options = ["data.crop_mode=squash", "data.augment=none", "data.eval_fraction=0.3", "train.max_steps=40"]
    ran = steps.run(space, "whole", source, *BRIEF, *options)
    assert ran.result.evaluation["accuracy"] == 1 and "cuts off" not in ran.said("warning")


def test_other_preprocessing_that_defeats_training_is_warned_of(space, tmp_path):
    def warned(folder, *overrides):
        return until(space, "shard", f"data.source={folder}", *overrides).said("warning")

    arrows = samples.class_folders(tmp_path / "arrows", {"turn left": 3, "turn right": 3})
    assert "data.augment=crop" in warned(arrows) and not warned(arrows, "data.augment=crop")
    samples.photo(300, 300).save(arrows / "turn left/large.png")
    assert "data.image_size=16 data.crop_mode=squash" in warned(arrows)
    large = samples.class_folders(tmp_path / "large", {"a": 2, "b": 2}, (400, 300), "jpg")
    assert "scaled down to 32" in warned(large) and not warned(large, "data.image_size=128")
    white = samples.saved(Image.new("LA", (8, 8), (255, 128)), "PNG")
    assert "all white" in warned(samples.write(tmp_path / "icons", {f"{n % 2}/{n}.png": white for n in range(4)}))


@pytest.mark.parametrize(
    ("overrides", "setting"),
    [
        (["train.batch_size=1", "train.global_batch_size=16"], "train.batch_size"),
        (["train.global_batch_size=2", "cluster.nodes=2"], "train.global_batch_size"),
        (["train.batch_size=1", "model.name=mnist-cnn"], None),
        (["train.batch_size=2"], None),
    ],
)
def test_planning_warns_where_batch_norm_would_never_be_trained(space, overrides, setting):
    warning = until(space, "plan", *overrides).said("warning")
    assert "BatchNorm" in warning and f"Raise {setting} " in warning if setting else not warning


def test_the_photos_recipe_refuses_another_model_with_its_weights(space, digits):
    ran = steps.run(space, "run", f"data.source={digits}", "model.name=resnet50", recipe="photos", code=2)
    assert not ran.last_step and "hf://timm/resnet50.a1_in1k" in ran.said("error")


def test_a_trained_model_hands_on_its_preprocessing_but_not_its_classes(space, tmp_path):
    pets = samples.class_folders(tmp_path / "pets", {"cat": 4, "dog": 4})
    first = steps.run(space, "first", f"data.source={pets}", "data.image_size=20", *BRIEF)
    trees = samples.class_folders(tmp_path / "trees", {"ash": 4, "oak": 4})
    still = [f"model.weights={first.run.model}", "train.learning_rate=1e-9"]
    second = steps.run(space, "second", f"data.source={trees}", *BRIEF, *still)
    assert preprocessing(second)["size"] == [20, 20]
    before, after = (load_file(ran.run.model / "model.safetensors") for ran in (first, second))
    assert torch.allclose(before["stem.0.weight"], after["stem.0.weight"], atol=1e-6)
    assert not torch.allclose(before["head.weight"], after["head.weight"], atol=1e-3)


def test_a_run_keeps_the_preprocessing_that_it_began_with(space, tmp_path):
    config = {"pretrained_cfg": {"input_size": [3, 24, 24], "mean": [0.5] * 3, "std": [0.25] * 3}}
    folder = samples.write(tmp_path / "weights", {"config.json": json.dumps(config)})
    save_file(models.create("resnet8", 3, 5, (24, 24), pretrained=False).state_dict(), folder / "model.safetensors")
    source = samples.class_folders(tmp_path / "in", {"cat": 4, "dog": 4})
    given = [f"data.source={source}", f"model.weights={folder}/model.safetensors", *BRIEF]
    ran = steps.run(space, "run", *given)
    assert (preprocessing(ran)["size"], preprocessing(ran)["std"]) == ([24, 24], [0.25] * 3)
    for file in ran.run.checkpoints.glob("*/complete.json"):  # as version 0.1 wrote it, which took ImageNet's
        file.write_text(json.dumps({key: v for key, v in json.loads(file.read_text()).items() if key != "layout"}))
    for total in (3, 4):
        ran = steps.run(space, "run", *given, f"train.max_steps={total}")
        assert ran.result.resumed_from_step == total - 1
        assert (preprocessing(ran)["size"], preprocessing(ran)["std"]) == ([16, 16], [0.229, 0.224, 0.225])


def test_a_misread_dataset_serves_only_the_run_that_began_on_it(space, tmp_path):
    """Version 0.1 passed over metadata.jsonl, which data.format=folders still does."""
    source = samples.class_folders(tmp_path / "in", {"day0": 4, "day1": 4})
    rows = ({"file_name": f"day{n % 2}/{n // 2}.png", "label": "cat" if n < 4 else "dog"} for n in range(8))
    samples.write(source, {"metadata.jsonl": "\n".join(map(json.dumps, rows))})
    given = [f"data.source={source}", *BRIEF]
    begun = steps.run(space, "old", *given, "data.format=folders")
    settings = load("quickstart", given)
    writer = settings.spec.preparation.dataset(fetch(str(source), space), tmp_path, settings, space)
    shutil.move(begun.result.dataset.path, space.datasets / next(iter(writer.earlier_keys())))

    old = steps.run(space, "old", *given, "train.max_steps=3")
    assert old.result.resumed_from_step == 2 and "may have misread" in old.said("warning")
    for ran, classes in ((old, ["day0", "day1"]), (steps.run(space, "new", *given), ["cat", "dog"])):
        assert [row["class"] for row in ran.result.evaluation["per_class"]] == classes
