"""Shuffles more documents than memory holds, by dealing them into piles on disk."""

import contextlib
import random
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import numpy as np

from trainlane.data.order import mix, permutation
from trainlane.data.text.sample import Document

# Both figures decide the order, and so the shards' bytes.
_PILES = 64
_PILE_BYTES = 8 << 20


def _read(pile: IO[bytes], rows: int) -> Iterator[Document]:
    pile.seek(0)
    while size := pile.read(4):
        yield np.frombuffer(pile.read(int.from_bytes(size, "little")), np.int32).reshape(rows, -1)


def shuffled(documents: Iterable[Document], seed: int, folder: Path, rows: int = 2) -> Iterator[Document]:
    """Every order is equally likely. The piles have no names, so not even a crash leaves them behind."""
    chance = random.Random(int(mix(seed)[0]))
    with contextlib.ExitStack() as stack:
        piles = [stack.enter_context(tempfile.TemporaryFile(dir=folder)) for _ in range(_PILES)]
        counts = [0] * _PILES
        for document in documents:
            number = int(chance.random() * _PILES)
            piles[number].write(document.nbytes.to_bytes(4, "little") + document.tobytes())
            counts[number] += 1
        for number, (pile, count) in enumerate(zip(piles, counts, strict=True)):
            own_seed = int(mix(seed, number)[0]) >> 1
            if pile.tell() > _PILE_BYTES and count > 1:
                yield from shuffled(_read(pile, rows), own_seed, folder, rows)
            else:
                held = list(_read(pile, rows))
                yield from (held[place] for place in permutation(count, own_seed))
            pile.close()
