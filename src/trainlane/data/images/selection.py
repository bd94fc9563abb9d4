"""A dataset's classes, and which of its sources' images each split gets."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trainlane import console
from trainlane.data import splits
from trainlane.data.images.classes import Naming, review, some_classes
from trainlane.data.images.in_place import tars_in_place
from trainlane.data.images.origin import Origin
from trainlane.data.images.source import ImageSource, Labelled, Named
from trainlane.data.order import Ids, permutation
from trainlane.data.splits import SampleIds
from trainlane.errors import InputError


class Chosen(NamedTuple):
    split: Labelled
    rows: Ids  # in the order in which they are stored

    @property
    def labels(self) -> Ids:
        return self.split.labels[self.rows]

    def name(self, place: int) -> str:
        return self.split.name(self.rows[place])


@dataclass(frozen=True)
class Selection:
    classes: list[str]
    splits: dict[str, Chosen]
    notes: list[str]
    warnings: list[str]


def _shuffled(split: Labelled, rows: Ids, seed: int) -> Chosen:
    return Chosen(split, np.sort(rows) if tars_in_place(split) else rows[permutation(len(rows), seed)])


def _by_content(split: Labelled, rows: Ids, ids: SampleIds, limit: int | None, seed: int) -> Chosen:
    return _shuffled(split, rows[splits.subset(ids[rows], split.labels[rows], limit, seed)], seed)


def _at_most(split: Labelled, limit: int | None, origin: Origin) -> Chosen:
    rows = np.flatnonzero(split.labels >= 0)
    if limit and limit < len(rows):
        return _by_content(split, rows, origin.ids(split), limit, origin.data.seed)
    return _shuffled(split, rows, origin.data.seed)


def _hold_out(split: Labelled, origin: Origin, notes: list[str]) -> dict[str, Chosen]:
    ids, data = origin.ids(split), origin.data
    held = splits.held_out(ids, split.labels, data.eval_fraction, data.seed)
    if not held.any() and ids.all():  # else the unreadable ones are the likelier cause
        raise InputError("No class has a second image, so none can be held out. Add images, or a val folder.")
    notes.append(f"the source has no evaluation split, so {held.sum():,} of its {len(held):,} images are held out")
    return {
        "train": _by_content(split, np.flatnonzero(~held), ids, data.max_samples, data.seed),
        "eval": _by_content(split, np.flatnonzero(held), ids, data.max_eval_samples, data.seed),
    }


def _matched(images: Named, classes: list[str], naming: Naming) -> tuple[Labelled, list[str]]:
    """The images with the numbers of `classes`, and the names of their other classes, numbered after those."""
    split, own = images
    names, numbers = naming.renamed(own, int(split.labels.max())), {name: n for n, name in enumerate(classes)}
    others = list(dict.fromkeys(names[label] for label in np.unique(split.labels) if names[label] not in numbers))
    numbers |= {name: number for number, name in enumerate(others, len(classes))}
    # Two classes may share a name, and are then told apart by their numbers.
    final = [n if classes[n : n + 1] == [name] else numbers.get(name, -1) for n, name in enumerate(names)]
    return Labelled(split.images, np.array(final)[split.labels]), others


def _test(images: Named, classes: list[str], naming: Naming, origin: Origin, warnings: list[str]) -> dict[str, Chosen]:
    """It adds no class, since that would shape the model."""
    split, others = _matched(images, classes, naming)
    if (unknown := split.labels >= len(classes)).any():
        count = console.count(int(unknown.sum()), "test image")
        warnings.append(f"left out {count} of {some_classes(others)} that the model will not have")
    known = Labelled(split.images, np.where(unknown, -1, split.labels))
    return {} if unknown.all() else {"test": _at_most(known, origin.data.max_eval_samples, origin)}


def _without_evaluation(images: ImageSource) -> ImageSource:
    """For a source whose own evaluation split is replaced. If that is its test split, it becomes one again."""
    if not images.eval:
        return images
    train, classes = images.train, images.classes
    if classes:
        kept = np.setdiff1d(np.arange(len(classes)), np.setdiff1d(images.eval.labels, train.labels))
        train, classes = Labelled(train.images, np.searchsorted(kept, train.labels)), [classes[n] for n in kept]
    if images.eval_is_test:
        return replace(images, train=train, eval=None, classes=classes, test=Named(images.eval, images.classes))
    notes = [*images.notes, "data.eval_source replaces the source's own evaluation split"]
    return replace(images, train=train, eval=None, classes=classes, notes=notes)


def for_training(
    images: ImageSource, fixed: ImageSource | None, naming: Naming, origin: Origin, place: Path
) -> Selection:
    """`fixed` is `data.eval_source`, read for scoring."""
    images = _without_evaluation(images) if fixed else images
    highest = max(int(split.labels.max()) for split in (images.train, images.eval) if split)
    classes, renumbered = naming.settle(images.classes, highest, place)
    train, held_out = (s and Labelled(s.images, renumbered[s.labels]) for s in (images.train, images.eval))
    assert train
    notes, warnings = list(images.notes), list(images.warnings)
    if fixed:
        held_out, others = _matched(Named(fixed.train, fixed.classes), classes, naming)
        if held_out.labels.min() >= len(classes):
            raise InputError(
                f"data.eval_source has {some_classes(others)}, and none is among the {some_classes(classes)} of "
                f"{place}. Classes are matched by name: rename them, or list both names in data.class_map."
            )
        classes, notes, warnings = classes + others, notes + fixed.notes, warnings + fixed.warnings
        if fixed.test:
            notes.append("not used: the test split of data.eval_source")
    if held_out:
        chosen = {
            "train": _at_most(train, origin.data.max_samples, origin),
            "eval": _at_most(held_out, origin.data.max_eval_samples, origin),
        }
    else:
        chosen = _hold_out(train, origin, notes)
    warnings += review(classes, chosen["train"].labels, chosen["eval"].labels)
    if images.test:
        chosen |= _test(images.test, classes, naming, origin, warnings)
    return Selection(classes, chosen, notes, warnings)


def for_scoring(images: ImageSource, naming: Naming, origin: Origin) -> Selection:
    classes, chosen = naming.renamed(images.classes, int(images.train.labels.max())), {}
    classes = list(dict.fromkeys(classes)) if naming.mapping else classes  # which may merge some
    for name, part in (("eval", Named(images.train, images.classes)), ("test", images.test)):
        if part:
            split, others = _matched(part, classes, naming)
            classes, chosen[name] = classes + others, _at_most(split, origin.data.max_eval_samples, origin)
    return Selection(classes, chosen, images.notes, images.warnings)
