"""Tokenises preference pairs. A sample is two documents: the prompt with the chosen answer, and with the rejected."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from trainlane import console
from trainlane.data.splits import SPLIT_NAMES
from trainlane.data.text import sample
from trainlane.data.text.documents import Documents
from trainlane.data.text.example import Example
from trainlane.data.text.sample import IGNORED, Document
from trainlane.data.text.shuffle import shuffled
from trainlane.errors import InputError
from trainlane.settings.sections.data import Data
from trainlane.tasks.dpo import shapes
from trainlane.tasks.dpo.shapes import Pair


def _shared_tokens(one: Document, other: Document) -> int:
    length = min(one.shape[1], other.shape[1])
    return int(np.append(np.flatnonzero(one[0, :length] != other[0, :length]), length)[0])


class Pairs(Documents):
    """On its way to a sample, a pair is one array, whose third row says which side each token is of."""

    shapes = shapes

    def _fitted(self, split: str) -> Iterator[Document]:
        pairs = (pair for pair in self.corpus.examples(split) if isinstance(pair, Pair))
        encoded, same = self.encoded((side for pair in pairs for side in pair.sides), per_row=2), 0
        for chosen, rejected in zip(encoded, encoded, strict=True):
            sides = [self._cut(*side) for side in (chosen, rejected)]
            shared = _shared_tokens(*sides)
            for side in sides:
                side[1, : shared if chosen[0].text and shared else 1] = IGNORED
            if shared == max(side.shape[1] for side in sides) > 0:
                same += 1
            elif not all(map(sample.targets, sides)):
                self.drop(chosen[0], split)
            else:
                is_cut = any(one.is_cut or whole[0].shape[1] > self.length for one, whole in (chosen, rejected))
                yield self._kept(chosen[0], sides, split, is_cut=is_cut)
        if same:
            self.corpus.warnings.append(
                f"{console.count(same, SPLIT_NAMES[split] + ' pair')} dropped, whose two sides are the same "
                f"within data.max_seq_length ({self.length} tokens)"
            )

    def _cut(self, example: Example, documents: list[Document]) -> Document:
        if len(documents) > 1:
            raise InputError(
                f"{example.where} has several answers after its prompt, which the chat template does not write as one "
                "sequence. Keep one answer on each side."
            )
        return documents[0][:, : self.length].copy() if documents else np.empty((2, 0), np.int32)

    def _kept(self, example: Example, sides: list[Document], split: str, *, is_cut: bool) -> Document:
        pair, counts = np.hstack(sides), self.counts[split]
        counts.rows, counts.cut = counts.rows + 1, counts.cut + is_cut
        counts.tokens, counts.targets = counts.tokens + pair.shape[1], counts.targets + sample.targets(pair)
        self.first = sides[0] if self.first is None else self.first
        self.hashes[split].append(sample.identify(pair))
        if split != "train":
            self.origins[split].append(example.where)
        if split != "test" and not is_cut:
            self.stop_ids.update(int(side[1, side[1] != IGNORED][-1]) for side in sides)
        return np.vstack([pair, np.arange(pair.shape[1]) >= sides[0].shape[1]], dtype=np.int32)

    def samples(self, split: str, data: Data, scratch: Path) -> Iterator[list[Document]]:
        for pair in shuffled(self.of(split), data.seed, scratch, rows=3) if split == "train" else self.of(split):
            yield np.split(pair[:2], [int(pair[2].argmax())], axis=1)
