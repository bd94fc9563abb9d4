"""Writes and reads a checkpoint's tensors, with little of them in host memory at once, and says that it moves."""

import math
import queue
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.planner import ReadItem, SavePlan, SavePlanner, WriteItem
from torch.futures import Future

from trainlane.tasks import host_memory


def _size(item: WriteItem) -> int:
    data = item.tensor_data
    return math.prod(data.chunk.sizes) * data.properties.dtype.itemsize if data else 0


class Writer(dcp.FileSystemWriter):
    """torch keeps a host copy of every tensor of a file until that is closed, so a rank writes several files."""

    def __init__(self, folder: Path, rank: int, report_progress: Callable[[], None]) -> None:
        # Copying ahead would open a context on GPU 0 from the thread of every rank.
        super().__init__(folder, per_thread_copy_ahead=0)
        self._folder, self._own_rank, self._report_progress = folder, rank, report_progress

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[Any]]:
        results = []
        for number, items in enumerate(host_memory.pieces(plan.items, _size, host_memory.SAVE_PIECE)):
            name, files = f"__{self._own_rank}_{number}.distcp", queue.Queue[Any]()
            files.put((self._folder / name, name, items))
            results += self._write_data(planner, files).wait()
            self._report_progress()
        written = Future[list[Any]]()
        written.set_result(results)
        return written


class LoadPlanner(dcp.DefaultLoadPlanner):
    """torch reads one stored tensor at a time, and copies it to its place."""

    def __init__(self, report_progress: Callable[[], None]) -> None:
        super().__init__()
        self._report_progress = report_progress

    def commit_tensor(self, read_item: ReadItem, tensor: Tensor) -> None:
        self._report_progress()
