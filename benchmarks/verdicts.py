"""How often the gate's comparison errs, and how small a difference it finds: `python -m benchmarks.verdicts`."""

import argparse
import functools
from collections import Counter
from collections.abc import Callable

import numpy as np

from trainlane.evaluation.paired import Pair, compare

Models = Callable[[np.random.Generator, int], list[Pair]]

CLASSES = 10
POWER = 0.8


def _answers(random: np.random.Generator, labels: np.ndarray, new: np.ndarray, current: np.ndarray) -> list[Pair]:
    """From whether each model is right. A wrong answer is any other class."""
    said = [
        np.where(is_right, labels, (labels + random.integers(1, CLASSES, len(labels))) % CLASSES).tolist()
        for is_right in (new, current)
    ]
    return [
        ({"id": i, "label": label, "prediction": ours}, {"id": i, "label": label, "prediction": theirs})
        for i, (label, ours, theirs) in enumerate(zip(labels.tolist(), *said, strict=True))
    ]


def classifiers(random: np.random.Generator, samples: int, disagree: float = 0.1, gain: float = 0) -> list[Pair]:
    """Both are wrong on 15% of the samples, and one alone on `disagree`. The new one's accuracy is higher by `gain`."""
    shares = [0.15, (disagree + gain) / 2, (disagree - gain) / 2, 0.85 - disagree]
    kind = random.choice(4, samples, p=shares)
    return _answers(random, random.integers(0, CLASSES, samples), kind % 2 == 1, kind >= 2)


def unlike_classifiers(random: np.random.Generator, samples: int) -> list[Pair]:
    """Their lowest recall is the same, 0.7. The new one has it in every class, and the current one in one."""
    labels = random.integers(0, CLASSES, samples)
    new, current = random.random((2, samples))
    return _answers(random, labels, new < 0.7, current < np.where(labels == 0, 0.7, 0.95))


def language_models(random: np.random.Generator, samples: int, gain: float = 0) -> list[Pair]:
    """Rows have about 50 tokens. Each model's loss on a row has a skewed noise of its own, with a deviation of 0.1."""
    tokens = np.ceil(random.lognormal(3.6, 0.8, samples)).tolist()
    new, current = random.lognormal(0.5, 0.4, samples) + random.exponential(0.1, (2, samples))
    return [
        ({"id": i, "tokens": count, "loss": ours}, {"id": i, "tokens": count, "loss": theirs + gain})
        for i, (count, ours, theirs) in enumerate(zip(tokens, new.tolist(), current.tolist(), strict=True))
    ]


def findings(models: Models, metric: str, samples: int, trials: int) -> Counter[str]:
    random, is_higher = np.random.default_rng(samples), metric not in ("loss", "perplexity")
    return Counter(compare(models(random, samples), metric, higher_is_better=is_higher).finding for _ in range(trials))


def false_alarms(models: Models, metric: str, samples: int, trials: int) -> float:
    found = findings(models, metric, samples, trials)
    return (found["better"] + found["worse"]) / trials


def smallest_found(models: Callable[..., list[Pair]], metric: str, samples: int, trials: int) -> float:
    """The gain that is called better in 80% of the trials, by bisection."""
    low, high = 0.0, min(0.1, 1.4 / samples**0.5)
    for _ in range(5):
        gain = (low + high) / 2
        is_found = findings(functools.partial(models, gain=gain), metric, samples, trials)["better"] >= POWER * trials
        low, high = (low, gain) if is_found else (gain, high)
    return high


EQUAL: list[tuple[str, str, Models, tuple[int, ...]]] = [
    ("accuracy", "disagree on 10%", classifiers, (30, 200, 2000)),
    ("accuracy", "disagree on 1%", functools.partial(classifiers, disagree=0.01), (200,)),
    ("macro_f1", "disagree on 10%", classifiers, (30, 200)),
    ("min_class_recall", "disagree on 10%", classifiers, (200,)),
    ("min_class_recall", "weak in other classes", unlike_classifiers, (200, 2000)),
    ("perplexity", "skewed noise", language_models, (30, 200)),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000, help="for equal models; a fifth as many for each gain")
    trials = parser.parse_args().trials
    for metric, models in (("accuracy", classifiers), ("loss", language_models)):
        for samples in (200, 2000):
            gain = smallest_found(models, metric, samples, trials // 5)
            print(f"{metric}, {samples:,} samples: finds a gain of {gain:.3f}", flush=True)
    for metric, how, equal, sizes in EQUAL:
        for samples in sizes:
            share = false_alarms(equal, metric, samples, trials)
            print(f"{metric}, {how}, {samples:,} samples: {share:.1%} of equal models called different", flush=True)


if __name__ == "__main__":
    main()
