"""This process's place among the ranks: its device, its share of the cores, and the process group."""

import contextlib
import itertools
import os
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Self

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from trainlane import host
from trainlane.data.order import mix
from trainlane.errors import InputError
from trainlane.settings import Settings
from trainlane.training import kernels
from trainlane.training.binding import bind
from trainlane.workspace.heartbeats import FOR_EVER
from trainlane.workspace.layout import SHARED_HOST

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device
    dtype: torch.dtype
    loader_threads: int
    store: dist.Store | None = None
    timeout: timedelta | None = None  # of every collective
    _waits: Iterator[int] = field(default_factory=itertools.count, compare=False)

    @classmethod
    def join(cls, settings: Settings, store: dist.Store, timeout: timedelta) -> Self:
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        if SHARED_HOST in os.environ:
            neighbours, place = size, rank
        else:
            neighbours, place = int(os.environ["LOCAL_WORLD_SIZE"]), int(os.environ["LOCAL_RANK"])
        device = _device(settings.cluster.accelerator, place, neighbours)
        cores = bind(settings, place) or max(host.cpu_count() // neighbours, 1)
        if device.type == "cuda":
            torch.cuda.set_device(device)
            if not settings.train.script:  # which keeps torch's defaults
                kernels.choose(settings, device)
            loaders = max(min(cores - 1, 16), 1)
            threads = cores if settings.train.cpu_offload else 1  # the optimizer then runs on the host
        else:
            loaders = cores // 4
            threads = cores - loaders
        torch.set_num_threads(threads)
        if device.type == "cuda":
            dist.init_process_group("nccl", store=store, rank=rank, world_size=size, timeout=timeout, device_id=device)
        else:
            dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)
        precision = settings.train.precision
        if precision == "auto":
            has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
            precision = "bf16" if has_bf16 else "fp32"
        workers = settings.train.workers
        return cls(rank, size, device, _DTYPES[precision], loaders if workers is None else workers, store, timeout)

    def mesh(self, shape: tuple[int, ...], names: tuple[str, ...]) -> DeviceMesh:
        """torch would give a mesh's own groups its default timeout, which is 10 minutes for NCCL."""
        mesh = init_device_mesh(self.device.type, shape, mesh_dim_names=names)
        if self.timeout:
            for group in mesh.get_all_groups():
                group.set_timeout(self.timeout)
        return mesh

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        if self.dtype == torch.float32:
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, self.dtype)

    def seed(self, *values: int) -> None:
        """Make every generator's state a function of these values, so that none has to be saved."""
        seed = int(mix(*values)[0]) >> 1
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)

    def wait_for_all(self) -> None:
        """A barrier for where rank 0 may be long in coming. The others wait on the store, and not in a GPU's kernel."""
        if self.store is not None:
            key = f"arrived/{next(self._waits)}"
            if self.rank == 0:
                self.store.set(key, "")
            else:
                self.store.wait([key], FOR_EVER)
        dist.barrier()

    def broadcast(self, tensors: Iterable[torch.Tensor]) -> None:
        """Overwrite them with rank 0's."""
        for tensor in tensors:
            dist.broadcast(tensor, 0)


def broadcast_object(value: Any) -> Any:
    """Rank 0's value, on every rank."""
    values = [value]
    dist.broadcast_object_list(values)
    return values[0]


def _device(accelerator: str, place: int, neighbours: int) -> torch.device:
    if accelerator == "cpu" or (accelerator == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if (found := torch.cuda.device_count()) < neighbours:
        raise InputError(
            f"This node runs {neighbours} processes, but torch {torch.__version__} sees {found} GPUs. "
            "Check cluster.procs_per_node, the driver, and that the image's torch is built for this kind of GPU."
        )
    return torch.device("cuda", place)
