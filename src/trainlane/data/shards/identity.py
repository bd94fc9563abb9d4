"""Which samples a dataset holds, by their content, so that two datasets' samples can be matched.

A dataset keeps the ids in `SPLIT.ids`. Where that is missing or damaged, they are computed from the shards.
"""

import contextlib
import json
import os
import pkgutil
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_digest

from trainlane import host
from trainlane.data.parallel import ordered_map
from trainlane.data.shards.format import MANIFEST, Manifest
from trainlane.data.shards.reader import Samples, SplitReader
from trainlane.data.splits import SampleIds as SampleIds
from trainlane.escaping import printable
from trainlane.settings.fields import IMAGE, TEXT
from trainlane.workspace.files import flush, write_text

_CHUNK_BYTES = 8 << 20
_CHECKSUM_BYTES = 8
# Each kind of data finds the ids of its own stored samples. Those modules build on this one, so they are only named.
_IDS_OF = {IMAGE: "trainlane.data.images.stored:ids_of", TEXT: "trainlane.data.text.sample:ids_of"}


def save_ids(dataset: Path, split: str, ids: SampleIds) -> None:
    path, content = dataset / f"{split}.ids", ids.astype("<u8").tobytes()
    path.write_bytes(content + xxh3_64_digest(content))
    flush(path)


def save_names(dataset: Path, split: str, origins: Iterable[str], top: Path) -> None:
    """They are kept relative to the source's folder `top`, so that a dataset is the same wherever that lies."""
    prefix = f"{top}/"
    inside = [origin.replace(prefix, "", 1) for origin in origins]
    names = [os.path.relpath(name, top) if name[0] == "/" else name for name in inside]
    write_text(dataset / f"{split}.names", json.dumps(names))


def sample_ids(dataset: Path, split: str) -> SampleIds:
    """Each image's or document's id, in the order of `SplitReader`. Only a packed training sample has several."""
    with contextlib.suppress(FileNotFoundError):
        content = (dataset / f"{split}.ids").read_bytes()
        if xxh3_64_digest(content[:-_CHECKSUM_BYTES]) == content[-_CHECKSUM_BYTES:]:
            return np.frombuffer(content[:-_CHECKSUM_BYTES], "<u8").astype(np.uint64)
    manifest, reader = Manifest.load(dataset / MANIFEST), SplitReader(dataset, split)
    count, step = reader.split.samples, _CHUNK_BYTES // reader.sample_bytes + 1
    ids_of: Callable[[Samples, Manifest], SampleIds] = pkgutil.resolve_name(_IDS_OF[manifest.task])

    def from_shards(first: int) -> SampleIds:
        return ids_of(reader.read(np.arange(first, min(first + step, count))), manifest)

    return np.concatenate(list(ordered_map(from_shards, range(0, count, step), host.cpu_count())))


def trained_ids(dataset: Path) -> SampleIds:
    """The ids that the training samples would have in an evaluation split, sorted and each once."""
    has_train = "train" in Manifest.load(dataset / MANIFEST).splits
    return np.unique(sample_ids(dataset, "train")) if has_train else np.empty(0, np.uint64)


def sample_names(dataset: Path, split: str) -> list[str]:
    """Where in the source each sample of a held-out split came from. Empty if the dataset does not say."""
    try:
        names: list[str] = json.loads((dataset / f"{split}.names").read_bytes())
    except (FileNotFoundError, ValueError):
        return []
    return list(map(printable, names))


def as_text(sample_id: int) -> str:
    """As predictions have it, since many readers of JSON round numbers of 64 bits."""
    return f"{sample_id:016x}"
