"""Indexes WebDataset tars where they lie. Only the index is written, unless their images are to be shrunk."""

import json
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest, xxh3_128, xxh3_128_hexdigest

from trainlane import console, host
from trainlane.data.images import columns, other_tasks, splits, survey
from trainlane.data.images.classes import MAX_CLASSES
from trainlane.data.images.source import (
    File,
    ImageSource,
    Labelled,
    Named,
    Part,
    class_name,
    in_order,
    is_image,
    is_number,
    optional_test,
)
from trainlane.data.images.survey import Survey
from trainlane.data.order import Ids
from trainlane.data.parallel import ordered_map
from trainlane.data.shards.format import INDEX, Shard, Split, index_path, row_keys, spreading_stride
from trainlane.data.sources import tars
from trainlane.data.sources.local import matches, walk
from trainlane.data.splits import Parts, SampleIds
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
    ids: SampleIds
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
    """1 for shuffled samples."""
    count = len(labels)
    by_chance = float(((np.bincount(labels) / count) ** 2).sum())
    if np.count_nonzero(labels[1:] == labels[:-1]) / count <= by_chance + 0.01 + 4 * math.sqrt(by_chance / count):
        return 1
    return spreading_stride(count)


class Tars(Sequence[File]):
    """The readable images of several tars, numbered through."""

    def __init__(self, scanned: list[_Scanned], data: Data) -> None:
        self._scanned = scanned
        self.stay_in_place = not data.max_side
        self._firsts = np.cumsum([0, *(len(tar.rows) for tar in scanned)])
        self.ids: SampleIds = np.concatenate([tar.ids for tar in scanned])
        self.seen = Survey()
        for tar in scanned:
            self.seen.extend(tar.seen)

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, row: Any) -> Any:
        number = int(np.searchsorted(self._firsts, row, side="right")) - 1
        tar = self._scanned[number]
        start, _, offset, length, *_ = tar.rows[row - self._firsts[number]].item()
        return Part(f"the sample at byte {start:,} of {tar.path}", str(tar.path), start + offset, length)

    def labelled(self, classes: list[str] | None) -> Labelled:
        if not len(self):
            raise InputError(f"{self._scanned[0].path} holds no readable sample. Remove it, or check data.source.")
        numbers = {name: number for number, name in enumerate(classes or [])}
        own = ([numbers[name] if classes else int(name) for name in tar.names] for tar in self._scanned)
        pairs = zip(own, self._scanned, strict=True)
        return Labelled(self, np.concatenate([np.array(labels, np.int64)[tar.rows["label"]] for labels, tar in pairs]))

    def write(self, split: str, chosen: Ids, labels: Ids, workspace: Workspace, into: Path) -> Split:
        """Index the `chosen` rows, which are sorted. `labels` are those of all."""
        shards: list[Shard] = []
        selection = []
        parts = np.split(chosen, np.searchsorted(chosen, self._firsts[1:-1]))
        for tar, first, part in zip(self._scanned, self._firsts, parts, strict=False):
            if not len(part):
                continue
            rows, name = tar.rows[part - first], f"{split}-{len(shards):06}.tar"
            rows["label"] = labels[part]
            rows["checksum"] ^= row_keys(rows)
            index_path(into, name).write_bytes(rows.tobytes())
            flush(index_path(into, name))
            selection.append(xxh3_128_hexdigest(rows.tobytes()))
            path = os.path.relpath(tar.path, into) if tar.path.is_relative_to(workspace.root) else str(tar.path)
            shards.append(Shard(name=name, samples=len(rows), bytes=rows["size"].sum(), xxh128=tar.xxh128, path=path))
        stride = _stride(labels[chosen]) if split == "train" else 1
        return Split(samples=len(chosen), shards=shards, stride=stride, selection=key_of(selection))


def tars_in_place(split: Labelled) -> Tars | None:
    return split.images if isinstance(split.images, Tars) and split.images.stay_in_place else None


def parts_of(place: Path, *, scoring: bool) -> tuple[Parts, list[Path]]:
    if place.is_dir():
        files = [Path(file) for file in walk(str(place)) if file.lower().endswith(tars.NAMES)]
    else:
        files = matches(place) or [place]
    if not files:
        raise InputError(f"{place} holds no .tar file. Check data.source and data.format.")
    return splits.by_role(files, place if place.is_dir() else place.parent, scoring=scoring)


def classes_of(names: list[str]) -> list[str] | None:
    """Numbers stay as they are, so that the model agrees with whatever else reads these samples."""
    return None if all(map(is_number, names)) and int(names[-1]) < MAX_CLASSES else names


def _scan_all(files: list[Path], data: Data) -> tuple[list[_Scanned], list[str]]:
    """The tars, and the labels in them."""
    progress, scanned = console.Progress("indexing", len(files)), []
    for tar in ordered_map(partial(_scan, data), files, min(host.cpu_count(), len(files)), processes=True):
        scanned.append(tar)
        progress.update(len(scanned), "tars")
    if not (names := in_order(name for tar in scanned for name in tar.names)):
        raise InputError(f"{files[0]} holds no sample. Check data.source.")
    return scanned, names


def read(place: Path, data: Data, *, scoring: bool) -> ImageSource:
    used, unused = parts_of(place, scoring=scoring)
    scanned, names = _scan_all(used.train + used.eval, data)
    unreadable = [line for tar in scanned for line in tar.seen.unreadable]
    survey.check_unreadable(unreadable, data.max_unreadable, sum(len(tar.seen.digests) for tar in scanned))
    if not data.class_map:
        other_tasks.refuse_tags(names, place)
    classes, warnings, test = classes_of(names), list[str](), None
    train = Tars(scanned[: len(used.train)], data).labelled(classes)
    evaluation = Tars(scanned[len(used.train) :], data).labelled(classes) if used.eval else None
    if used.test:
        with optional_test(warnings):
            tested, own = _scan_all(used.test, data)
            test = Named(Tars(tested, data).labelled(classes_of(own)), classes_of(own))
    count = len(scanned) + (len(used.test) if test else 0)
    how = (
        "copied into shards, for data.max_side" if data.max_side else "indexed in place, which must stay where they are"
    )
    notes = [f"{console.count(count, 'tar')} {how}"]
    if unused:
        notes.append(f"not used: {console.count(len(unused), 'tar')}, such as {unused[0].name}")
    return ImageSource(train, evaluation, classes, warnings, notes, test=test, eval_is_test=used.eval_is_test)
