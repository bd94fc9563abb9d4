"""Spreads a task's model over the ranks."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from trainlane.tasks.base import Batch
from trainlane.training.world import World


class _Applied(nn.Module):
    """Makes a task's function the forward pass, so that the task may call any part of its model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[nn.Module, Batch], Any], batch: Batch) -> Any:
        return function(self.model, batch)


class Parallel:
    def __init__(self, model: nn.Module, world: World, *, training: bool) -> None:
        self.model, self._world = model.to(world.device).train(training), world
        self._plain = _Applied(self.model)
        self._wrapped: nn.Module = self._plain
        self._trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        if training:
            # Each rank keeps its own BatchNorm statistics between saves, which spares a collective a step.
            renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
            own_buffers: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
            self._wrapped = DistributedDataParallel(self._plain, gradient_as_bucket_view=True, **own_buffers)

    def __call__(self, function: Callable[[nn.Module, Batch], Any], batch: Batch) -> Any:
        with self._world.autocast():
            return (self._wrapped if torch.is_grad_enabled() else self._plain)(function, batch)

    def accumulating(self, active: bool) -> contextlib.AbstractContextManager[Any]:
        """Keep gradients on this rank until a later pass."""
        assert isinstance(self._wrapped, DistributedDataParallel)
        return self._wrapped.no_sync() if active else contextlib.nullcontext()

    def warm_up(self, loss: Callable[[nn.Module, Batch], Any], batch: Batch) -> None:
        """DDP regroups its buckets after the first pass, which changes the order of additions. A pass that
        counts for nothing gets that done, so a resumed run's first step rounds as any other step does."""
        (self(loss, batch)[0] * 0).backward()
        self.model.zero_grad()

    def scaler(self) -> torch.GradScaler:
        return torch.GradScaler(self._world.device.type, enabled=self._world.dtype == torch.float16)

    def scale_gradients(self, factor: float) -> None:
        torch._foreach_mul_([p.grad for p in self._trained if p.grad is not None], factor)

    def clip_gradients(self, norm: float) -> None:
        torch.nn.utils.clip_grad_norm_(self._trained, norm)

    def state(self) -> dict[str, Tensor]:
        """What training changes: trainable weights, and buffers, for which rank 0's stand for all."""
        frozen = {name for name, p in self.model.named_parameters(remove_duplicate=False) if not p.requires_grad}
        state = {name: value for name, value in self.model.state_dict().items() if name not in frozen}
        self._world.take_from_first(buffer for name, buffer in self.model.named_buffers() if name in state)
        return state

    def whole_state(self) -> dict[str, Tensor]:
        return {name: tensor.cpu() for name, tensor in self.state().items()}
