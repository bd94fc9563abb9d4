"""How much of a node's memory saving and exporting take. The ranks and the estimate share these rules."""

from collections.abc import Callable, Iterable
from typing import TypeVar

SAVE_PIECE = 1 << 30  # bytes in one file of a checkpoint
EXPORT_PIECE = 2 << 30  # and in one of a language model

_Item = TypeVar("_Item")


def pieces(items: Iterable[_Item], size_of: Callable[[_Item], int], limit: int) -> list[list[_Item]]:
    """Consecutive runs of at most `limit` bytes. A larger item is alone in its own."""
    found: list[list[_Item]] = []
    room = 0
    for item in items:
        if not found or size_of(item) > room:
            found.append([])
            room = limit
        found[-1].append(item)
        room -= size_of(item)
    return found


def saves_in_background(state: int, processes: int, memory: int, *, on_host: bool) -> bool:
    """Whether a node has ample room for a copy of each rank's `state`: the bytes of its trained weights, its buffers
    and its optimizer. With `on_host`, that memory also holds the originals and their gradients."""
    return state * processes <= memory // (4 if on_host else 2)


def for_saving(state: int, processes: int, memory: int, *, on_host: bool, largest: int = 0) -> int:
    """A node's bytes. `largest` is a rank's share of the largest tensor. Copies are kept until training ends."""
    if saves_in_background(state, processes, memory, on_host=on_host):
        return state * processes
    return processes * (largest if on_host else min(state, max(SAVE_PIECE, largest) + largest))


def for_exporting(model: int, block: int, largest: int) -> int:
    """Rank 0's bytes for a whole language model, trained or merged. `model` and its largest `block` are counted as
    they are written, and its `largest` tensor in fp32. Renaming weights, as of stacked experts, may copy a piece."""
    return 2 * min(model, max(EXPORT_PIECE, block)) + 2 * largest
