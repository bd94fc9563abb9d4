"""Indexes WebDataset tars where they lie. Only the index is written."""

import json
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest, xxh3_128, xxh3_128_hexdigest

from trainlane import console, host
from trainlane.data.images import columns, depth, other_tasks, splits, survey
from trainlane.data.images.classes import MAX_CLASSES, Naming, review
from trainlane.data.images.source import class_name, in_order, is_image, is_number
from trainlane.data.images.survey import Survey, Written
from trainlane.data.order import Ids
from trainlane.data.parallel import ordered_map
from trainlane.data.shards.format import INDEX, Shard, Split, index_path, row_keys
from trainlane.data.sources import tars
from trainlane.data.sources.local import matches, walk
from trainlane.errors import InputError
from trainlane.settings.sections.data import Data
from trainlane.workspace import Workspace
from trainlane.workspace.files import flush, key_of


@dataclass(frozen=True)
class _Scanned:
    """A tar's readable samples. Their labels count in `names`, and their checksums are the bare records'."""

    path: Path
    xxh128: str
    rows: NDArray[np.void]
    names: list[str]
    digests: NDArray[np.uint64]
    seen: Survey


def _image(sample: tars.Sample, data: Data) -> str:
    found = [
        name for name in sample.members if (name == data.image_field if data.image_field else is_image(f".{name}"))
    ]
    if len(found) != 1:
        raise InputError(
            f"{sample.where} has the members {', '.join(sample.members)}, and needs one image. "
            "If it has several, name one in data.image_field."
        )
    return found[0]


def label_of(sample: tars.Sample, data: Data) -> str:
    """From a member such as .cls, or from a key of the .json member."""
    label: object = None
    try:
        if name := columns.find(sample.members, ("cls", *columns.LABELS), data.label_field):
            label = sample.content(name).decode("utf-8-sig")
        elif "json" in sample.members:
            fields = json.loads(sample.content("json"))
            label = fields.get(columns.find(fields, columns.LABELS, data.label_field))
    except (ValueError, TypeError, AttributeError, RecursionError):
        pass
    if isinstance(label, list) and len(label) > 1:
        raise other_tasks.multi_label(f"{sample.where} has the labels {label!r:.80}")
    text = str(label).strip() if isinstance(label, int | str) else ""
    if not text or len(text) > 1000 or not text.isprintable() or text == "-1":
        raise InputError(
            f"{sample.where} has no label among its members {', '.join(sample.members)}. Give it a .cls member with "
            "its class as text, or name another member, or a key of its .json, in data.label_field."
        )
    return class_name(text)


def _scan(data: Data, path: Path) -> _Scanned:
    names: dict[str, int] = {}
    seen, whole, rows = Survey(pixel_range=data.pixel_range), xxh3_128(), []
    for sample in tars.samples(path, whole.update):
        image, label = _image(sample, data), names.setdefault(label_of(sample, data), len(names))
        if seen.examine(partial(sample.content, image), f"{sample.where}.{image}", in_place=True):
            checksum = xxh3_64_intdigest(sample.record)
            rows.append((sample.start, len(sample.record), *sample.members[image], label, checksum))
    digests = np.array(seen.digests)
    return _Scanned(path, whole.hexdigest(), np.array(rows, INDEX), list(names), digests[digests != 0], seen)


def _stride(labels: Ids) -> int:
    """1 for shuffled samples. For sorted ones the golden section, which spreads neighbours most evenly."""
    count = len(labels)
    by_chance = float(((np.bincount(labels) / count) ** 2).sum())
    if np.count_nonzero(labels[1:] == labels[:-1]) / count <= by_chance + 0.01 + 4 * math.sqrt(by_chance / count):
        return 1
    return next(stride for stride in range(round(count * 0.618034), 2 * count) if math.gcd(stride, count) == 1)


