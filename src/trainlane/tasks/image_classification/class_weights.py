"""What `train.class_weights` makes of a dataset's classes. It needs no torch."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from trainlane import console
from trainlane.data.shards.format import INDEX, Manifest, index_path
from trainlane.errors import InputError
from trainlane.settings.load import suggest


def of(wanted: str | Mapping[str, float], dataset: Path, manifest: Manifest) -> list[float]:
    """One for each class. `balanced` gives every class the same total, and the samples a mean of 1."""
    classes = manifest.classes
    if isinstance(wanted, Mapping):
        for name in wanted.keys() - set(classes):
            raise InputError(
                f"train.class_weights names '{name}', which is not a class.{suggest(name, classes)} "
                f"The data has {console.some(classes)}."
            )
        return [wanted.get(name, 1.0) for name in classes]
    counts = np.zeros(len(classes))
    for shard in manifest.splits["train"].shards:  # a damaged row is found when its sample is read
        labels = np.fromfile(index_path(dataset, shard.name), INDEX)["label"]
        counts += np.bincount(labels[labels < len(classes)], minlength=len(classes))
    weights: list[float] = (counts.sum() / np.count_nonzero(counts) / np.maximum(counts, 1)).tolist()
    return weights
