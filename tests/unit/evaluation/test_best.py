"""Choosing the best step from rows of metrics, and the warning of a worse one."""

import math

import numpy as np
import pytest

from trainlane.errors import InputError
from trainlane.evaluation.best import History, check, overfitting_warning
from trainlane.settings import Settings

NAN = math.nan
IMAGES, TEXT = Settings(), Settings(task="causal-lm")


def rows(**curves):
    """An evaluation every 20 steps."""
    points = enumerate(zip(*curves.values(), strict=True), 1)
    return [{"step": 20 * n, **{f"eval_{name}": v for name, v in zip(curves, at, strict=True)}} for n, at in points]


def of_text(perplexities):
    return rows(perplexity=perplexities, loss=np.log(perplexities))


def own(name, **gate):
    return Settings.model_validate({"task": "mine:Mine", "train": {"best_metric": name}, "gate": gate})


@pytest.mark.parametrize(
    ("settings", "best"),
    [
        (IMAGES, 40),
        (IMAGES.replace(train={"best_metric": "macro_f1"}), 60),
        (own("box_iou"), 60),
        (own("rmse"), 40),
        (own("psnr", metric="psnr", better="higher"), 60),
    ],
)
def test_the_best_is_the_earliest_of_equals_and_never_a_nan(settings, best):
    assert History(rows(**{settings.train.best_metric: [NAN, 1, 2, 1, 2, NAN]}), settings).ranking[0] == best


def test_a_metric_of_unknown_direction_is_refused():
    with pytest.raises(InputError, match="whether higher or lower is better"):
        check(own("psnr"))


@pytest.mark.parametrize(
    ("losses", "stop"),
    [([3, 2, 2, 2, 1], 80), ([3, 4, 2, 4, 1], None), ([1, NAN, NAN, 0], 60), ([NAN, NAN, 1], 40), ([NAN, 2, 1], None)],
)
def test_patience_counts_the_evaluations_since_the_best(losses, stop):
    settings, found = IMAGES.replace(train={"early_stopping_patience": 2}), rows(loss=losses)
    stops = (row["step"] for n, row in enumerate(found, 1) if History(found[:n], settings).reason_to_stop(row["step"]))
    assert next(stops, None) == stop


def test_there_is_no_best_among_nans():
    with pytest.raises(InputError, match="loss was nan in every evaluation"):
        History(rows(loss=[NAN, NAN]), IMAGES).step_to_export([20, 40])


def test_the_warning_gives_the_steps_the_values_and_the_fix():
    found = of_text([222, 260, 240, 400, 350, 600, 520, 700])
    warning = overfitting_warning(found, TEXT, 160)
    assert all(
        part in warning for part in ("step 160", "step 20", "perplexity is 700 against 222", "train.export=best")
    )
    assert not overfitting_warning(found, TEXT, 20)


@pytest.mark.parametrize(
    ("curves", "warns"),
    [
        ({"loss": [0.9, 0.5, 0.8, 1.4], "accuracy": [0.7, 0.8, 0.8, 0.75]}, True),
        ({"loss": [0.9, 0.5, NAN], "accuracy": [0.7, 0.8, 0.1]}, True),
        ({"loss": [0.9, 0.35, 0.4, 0.5], "accuracy": [0.7, 0.9, 0.92, 0.93]}, False),
        ({"loss": [0.02, 0.01, 0.03], "accuracy": [1.0, 1.0, 1.0]}, False),
        ({"loss": [0.9, 0.5, 0.54], "accuracy": [0.7, 0.8, 0.79]}, False),
        ({"loss": [0.9, 0.5, 0.9, 0.55, 0.95, 0.6, 0.9], "accuracy": [0.7] * 7}, False),
        ({"loss": [], "accuracy": []}, False),
    ],
)
def test_only_a_clearly_worse_classifier_is_warned_of(curves, warns):
    assert bool(overfitting_warning(rows(**curves), IMAGES, 20 * len(curves["loss"]))) == warns


@pytest.mark.parametrize(("noise", "most"), [(0.02, 0), (0.1, 25)])
def test_noise_seldom_gives_a_warning_and_overfitting_in_it_does(noise, most):
    """Of 500 runs with 20 evaluations each, whose loss has this standard deviation."""
    noises = np.random.default_rng(0).normal(3, noise, (500, 20))
    flat, rising = (
        sum(bool(overfitting_warning(of_text(np.exp(losses + trend)), TEXT, 400)) for losses in noises)
        for trend in (0, np.linspace(0, 1, 20))
    )
    assert flat <= most and rising >= 495
