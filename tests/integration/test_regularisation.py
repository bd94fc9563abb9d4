"""TrivialAugment, mixup, CutMix, EMA and class weights."""

import signal

import numpy as np
import pytest
import torch
from sklearn.utils.class_weight import compute_class_weight
from torchvision.transforms import InterpolationMode, v2

from tests.support import ranks, samples, steps
from trainlane.data.order import Order, mix
from trainlane.data.shards.reader import SplitReader
from trainlane.errors import InputError
from trainlane.settings import load
from trainlane.tasks.image_classification import class_weights, mixing, trivial_augment
from trainlane.training.partners import Partners

ALL = ["data.augment=trivial", "train.mixup=0.4", "train.cutmix=1", "train.ema=0.9", "train.class_weights=balanced"]
SHORT = ["train.epochs=2", "train.global_batch_size=24", "train.save_steps=3"]


@pytest.mark.parametrize("parallelism", ["ddp", "fsdp"])
def test_a_killed_run_ends_with_the_weights_of_an_undisturbed_one(space, digits, parallelism):
    given = [f"data.source={digits}", *ALL, *SHORT, "train.batch_size=5", f"train.parallelism={parallelism}"]
    sound = ranks.job(space, "sound", *given, ranks=2)
    assert -signal.SIGKILL in ranks.job(space, "killed", *given, ranks=2, hook=ranks.killed_in_step_8).codes
    resumed = ranks.job(space, "killed", *given, ranks=2)
    assert "continuing from step 6" in resumed.log and ranks.largest_difference(sound.weights, resumed.weights) == 0


def test_neither_the_ranks_nor_the_micro_batch_change_the_result(space, digits):
    given = [f"data.source={digits}", *ALL, *SHORT, "model.name=mnist-cnn", "train.optimizer=sgd"]
    given += ["train.learning_rate=0.05"]
    one, three, unmixed = (
        ranks.job(space, str(number), *given, *more, ranks=size, hook=ranks.without_dropout).weights
        for number, (size, *more) in enumerate(
            [(1, "train.batch_size=24"), (3, "train.batch_size=1"), (1, "train.mixup=0", "train.cutmix=0")]
        )
    )
    assert ranks.largest_difference(one, three) < 1e-5 and ranks.largest_difference(one, unmixed) > 1e-3


def with_torchs_average(attempt, rank):
    from torch.optim.swa_utils import AveragedModel

    from trainlane.training.callbacks import Averaging

    def blend(average, weight, updates):
        return average.lerp(weight, 1 - min(0.4, int(updates) / (int(updates) + 9)))

    def start(self, state):
        self.theirs = AveragedModel(state.parallel.model, avg_fn=blend)
        self.theirs.update_parameters(state.parallel.model)

    def step(self, state, *rest, ours=Averaging.on_step_end):
        ours(self, state, *rest)
        self.theirs.update_parameters(state.parallel.model)
        torch.save(self.theirs.module.state_dict(), attempt.run.workspace.root / f"{state.step}.pt")

    Averaging.on_train_start, Averaging.on_step_end = start, step


def test_the_average_is_torchs_and_is_what_is_evaluated_and_exported(space, digits):
    given = [f"data.source={digits}", "model.name=mnist-cnn", *SHORT, "train.ema=0.4", "train.export=best"]
    # So high a rate overshoots, and an early step is the best.
    ran = steps.run(space, "run", *given, "train.eval_steps=1", "train.learning_rate=0.3", hook=with_torchs_average)
    step, exported = ran.result.exported_step, ranks.load_file(ran.run.model / "model.safetensors")
    assert ranks.largest_difference(exported, torch.load(space.root / f"{step}.pt")) < 1e-6
    (during,) = (row for row in ran.run.metric_rows() if row["step"] == step and "eval_loss" in row)
    assert during["eval_loss"] == pytest.approx(ran.result.evaluation["loss"], rel=1e-5)


def test_each_sample_is_the_partner_of_one_other_in_its_step(space, digits):
    reader = SplitReader(samples.prepared(digits, space), "train")
    order = Order(reader.split.samples, reader.sample_bytes, 40, 0)
    for step in range(2 * order.steps_per_epoch):
        batch = order.batch(step)
        whole = Partners(order, reader).add_to(reader.read(batch), step)
        assert sorted(whole.partners) == list(range(len(batch))) and (whole.ids[whole.partners] != batch).all()
        parts = [Partners(order, reader).add_to(reader.read(order.batch(step, rank, 3)), step) for rank in range(3)]
        assert np.concatenate([part.ids[part.partners] for part in parts]).tolist() == batch[whole.partners].tolist()


@pytest.mark.parametrize("setting", ["train.mixup=0.4", "train.cutmix=1"])
def test_a_label_has_the_share_that_its_image_has_of_the_pixels(setting):
    labels = torch.arange(2000) % 2
    drawn = mixing.draws(mix(np.arange(2000)), load("quickstart", [setting]).train, (12, 20))
    images = labels.float().view(-1, 1, 1, 1).expand(-1, 3, 12, 20)
    mixed, targets = mixing.mixed(images, labels, torch.arange(2000) ^ 1, drawn, 2)
    assert torch.allclose(mixed.mean((1, 2, 3)), targets[:, 1], atol=1e-5) and torch.allclose(
        targets.sum(1), torch.ones(1)
    )
    if "mixup" in setting:  # the variance of Beta(a, a) is 1 / (8a + 4)
        assert float(targets[::2, 1].var()) == pytest.approx(1 / 7.2, rel=0.1)
    else:
        assert set(mixed.unique().tolist()) == {0, 1} and 0.2 < targets[::2, 1].mean() < 0.5


@pytest.mark.parametrize("channels", [1, 3])
def test_trivial_augments_operations_are_torchvisions(channels):
    theirs = v2.TrivialAugmentWide()
    image = torch.from_numpy(np.array(samples.photo(70, 50))).permute(2, 0, 1)[:channels].contiguous()
    assert list(trivial_augment.OPERATIONS) == list(theirs._AUGMENTATION_SPACE)
    for name, (magnitudes_of, is_signed) in theirs._AUGMENTATION_SPACE.items():
        magnitudes = magnitudes_of(31, 50, 70)
        for level, sign in ((0, 1), (7, -1), (19, 1), (30, -1)):
            magnitude = 0.0 if magnitudes is None else float(magnitudes[level]) * (sign if is_signed else 1)
            wanted = theirs._apply_image_or_video_transform(
                image, name, magnitude, InterpolationMode.NEAREST, {"others": None}
            )
            found = trivial_augment.OPERATIONS[name](image, sign * level / 30)
            assert ((found.int() - wanted).abs() > 1).float().mean() < 0.01, (name, level)


def test_class_weights_are_scikit_learns_and_a_misspelt_class_is_refused(space, tmp_path):
    source = samples.class_folders(tmp_path / "photos", {"cat": 30, "dog": 8, "eel": 3})
    dataset = samples.prepared(source, space)
    manifest, labels = samples.manifest(dataset), SplitReader(dataset, "train").labels()
    wanted = compute_class_weight("balanced", classes=np.arange(3), y=labels)
    assert class_weights.of("balanced", dataset, manifest) == pytest.approx(wanted)
    assert class_weights.of(
        load("quickstart", ["train.class_weights.dog=2"]).train.class_weights, dataset, manifest
    ) == [1, 2, 1]
    with pytest.raises(InputError, match="Did you mean 'dog'"):
        samples.prepared(source, space, "train.class_weights={dogs: 2}")
    with pytest.raises(InputError, match="should be balanced, or a mapping"):
        load("quickstart", ["train.class_weights=[1, 2]"])
