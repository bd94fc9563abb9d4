"""A batch of text is one run of tokens without padding, cut into documents."""

import itertools
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trainlane.data.text.sample import IGNORED
from trainlane.tasks.base import Batch


def collate(tokens: NDArray[np.int32]) -> Batch:
    """From ids, labels and positions. What would make the host wait for the device is worked out here."""
    ids, labels, positions = tokens.astype(np.int64)
    cu_seqlens = np.append(np.flatnonzero(positions == 0), len(ids))
    target_indices = np.flatnonzero(labels[1:] != IGNORED)  # a document's first token is never a target
    arrays = {
        "ids": ids,
        "positions": positions,
        "cu_seqlens": cu_seqlens.astype(np.int32),
        "cpu_lengths": np.diff(cu_seqlens),
        "target_indices": target_indices,
        "document_ids": np.searchsorted(cu_seqlens, target_indices, side="right") - 1,
        "targets": labels[target_indices + 1],
    }
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


@dataclass(frozen=True)
class Documents:
    ids: Tensor
    positions: Tensor
    cu_seqlens: Tensor
    lengths: list[int]
    target_indices: Tensor  # of the tokens that a target follows
    document_ids: Tensor  # the document of each target
    targets: Tensor

    @classmethod
    def of(cls, batch: Batch) -> Self:
        tensors = {name: tensor for name, tensor in batch.items() if name != "cpu_lengths"}
        return cls(lengths=batch["cpu_lengths"].tolist(), **tensors)

    def owners(self) -> Tensor:
        """The document of each token."""
        return (self.positions == 0).cumsum(0) - 1

    def padded(self, group: list[int] | None = None) -> Tensor:
        """A row for each document, or each of a group. The padding follows it, so a causal model needs no mask."""
        rows = self.ids.split(self.lengths)
        return pad_sequence([rows[at] for at in group or range(len(rows))], batch_first=True)

    def groups(self, budget: float) -> list[list[int]]:
        """Few groups of documents of like length, which have at most `budget` tokens in all once each is padded."""
        order = sorted(range(len(self.lengths)), key=lambda at: -self.lengths[at])
        lengths, cuts = [self.lengths[at] for at in order], [0, len(order)]
        excess = len(lengths) * lengths[0] - max(budget, sum(lengths))
        while excess > 0:
            spans = itertools.pairwise(cuts)
            saved, cut = max(((lengths[a] - lengths[at]) * (b - at), at) for a, b in spans for at in range(a + 1, b))
            excess, cuts = excess - saved, sorted([*cuts, cut])
        return [order[a:b] for a, b in itertools.pairwise(cuts)]

    def places(self, groups: list[list[int]]) -> Tensor:
        """Where each token lies when the groups' padded rows are laid end to end."""
        starts, end = [0] * len(self.lengths), 0
        for group in groups:
            width = max(self.lengths[at] for at in group)
            for at in group:
                starts[at], end = end, end + width
        return (
            torch.tensor(starts).to(self.ids.device, non_blocking=True).index_select(0, self.owners()) + self.positions
        )
