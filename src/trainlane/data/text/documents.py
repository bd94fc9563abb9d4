"""Tokenises a corpus into documents that fit a sample, and keeps count of what became of its rows."""

import array
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest

from trainlane import console, host
from trainlane.data.parallel import ordered_map
from trainlane.data.splits import SPLIT_NAMES
from trainlane.data.text import sample, shapes
from trainlane.data.text.corpus import Corpus
from trainlane.data.text.encode import Encoder
from trainlane.data.text.example import Example
from trainlane.data.text.packing import packed
from trainlane.data.text.sample import IGNORED, Counts, Document
from trainlane.data.text.shapes import Shapes
from trainlane.data.text.shuffle import shuffled
from trainlane.errors import InputError
from trainlane.settings.sections.data import Data

_BATCH_CHARACTERS = 1 << 17  # for each core
_BATCH_CORES = 16  # the tokenizer takes some 200 bytes for each character
_NAMED_DROPS = 3


def _batches(examples: Iterable[Example]) -> Iterator[list[Example]]:
    """Where they end has no bearing on the shards."""
    batch: list[Example] = []
    size, limit = 0, _BATCH_CHARACTERS * min(host.cpu_count(), _BATCH_CORES)
    for example in examples:
        batch.append(example)
        size += 100 + example.size()
        if size >= limit:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


class Documents:
    shapes: Shapes = shapes

    def __init__(self, corpus: Corpus, encoder: Encoder, length: int, vocabulary: int) -> None:
        self.corpus, self.encoder, self.length = corpus, encoder, length
        self._progress = console.Progress("tokenising", sum(corpus.sizes.values()))
        self._done = 0
        self.hashes = {split: array.array("Q") for split in corpus.sizes}
        self.counts = {split: Counts() for split in corpus.sizes}
        self.stop_ids: set[int] = set()
        self.is_target = np.zeros(vocabulary, bool)  # in training
        self.divided = 0  # training conversations that became several sequences
        self.first: Document | None = None
        self.origins = {split: list[str]() for split in corpus.sizes if split != "train"}  # of each document

    def samples(self, split: str, data: Data, scratch: Path) -> Iterator[list[Document]]:
        made = shuffled(self.of(split), data.seed, scratch) if split == "train" else self.of(split)
        if split == "train" and data.packing:
            return packed(made, data.max_seq_length, data.seed)
        return ([document] for document in made)

    def encoded(self, examples: Iterable[Example], per_row: int = 1) -> Iterator[tuple[Example, list[Document]]]:
        # Batched again, since a template may add much to each row.
        batches = _batches(self.encoder.rendered(_batches(examples)))
        # The tokenizer has threads of its own. One of ours lets the next batch be read meanwhile.
        for batch, results in ordered_map(lambda batch: (batch, self.encoder(batch)), batches, 1):
            yield from zip(batch, results, strict=True)
            self._done += len(batch)
            self._progress.update(self._done // per_row, "rows")

    def _fitted(self, split: str) -> Iterator[Document]:
        for example, documents in self.encoded(self.corpus.examples(split)):
            yield from self._fit(example, documents, split)

    def drop(self, example: Example, split: str) -> None:
        self.counts[split].dropped += 1
        if self.counts[split].dropped <= _NAMED_DROPS:
            console.note(f"dropping {example.where}, which has nothing to learn from")

    def of(self, split: str) -> Iterator[Document]:
        yield from self._fitted(split)
        if not self.counts[split].targets:
            raise InputError(
                f"No {SPLIT_NAMES[split]} row has a token to learn from: each of the "
                f"{self.corpus.sizes[split]:,} is empty, has no response, or has none within data.max_seq_length "
                f"({self.length} tokens). Check the fields ({', '.join(self.corpus.shape.fields)}), or raise it."
            )

    def seen_in_training(self, split: str) -> int:
        """How many held-out rows have the very tokens of a training row."""
        return int(np.isin(self.hashes[split], self.hashes.get("train", [])).sum())

    def _parts(self, document: Document) -> Iterator[Document]:
        """Running text in parts that each begin as the whole does. They overlap by a token, which is no target."""
        start = self.encoder.start
        kept = len(start) if document[0, : len(start)].tolist() == start else 0
        yield document[:, : self.length].copy()
        for first in range(self.length - 1, document.shape[1] - 1, self.length - kept - 1):
            part = np.hstack([document[:, :kept], document[:, first : first + self.length - kept]])
            part[1, : kept + 1] = IGNORED
            yield part

    def _fit(self, example: Example, documents: list[Document], split: str) -> Iterator[Document]:
        counts, targets_before = self.counts[split], self.counts[split].targets
        whole = bool(example.messages) or example.labelled  # its second part would lack the prompt
        for document in documents:
            for part in [document[:, : self.length].copy()] if whole else self._parts(document):
                part[1, :1] = IGNORED
                if targets := sample.targets(part):
                    counts.tokens += part.shape[1]
                    counts.targets += targets
                    self.first = part if self.first is None else self.first
                    if split == "train":
                        self.is_target[part[1, part[1] != IGNORED]] = True
                    else:
                        self.origins[split].append(example.where)
                    yield part
        if counts.targets == targets_before:
            self.drop(example, split)
            return
        counts.rows += 1
        counts.cut += example.is_cut or (whole and any(document.shape[1] > self.length for document in documents))
        self.divided += split == "train" and len(documents) > 1
        self.hashes[split].append(xxh3_64_intdigest(np.ascontiguousarray(documents[-1]).data))
        if example.tokens is None and split != "test":
            for labels in (document[1] for document in documents):
                is_last = labels != IGNORED  # an answer ends where its labels do
                is_last[:-1] &= labels[1:] == IGNORED
                self.stop_ids.update(labels[is_last].tolist())
