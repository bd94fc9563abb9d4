"""Spreads work over the ranks where nobody knows beforehand how many forward passes it takes."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule

from trainlane.tasks.base import Heartbeat
from trainlane.tasks.causal_lm.models import Model

Item = TypeVar("Item")
Result = TypeVar("Result")


def spread(
    model: Model, work: Callable[[Item], Result], items: Sequence[Item], heartbeat: Heartbeat
) -> dict[int, Result]:
    """This rank's results, by their items' places. Each rank takes one item in a round.

    The ranks meet before every pass. So a sharded model gets the same number of passes from each, and rank 0's
    heartbeat goes on for as long as any rank moves.
    """
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    is_sharded, device = any(isinstance(module, FSDPModule) for module in model.modules()), device_of(model)
    results: dict[int, Result] = {}

    def any_works(this_one: bool) -> bool:
        heartbeat(first, len(items))
        if size == 1:
            return this_one
        flag = torch.tensor(int(this_one), device=device)
        dist.all_reduce(flag)
        return bool(flag)

    def before_pass(*_: object) -> None:
        any_works(True)

    for first in range(0, len(items), size):
        if first + rank < len(items):
            with model.register_forward_pre_hook(before_pass):
                results[first + rank] = work(items[first + rank])
        while any_works(False):
            if is_sharded:
                model(input_ids=torch.zeros(1, 1, dtype=torch.long, device=device), use_cache=False)
    heartbeat(len(items), len(items))
    return results


def device_of(model: Model) -> torch.device:
    device: torch.device = model.get_input_embeddings().weight.device
    return device
