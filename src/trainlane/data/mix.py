"""Several datasets as one. It holds only indexes, which point into their shards, so no sample is written again.

An epoch has every sample of every source at least once. A source with more weight than its size is repeated.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trainlane.data.order import Ids
from trainlane.data.shards import identity
from trainlane.data.shards.format import INDEX, Manifest, Shard, Split, index_path, row_keys, spreading_stride
from trainlane.data.shards.store import Dataset
from trainlane.data.splits import SPLIT_NAMES
from trainlane.errors import InputError
from trainlane.workspace.files import flush, key_of

_FEWEST, _MOST = 100, 10**8  # samples in an epoch: enough for shares within 1%, and an index of 3.2 GB
_MANY_REPEATS = 10


@dataclass(frozen=True)
class Part:
    source: str
    weight: float
    dataset: Dataset

    def samples(self, split: str) -> int:
        splits = self.dataset.manifest.splits
        return splits[split].samples if split in splits else 0


def key(parts: Sequence[Part]) -> str:
    return key_of("mix", [(p.source, p.weight, p.dataset.path.name, p.dataset.manifest.digest) for p in parts])


def _in_an_epoch(parts: Sequence[Part]) -> list[int]:
    weights, sizes = np.array([part.weight for part in parts]), np.array([part.samples("train") for part in parts])
    shares = weights / weights.sum()
    if (total := (sizes / shares).max()) > max(_MOST, sizes.sum()):
        rarest = parts[int((sizes / shares).argmax())]
        raise InputError(
            f"data.mix: an epoch with all of {rarest.source} at so low a weight would have {total:,.0f} samples, and "
            f"the limit is {_MOST:,}. Raise its weight, or set data.max_samples."
        )
    counts: list[int] = np.rint(max(total, _FEWEST) * shares).astype(np.int64).tolist()
    return counts


def _indexes(part: Part, split: str, samples: int, classes: list[str], into: Path, first: int) -> list[Shard]:
    """For so many of the part's samples. Repeats are spread evenly over them."""
    folder, own = part.dataset.path, part.dataset.manifest
    repeats = np.diff(np.arange(part.samples(split) + 1) * samples // part.samples(split))
    numbers, shards = np.array([classes.index(name) for name in own.classes] if own.classes != classes else []), []
    for number, shard in enumerate(own.splits[split].shards, first):
        rows = np.fromfile(index_path(folder, shard.name), INDEX).repeat(repeats[: shard.samples])
        repeats, name = repeats[shard.samples :], f"{split}-{number:06}.tar"
        if len(numbers):  # a damaged row still fails its checksum
            rows["checksum"] ^= row_keys(rows)
            rows["label"] = numbers.take(rows["label"], mode="clip")
            rows["checksum"] ^= row_keys(rows)
        rows.tofile(index_path(into, name))
        flush(index_path(into, name))
        path, size = shard.path or f"../{folder.name}/{shard.name}", int(rows["size"].sum())
        shards.append(Shard(name=name, samples=len(rows), bytes=size, xxh128=shard.xxh128, path=path))
    return shards


def _as_stored(part: Part, split: str) -> Ids:
    """Where the part's reader has each sample of its shards."""
    count = part.samples(split)
    return np.argsort(np.arange(count) * part.dataset.manifest.splits[split].stride % count)


def _write_split(parts: Sequence[Part], split: str, classes: list[str], into: Path) -> Split:
    counts = _in_an_epoch(parts) if split == "train" else [part.samples(split) for part in parts]
    shards: list[Shard] = []
    for part, count in zip(parts, counts, strict=True):
        shards += _indexes(part, split, count, classes, into, len(shards))
    ids = [identity.sample_ids(part.dataset.path, split) for part in parts]
    if split != "train":
        ids = [own[_as_stored(part, split)] for part, own in zip(parts, ids, strict=True)]
        names = [identity.sample_names(part.dataset.path, split) for part in parts]
        if all(names):
            pairs = zip(parts, names, strict=True)
            identity.save_names(into, split, (own[at] for p, own in pairs for at in _as_stored(p, split)), into)
    identity.save_ids(into, split, np.concatenate(ids))
    return Split(
        samples=sum(counts),
        shards=shards,
        stride=spreading_stride(sum(counts)) if split == "train" else 1,
        selection=key_of(counts, [part.dataset.manifest.digest for part in parts]),
    )


def _of_images(details: list[dict[str, Any]]) -> dict[str, Any]:
    if len({tuple(own["pixel_range"]) for own in details if own.get("pixel_range")}) > 1:
        raise InputError("data.mix: the sources' images have different bit depths. Set data.pixel_range.")
    shape = details[0]["shape"] if all(own["shape"] == details[0]["shape"] for own in details) else None
    largest = {name: max(own.get(name, 0) for own in details) for name in ("longest_side", "original_side", "channels")}
    given = {name: own[name] for own in details for name in ("pixel_range", "max_side") if own.get(name)}
    return {"shape": shape, "raw": bool(shape) and all(own["raw"] for own in details), **largest, **given}


def _of_text(details: list[dict[str, Any]]) -> dict[str, Any]:
    shapes = {own["shape"] for own in details}
    splits: dict[str, dict[str, int]] = {}
    for split, counts in (item for own in details for item in own["splits"].items()):
        splits[split] = {name: count + splits.get(split, {}).get(name, 0) for name, count in counts.items()}
    return details[0] | {
        "shape": next(shape for shape in ("chat", "prompt-response", "tokens", "text") if shape in shapes),
        "is_mixed": len(shapes) > 1,
        "splits": splits,
        "chat": any(own["chat"] for own in details),
        **{name: sorted({token for own in details for token in own[name]}) for name in ("stop_ids", "target_ids")},
    }


def write(parts: Sequence[Part], into: Path) -> Manifest:
    manifests = [part.dataset.manifest for part in parts]
    first, having = manifests[0], {split: [part for part in parts if part.samples(split)] for split in SPLIT_NAMES}
    is_alike = all(own.classes == first.classes for own in manifests)
    classes = first.classes if is_alike else sorted({name for own in manifests for name in own.classes})
    splits = {split: _write_split(those, split, classes, into) for split, those in having.items() if those}
    notes, warnings = [], []
    trained = [(part, identity.trained_ids(part.dataset.path)) for part in parts]
    for part, count in zip(parts, _in_an_epoch(parts), strict=True):
        times = count / part.samples("train")
        passes = "1 pass" if times == 1 else f"{times:.3g} passes"
        notes.append(f"{part.source}: {count / splits['train'].samples:.1%} of an epoch, in {passes} over it")
        if times >= _MANY_REPEATS:
            warnings.append(f"an epoch repeats {part.source} {math.floor(times)} times, which the model may memorise")
        if lacking := [name for name in classes if name not in part.dataset.manifest.classes]:
            notes.append(f"{part.source} lacks {len(lacking)} of the classes, which go by name, such as '{lacking[0]}'")
        others = np.concatenate([ids for other, ids in trained if other is not part])
        if seen := int(np.isin(identity.sample_ids(part.dataset.path, "eval"), others).sum()):
            warnings.append(f"other sources train on {seen:,} evaluation samples of {part.source}, which flatters it")
    details = (_of_images if classes else _of_text)([own.details for own in manifests])
    details["mix"] = {split: [(part.source, part.samples(split)) for part in those] for split, those in having.items()}
    return Manifest(
        task=first.task, format="mix", classes=classes, splits=splits, details=details, notes=notes, warnings=warnings
    )
