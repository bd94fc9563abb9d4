"""Which samples are for training and which are held out: by the source's own splits, or else by their content."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from trainlane.data.order import Ids, mix

# A hash of each sample's content. 0 marks one that has none, such as an unreadable image.
SampleIds = NDArray[np.uint64]

SPLIT_NAMES = {"train": "training", "eval": "evaluation", "test": "test"}


@dataclass(frozen=True)
class Parts:
    """A source's files or folders, by their use."""

    train: list[Path]
    eval: list[Path]
    test: list[Path]
    eval_is_test: bool  # the source has no validation split, so its test split serves as one


def parts(named: Mapping[str, list[Path]], *, scoring: bool) -> Parts:
    """From the paths that are named for `train`, `val` or `test`, and the others under "".

    A source that is read for `scoring` gives what is to be scored as its `train`: its evaluation split, or else all.
    """
    train, val, test = named.get("train") or named.get("", []), named.get("val", []), named.get("test", [])
    if scoring:
        return Parts(val or test or train, [], test if val else [], eval_is_test=False)
    return Parts(train, val or test, test if val else [], eval_is_test=bool(test and not val))


def _lowest(ids: SampleIds, labels: Ids, fraction: float, seed: int) -> NDArray[np.bool_]:
    draws, usable = mix(seed, ids), ids != 0
    ranked = np.lexsort((draws, labels))
    ranked = ranked[usable[ranked]]
    _, firsts, counts = np.unique(labels[ranked], return_index=True, return_counts=True)
    lowest, highest = ranked[firsts], ranked[firsts + counts - 1]
    held: NDArray[np.bool_] = usable & ((draws / 2.0**64 < fraction) | np.isin(ids, ids[lowest]))
    has_none_left = ~np.isin(labels[highest], labels[usable & ~held])
    return held & ~np.isin(ids, ids[highest[has_none_left]])


def held_out(ids: SampleIds, labels: Ids, fraction: float, seed: int) -> NDArray[np.bool_]:
    """Those whose hash lies in the lowest `fraction`. Each class gives at least its lowest, and keeps at least one."""
    held = _lowest(ids, labels, fraction, seed)
    if held.any():
        return held
    # Every class is copies of one sample, as in a smoke test. They go by their places, and are warned of later.
    return _lowest(np.arange(1, len(ids) + 1, dtype=np.uint64) * (ids != 0), labels, fraction, seed)


def subset(ids: SampleIds, labels: Ids, limit: int | None, seed: int) -> Ids:
    """The first `limit` rows by a second hash, so that only a new sample can displace one."""
    return np.lexsort((labels, mix(seed, 1, ids), ids == 0))[:limit]
