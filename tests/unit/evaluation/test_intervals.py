import numpy as np
import pytest
from scipy.stats import binomtest

from trainlane.evaluation import intervals, metrics


def answers(labels, said):
    return [{"label": a, "prediction": b, "loss": 1.0, "in_top5": True} for a, b in zip(labels, said, strict=True)]


@pytest.mark.parametrize(("right", "samples"), [(0, 7), (1, 1), (50, 173), (30, 30)])
def test_a_share_has_scipys_wilson_interval(right, samples):
    expected = pytest.approx(tuple(binomtest(right, samples).proportion_ci(method="wilson")), abs=1e-9)
    assert intervals.of(answers("a" * samples, "a" * right + "b" * (samples - right)), "accuracy") == expected
    scored = [{"scores": {"exact_match": float(n < right)}} for n in range(samples)]
    assert intervals.of([*scored, {"scores": {}}], "exact_match") == expected


def test_a_mean_has_about_the_normal_interval():
    losses = np.random.default_rng(0).normal(2, 0.5, 400)
    rows, half = [{"loss": loss, "tokens": 3} for loss in losses], 1.96 * losses.std() / 20
    expected = np.array([losses.mean() - half, losses.mean() + half])
    assert intervals.of(rows, "loss") == pytest.approx(expected, abs=half / 10)
    assert intervals.of(rows, "perplexity") == pytest.approx(np.exp(expected), rel=0.01)


@pytest.mark.parametrize("name", ["macro_f1", "min_class_recall"])
def test_a_metric_by_class_lies_within_its_interval_though_classes_are_small(name):
    labels = np.arange(300) % 100
    rows = answers(labels, np.where(np.random.default_rng(0).random(300) < 0.8, labels, 0))
    low, high = intervals.of(rows, name)
    assert 0 <= low <= metrics.values(rows)[name] < high <= 1


def test_there_is_none_where_the_rows_cannot_give_one():
    rows = [{"loss": float(n), "tokens": 1} for n in range(20)]
    assert intervals.of(rows[:3], "loss") is None and intervals.of([], "loss") is None
    assert intervals.of(rows, "hellaswag_acc") is None
    assert intervals.of([*rows, {"loss": None, "tokens": 1}], "loss") is None
