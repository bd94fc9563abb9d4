"""A classifier's results by class. A user's own code may give these fields another meaning, so each is checked."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainlane import console
from trainlane.escaping import printable
from trainlane.evaluation.predictions import Row
from trainlane.report import words
from trainlane.report.facts import is_number, records

_MATRIX_CLASSES = 24  # more cannot be read, and KFP keeps the matrix in its database
_WEAKEST = 10
_NAMED = 3


@dataclass(frozen=True)
class Recall:
    name: str
    share: float
    samples: int

    @property
    def tally(self) -> str:
        return f"{round(self.share * self.samples):,} of {self.samples:,}"

    def __str__(self) -> str:
        return f"'{printable(words.shortened(self.name, 40))}' ({self.tally})"


def recalls(evaluation: dict[str, Any]) -> list[Recall]:
    """Of the classes that have samples, the weakest first."""
    found = [
        Recall(str(row["class"]), row["accuracy"], int(row["samples"]))
        for row in records(evaluation, "per_class")
        if "class" in row and is_number(row.get("accuracy")) and is_number(row.get("samples")) and row["samples"] > 0
    ]
    return sorted(found, key=lambda recall: (recall.share, -recall.samples))


def never_right_warning(evaluation: dict[str, Any]) -> str:
    if not (missed := [recall for recall in recalls(evaluation) if recall.share == 0]):
        return ""
    return (
        f"The model is never right on {console.count(len(missed), 'class', 'classes')}: "
        f"{console.some(list(map(str, missed)), _NAMED)}. Check those labels, or train on more such samples."
    )


@dataclass(frozen=True)
class Weakest:
    classes: list[tuple[Recall, str]]  # each with the class that it is most often taken for
    note: str


def weakest(evaluation: dict[str, Any], rows: Sequence[Row]) -> Weakest | None:
    if not (found := recalls(evaluation)):
        return None
    mistakes = Counter((row["label"], row["prediction"]) for row in rows if row.get("label") != row.get("prediction"))
    taken_for = {label: f"{words.shortened(said, 40)} ({n:,})" for (label, said), n in mistakes.most_common()[::-1]}
    notes = [f"The weakest {_WEAKEST} of {len(found):,}."] if len(found) > _WEAKEST else []
    if unseen := sum(row.get("samples") == 0 for row in records(evaluation, "per_class")):
        notes.append(f"The evaluation has no sample of {console.count(unseen, 'more class', 'more classes')}.")
    return Weakest([(recall, taken_for.get(recall.name, "")) for recall in found[:_WEAKEST]], " ".join(notes))


@dataclass(frozen=True)
class Confusion:
    classes: list[str]
    matrix: list[list[int]]


def confusion(evaluation: dict[str, Any]) -> Confusion | None:
    """Of many classes, those with most mistakes are kept and the rest are merged."""
    if not evaluation.get("confusion_matrix"):
        return None
    matrix = np.array(evaluation["confusion_matrix"])
    if matrix.shape != (len(matrix), len(matrix)) or matrix.dtype.kind not in "iuf":
        return None
    named = [str(row["class"]) for row in records(evaluation, "per_class") if "class" in row]
    classes = named if len(named) == len(matrix) else list(map(str, range(len(matrix))))
    if len(classes) > _MATRIX_CLASSES:
        worst = np.sort(np.argsort(matrix.diagonal() - matrix.sum(axis=1), kind="stable")[: _MATRIX_CLASSES - 1])
        groups = np.full(len(classes), len(worst))
        groups[worst] = np.arange(len(worst))
        members = np.eye(_MATRIX_CLASSES, dtype=np.int64)[groups]
        classes, matrix = [*(classes[index] for index in worst), "(others)"], members.T @ matrix @ members
    return Confusion(classes, matrix.tolist())
