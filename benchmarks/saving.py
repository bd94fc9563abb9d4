"""How long a save holds up training, beside one that blocks: ResNet-18 with AdamW's moments, 134 MB."""

import itertools
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torchvision
from torch.distributed.checkpoint.state_dict import get_state_dict

from benchmarks.compare import compare
from trainlane.settings import load
from trainlane.training.checkpoints import Checkpoints
from trainlane.training.parallel import Replicated
from trainlane.training.world import World
from trainlane.workspace import Workspace
from trainlane.workspace.records import Lease

_STEPS = 4


def save_stall(scratch: Path) -> dict[str, Any]:
    """In seconds, so a lower ratio is better. A stall is all the time that a save adds to the steps around it."""
    torch.set_num_threads(1)  # a rank leaves a core to its loader and its writer
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    attempt = Workspace(scratch).run("run").attempt("train-1")
    attempt.run.lease.parent.mkdir(parents=True)
    Lease(attempt=attempt.name, beat=0).save(attempt.run.lease)
    model, images = torchvision.models.resnet18(), torch.randn(8, 3, 112, 112)
    optimizer, world = (
        torch.optim.AdamW(model.parameters(), fused=True),
        World(0, 1, torch.device("cpu"), torch.float32, 0),
    )
    parallel = Replicated(model, world, load("quickstart"), training=True)
    checkpoints = Checkpoints(attempt, world, parallel, optimizer, parallel.scaler(), keep=2, layout={})
    numbers = itertools.count(1)

    def train() -> float:
        began = time.perf_counter()
        for _ in range(_STEPS):
            model(images).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return time.perf_counter() - began

    def stall(save: Any) -> tuple[int, float]:
        undisturbed, began = train(), time.perf_counter()
        save()
        held = time.perf_counter() - began
        slowed = max(train() - undisturbed, 0)
        checkpoints.wait()
        return 1, held + slowed

    def stock() -> None:
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.save(state, checkpoint_id=scratch / f"stock-{next(numbers)}")

    try:
        train()
        peers = {"a blocking torch.distributed.checkpoint.save": lambda: stall(stock)}
        return compare(
            "save-stall", lambda: stall(lambda: checkpoints.save(next(numbers))), peers, in_seconds=True, rounds=9
        )
    finally:
        dist.destroy_process_group()
