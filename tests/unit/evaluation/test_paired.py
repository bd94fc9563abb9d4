import functools

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import f1_score

from benchmarks import verdicts
from trainlane.evaluation.paired import compare


def answers(*kinds):
    """Each kind is a count, a label, and the new and the current model's prediction."""
    rows = [(label, said) for count, label, *said in kinds for _ in range(count)]
    return [tuple({"id": i, "label": label, "prediction": one} for one in said) for i, (label, said) in enumerate(rows)]


def disagreeing(gained, lost, agreed=200):
    return answers((gained, "a", "a", "b"), (lost, "a", "b", "a"), (agreed, "b", "b", "b"))


def judged(pairs, metric="accuracy", **options):
    return compare(pairs, metric, higher_is_better=metric != "loss", **options)


@pytest.mark.parametrize(
    ("metric", "models", "samples", "trials"),
    [
        ("accuracy", verdicts.classifiers, 200, 100),
        ("accuracy", functools.partial(verdicts.classifiers, disagree=0.01), 200, 30),
        ("macro_f1", verdicts.classifiers, 30, 15),
        ("min_class_recall", verdicts.unlike_classifiers, 200, 100),
        ("perplexity", verdicts.language_models, 10, 100),
    ],
)
def test_equal_models_are_seldom_called_different(metric, models, samples, trials):
    assert verdicts.false_alarms(models, metric, samples, trials) <= 0.07


@pytest.mark.parametrize("metric", ["accuracy", "macro_f1", "min_class_recall"])
def test_a_real_difference_is_found_and_lies_in_the_interval(metric):
    pairs = verdicts.classifiers(np.random.default_rng(0), 2000, disagree=0.2, gain=0.15)
    found, mirrored = judged(pairs, metric), judged([pair[::-1] for pair in pairs], metric)
    assert (found.finding, mirrored.finding) == ("better", "worse") and found == judged(pairs, metric)
    highest = 0.35 if metric == "min_class_recall" else 0.3  # Bonferroni's correction widens it
    assert 0 < found.interval[0] < 0.15 < found.interval[1] < highest


@pytest.mark.parametrize(("gained", "lost"), [(0, 0), (3, 0), (4, 0), (8, 0), (8, 3), (14, 3), (30, 20), (45, 20)])
def test_for_accuracy_it_agrees_with_mcnemars_exact_test(gained, lost):
    is_different = gained + lost > 0 and stats.binomtest(gained, gained + lost).pvalue < 0.05
    assert judged(disagreeing(gained, lost)).finding == ("better" if is_different else "no clear difference")


def test_models_that_never_disagree_may_still_differ_by_the_exact_binomial_bound():
    bound = stats.binomtest(0, 100).proportion_ci(0.95).high
    wrong = [({"id": i, "scores": {"exact_match": 0}},) * 2 for i in range(100)]
    for found in (judged(disagreeing(0, 0, 100)), judged(wrong, "exact_match")):
        assert found.interval == pytest.approx((-bound, bound), rel=0.15)


def test_for_a_loss_the_interval_is_near_that_of_the_paired_t_test():
    new, current = np.random.default_rng(0).normal([[2], [2.02]], 0.1, (2, 1000))
    pairs = [tuple({"id": i, "tokens": 5, "loss": losses[i]} for losses in (new, current)) for i in range(1000)]
    for confidence in (0.8, 0.99):
        found = judged(pairs, "loss", confidence=confidence)
        expected = stats.ttest_rel(new, current).confidence_interval(confidence)
        assert found.finding == "better" and found.interval == pytest.approx(tuple(expected), abs=0.0015)


def test_a_class_that_is_lost_shows_in_the_lowest_recall():
    others = [(count, label, said, said) for label in "bcdefghij" for count, said in ((16, label), (4, "a"))]
    pairs = answers((16, "a", "b", "a"), (4, "a", "b", "b"), *others)
    assert judged(pairs, "min_class_recall").finding == "worse"


def test_copies_of_a_sample_are_no_evidence():
    pairs = disagreeing(1, 0)
    assert judged(pairs + pairs[:1] * 50) == judged(pairs)


def test_few_samples_give_a_verdict_only_if_they_prove_one():
    assert judged(disagreeing(0, 10, 0)).finding == "worse"
    for pairs, metric in (
        (disagreeing(0, 1, 0), "accuracy"),
        (disagreeing(0, 5, 0), "accuracy"),
        (disagreeing(1, 1, 10), "macro_f1"),
        (disagreeing(0, 3), "min_class_recall"),
    ):
        found = judged(pairs, metric)
        assert (found.finding, found.interval) == ("too few samples", None)


def test_a_guess_at_an_added_class_is_a_mistake_and_no_further_class():
    pairs = answers((20, "a", "a", "a"), (19, "b", "b", "b"), (1, "b", "added", "a"))
    labels, said = ([new[field] for new, _ in pairs] for field in ("label", "prediction"))
    assert judged(pairs, "macro_f1").value == pytest.approx(f1_score(labels, said, labels=["a", "b"], average="macro"))
