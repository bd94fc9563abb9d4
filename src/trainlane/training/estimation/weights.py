"""A model's weights, counted as `Parallel` places them."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass

from torch import nn

from trainlane.training.sharded import blocks_of

_FOUR_BIT = 0.5 + 1 / 64 + 4 / 64 / 256  # bytes: NF4, with a scale for each 64 weights that is itself quantised


@dataclass(frozen=True)
class Group:
    """Numbers of parameters."""

    trained: int
    frozen: int
    four_bit: int

    @property
    def size(self) -> int:
        return self.trained + self.frozen + self.four_bit

    def placed(self, itemsize: int) -> int:
        """In bytes, where the arithmetic has so many to a number."""
        return 4 * self.trained + itemsize * self.frozen + int(_FOUR_BIT * self.four_bit)


@dataclass(frozen=True)
class Weights:
    whole: Group
    block: Group  # the largest that FSDP gathers
    root: Group  # those outside the blocks, which stay gathered through a pass
    largest: int  # parameters in one tensor
    largest_trained: int
    largest_four_bit: int


@functools.cache
def weights_of(model: nn.Module, four_bit: frozenset[nn.Parameter]) -> Weights:
    def group(weights: Iterable[nn.Parameter]) -> Group:
        counts = [0, 0, 0]
        for weight in weights:
            counts[0 if weight.requires_grad else 2 if weight in four_bit else 1] += weight.numel()
        return Group(*counts)

    def largest(weights: Iterable[nn.Parameter]) -> int:
        return max((weight.numel() for weight in weights), default=0)

    every, blocks = set(model.parameters()), [set(block.parameters()) for block in blocks_of(model)]
    return Weights(
        whole=group(every),
        block=max(map(group, blocks), key=lambda block: block.size, default=group(())),
        root=group(every.difference(*blocks)),
        largest=largest(every),
        largest_trained=largest(weight for weight in every if weight.requires_grad),
        largest_four_bit=largest(four_bit),
    )
