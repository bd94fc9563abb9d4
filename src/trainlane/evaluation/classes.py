"""A classifier's results for each class."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from trainlane.evaluation.predictions import Row

_MAX_MATRIX_CLASSES = 1000


def told_apart(classes: Sequence[str]) -> list[str]:
    """The names for predictions, which go by name. A repeated one gets a number, as ImageNet's second crane does."""
    seen, names = Counter[str](), []
    for name in classes:
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return names


def tables(rows: Sequence[Row], classes: Sequence[str]) -> dict[str, Any]:
    """`per_class` and `confusion_matrix`, for `classes` and then any others that the rows name."""
    pairs = Counter((row["label"], row["prediction"]) for row in rows)
    seen, predicted = (Counter(row[field] for row in rows) for field in ("label", "prediction"))
    names = [*classes, *sorted({*seen, *predicted} - set(classes))]

    def of_class(name: str) -> dict[str, Any]:
        right, samples, said = pairs[name, name], seen[name], predicted[name]
        recall = right / samples if samples else None
        return {
            "class": name,
            "samples": samples,
            "accuracy": recall,  # its released name
            "recall": recall,
            "precision": right / said if said else None,
            "f1": 2 * right / (samples + said) if samples + said else None,
        }

    is_small = len(names) <= _MAX_MATRIX_CLASSES
    return {
        "per_class": list(map(of_class, names)),
        "confusion_matrix": [[pairs.get((a, b), 0) for b in names] for a in names] if is_small else None,
    }