class _Pool:
    """The samples of several tars, numbered through."""

    def __init__(self, scanned: list[_Scanned], number: Callable[[str], int]) -> None:
        self._scanned = scanned
        self._firsts = np.cumsum([0, *(len(tar.rows) for tar in scanned)])
        self.digests = np.concatenate([tar.digests for tar in scanned])
        self.labels: Ids = np.concatenate(
            [np.array(list(map(number, tar.names)), np.int64)[tar.rows["label"]] for tar in scanned]
        )
        if not len(self.labels):
            raise InputError(f"{scanned[0].path} holds no readable sample. Remove it, or check data.source.")

    def name(self, row: int) -> str:
        tar = int(np.searchsorted(self._firsts, row, side="right")) - 1
        start = self._scanned[tar].rows["start"][row - self._firsts[tar]]
        return f"the sample at byte {start:,} of {self._scanned[tar].path}"

    def write(self, split: str, chosen: Ids, workspace: Workspace, into: Path) -> Split:
        shards: list[Shard] = []
        selection = []
        parts = np.split(chosen, np.searchsorted(chosen, self._firsts[1:-1]))
        for tar, first, part in zip(self._scanned, self._firsts, parts, strict=False):
            if not len(part):
                continue
            rows, name = tar.rows[part - first], f"{split}-{len(shards):06}.tar"
            rows["label"] = self.labels[part]
            rows["checksum"] ^= row_keys(rows)
            index_path(into, name).write_bytes(rows.tobytes())
            flush(index_path(into, name))
            selection.append(xxh3_128_hexdigest(rows.tobytes()))
            path = os.path.relpath(tar.path, into) if tar.path.is_relative_to(workspace.root) else str(tar.path)
            shards.append(Shard(name=name, samples=len(rows), bytes=rows["size"].sum(), xxh128=tar.xxh128, path=path))
        stride = _stride(self.labels[chosen]) if split == "train" else 1
        return Split(samples=len(chosen), shards=shards, stride=stride, selection=key_of(selection))


def _files(place: Path) -> tuple[list[Path], list[Path], list[Path]]:
    if place.is_dir():
        files = [Path(file) for file in walk(str(place)) if file.lower().endswith(tars.NAMES)]
    else:
        files = matches(place) or [place]
    if not files:
        raise InputError(f"{place} holds no .tar file. Check data.source and data.format.")
    return splits.by_role(files, place if place.is_dir() else place.parent) if len(files) > 1 else (files, [], [])


def write(place: Path, naming: Naming, data: Data, workspace: Workspace, into: Path) -> Written:
    train_files, eval_files, unused = _files(place)
    files, seen = train_files + eval_files, Survey()
    progress, scanned = console.Progress("indexing", len(files)), []
    for tar in ordered_map(partial(_scan, data), files, min(host.cpu_count(), len(files)), processes=True):
        scanned.append(tar)
        seen.extend(tar.seen)
        progress.update(len(scanned), "tars")
    survey.check_unreadable(seen.unreadable, data.max_unreadable, len(seen.digests))
    names = in_order(name for tar in scanned for name in tar.names)
    if not names:
        raise InputError(f"{files[0]} holds no sample. Check data.source.")
    if not naming.mapping:
        other_tasks.refuse_tags(names, place)
    # Numbers stay as they are, so that the model agrees with whatever else reads these tars.
    is_numbered = all(map(is_number, names)) and int(names[-1]) < MAX_CLASSES
    own = {name: int(name) if is_numbered else number for number, name in enumerate(names)}
    classes, renumbered = naming.settle(None if is_numbered else names, own[names[-1]], place)
    train = _Pool(scanned[: len(train_files)], lambda name: renumbered[own[name]])
    held_out = _Pool(scanned[len(train_files) :], lambda name: renumbered[own[name]]) if eval_files else train
    train_rows, eval_rows, notes = splits.choose(train.labels, held_out.labels if eval_files else None, data)
    train_rows, eval_rows = np.sort(train_rows), np.sort(eval_rows)
    warnings = review(classes, train.labels[train_rows], held_out.labels[eval_rows])
    stored = {
        "train": train.write("train", train_rows, workspace, into),
        "eval": held_out.write("eval", eval_rows, workspace, into),
    }
    notes.append(f"{console.count(len(files), 'tar')} indexed in place, which must stay where they are")
    if unused:
        notes.append(f"not used: {console.count(len(unused), 'tar')}, such as {unused[0].name}")
    if stored["train"].stride != 1:
        warnings.append(
            "the tars are sorted by class, so samples are read one by one in a mixed order. That is slow on a "
            "parallel file system: shuffle the tars, or give the images themselves"
        )
    pairs = survey.twins(train.digests[train_rows], held_out.digests[eval_rows])
    seen.pixel_range = data.pixel_range or depth.range_of(seen.levels)  # they are scaled as they are decoded
    details, remarks, found = survey.conclude(
        seen, ((held_out.name(eval_rows[one]), train.name(train_rows[other])) for one, other in pairs)
    )
    return Written(classes, stored, details, notes + remarks, warnings + found)
