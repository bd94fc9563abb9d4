"""Which samples are for training and which for evaluation: by the source's names, or by holding some out."""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from trainlane.data.order import Ids, permutation
from trainlane.errors import InputError
from trainlane.settings.sections.data import Data

TRAIN = "train"
HELD_OUT = ("val", "test")  # in order of preference
_ROLES = {
    **dict.fromkeys(("train", "training", "trainset"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "valset", "eval", "evaluation", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "testset"), "test"),
}


def role(name: str) -> str:
    """The split that a word of the name stands for, if one does: seg_train is "train"."""
    return next((_ROLES[word] for word in re.findall("[a-z]+", name.lower()) if word in _ROLES), "")


def by_role(files: Iterable[Path], folder: Path) -> tuple[list[Path], list[Path], list[Path]]:
    """The files for training, those for evaluation, and the rest. The name nearest to a file decides."""
    groups: dict[str, list[Path]] = {name: [] for name in (TRAIN, *HELD_OUT, "")}
    for file in files:
        parts = file.parts[len(folder.parts) :] if file.is_relative_to(folder) else file.parts[-2:]
        groups[next(filter(None, map(role, reversed(parts))), "")].append(file)
    train = groups.pop(TRAIN) or groups.pop("")
    evaluation = groups.pop("val") or groups.pop("test")
    if not train:
        raise InputError(f"{folder} has only evaluation files, such as {evaluation[0].name}. Add those for training.")
    return train, evaluation, [file for group in groups.values() for file in group]


def _hold_out(labels: Ids, shuffled: Ids, fraction: float) -> tuple[Ids, Ids]:
    """Split shuffled samples so that each class gives its share, and keeps at least one for training."""
    by_class = np.argsort(labels[shuffled], kind="stable")
    counts = np.bincount(labels)
    quota = np.minimum(np.maximum(np.round(counts * fraction), 1), counts - 1)
    place = np.arange(len(labels)) - np.repeat(np.cumsum(counts) - counts, counts)
    held = np.zeros(len(labels), bool)
    held[by_class] = place < np.repeat(quota, counts)
    if not held.any():
        raise InputError("No class has a second image, so none can be held out. Add images, or a val folder.")
    # The held-out samples came first within each class, so what is left needs shuffling again.
    train, evaluation = shuffled[~held], shuffled[held]
    return train[permutation(len(train), int(shuffled[0]))], evaluation[permutation(len(evaluation), 0)]


def choose(train: Ids, evaluation: Ids | None, data: Data) -> tuple[Ids, Ids, list[str]]:
    """From each split's labels, its shuffled rows, and a note. Without `evaluation`, both are rows of `train`."""
    train_rows, notes = permutation(len(train), data.seed), []
    if evaluation is None:
        train_rows, eval_rows = _hold_out(train, train_rows, data.eval_fraction)
        notes.append(f"the source has no evaluation split, so {data.eval_fraction:.0%} of each class is held out")
    else:
        eval_rows = permutation(len(evaluation), data.seed)
    return train_rows[: data.max_samples], eval_rows[: data.max_eval_samples], notes
