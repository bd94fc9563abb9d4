"""Fills samples of a fixed length with whole documents."""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator

from trainlane.data.order import permutation
from trainlane.data.text.sample import Document

_BUFFER_SAMPLES = 1024
_BUFFER_TOKENS = 1 << 22


class _Pool:
    """Documents by length."""

    def __init__(self) -> None:
        self.lengths: list[int] = []  # sorted, one for each document
        self.tokens = 0
        self._documents: defaultdict[int, list[Document]] = defaultdict(list)

    def add(self, document: Document) -> None:
        bisect.insort(self.lengths, document.shape[1])
        self._documents[document.shape[1]].append(document)
        self.tokens += document.shape[1]

    def _take(self, place: int) -> Document:
        length = self.lengths.pop(place)
        self.tokens -= length
        return self._documents[length].pop()

    def _best_fit(self, room: int) -> int:
        """The place of the longest document that fits, or of one whose leftover room another can use better."""
        best = bisect.bisect_right(self.lengths, room) - 1
        left = room - self.lengths[best]
        if 0 < left < self.lengths[0]:  # it would be the last, and leave a gap: look for a pair without one
            for first in range(room // 2, self.lengths[0] - 1, -1):
                if len(self._documents.get(room - first, ())) > (2 * first == room) and self._documents.get(first):
                    return bisect.bisect_left(self.lengths, room - first)
        return best

    def sample(self, room: int) -> list[Document]:
        documents = [self._take(-1)]  # the longest is the hardest to place later
        while self.lengths and (room := room - documents[-1].shape[1]) >= self.lengths[0]:
            documents.append(self._take(self._best_fit(room)))
        return documents


def packed(documents: Iterable[Document], length: int, seed: int) -> Iterator[list[Document]]:
    """Best fit, longest first, over a buffer at a time."""
    pool, rounds = _Pool(), 0
    limit = max(min(_BUFFER_SAMPLES * length, _BUFFER_TOKENS), 64 * length)

    def drain() -> Iterator[list[Document]]:
        samples = []
        while pool.lengths:
            samples.append(pool.sample(length))
        # They were made in order of length, which training must not see.
        return (samples[place] for place in permutation(len(samples), seed, rounds))

    for document in documents:
        pool.add(document)
        if pool.tokens >= limit:
            yield from drain()
            rounds += 1
    yield from drain()
