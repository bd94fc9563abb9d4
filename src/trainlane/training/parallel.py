"""Parallelizes a task's model over the ranks. Here each holds all of it; `sharded` has the other way."""

import abc
import contextlib
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from trainlane.settings import Settings
from trainlane.tasks import deferred
from trainlane.tasks.base import Batch
from trainlane.training.whole_state import WholeState
from trainlane.training.world import World

Function = Callable[[nn.Module, Batch], Any]


def local(tensor: Tensor) -> Tensor:
    """This rank's share of a tensor that may be sharded."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


class _Applied(nn.Module):
    """Makes a task's function the forward pass, so that the task may call any part of its model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[nn.Module], Any]) -> Any:
        return function(self.model)


class Parallel(abc.ABC):
    needs_all_ranks = False  # even for a pass that exchanges no gradients

    def __init__(
        self,
        model: nn.Module,
        world: World,
        settings: Settings,
        *,
        training: bool,
        report_progress: Callable[[], None] = lambda: None,
    ) -> None:
        self.model, self._world, self.settings = model.train(training), world, settings
        self.report_progress = report_progress
        self.root = _Applied(self.model)  # FSDP gathers the weights outside the blocks here
        self._wrapped = self._parallelize()
        self._trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]

    @abc.abstractmethod
    def _parallelize(self) -> nn.Module: ...

    @abc.abstractmethod
    def accumulating(self, active: bool) -> contextlib.AbstractContextManager[Any]:
        """Keep gradients on this rank until a later pass."""

    def _place(self, parameters: Iterable[nn.Parameter]) -> None:
        """Trained weights are kept in fp32, and frozen ones in the type of the arithmetic."""
        for parameter in parameters:
            if not parameter.is_floating_point() or parameter.dtype == torch.float64:
                dtype = parameter.dtype
            elif parameter.requires_grad or (parameter.ndim < 2 and parameter.dtype == torch.float32):
                dtype = torch.float32
            else:
                dtype = self._world.dtype
            parameter.data = deferred.take_reader(parameter)().to(self._world.device).to(dtype)
            self.report_progress()

    def __call__(self, function: Function, batch: Batch) -> Any:
        with self._world.autocast():
            # FSDP would move a batch that it could see to the device, the host's part included.
            return (self._wrapped if torch.is_grad_enabled() else self.root)(lambda model: function(model, batch))

    def warm_up(self, loss: Function, batch: Batch) -> None:
        """DDP regroups its buckets after the first pass, which changes the order of additions. A pass that
        counts for nothing gets that done, so a resumed run's first step rounds as any other step does."""
        (self(loss, batch)[0] * 0).backward()
        if any(parameter.grad is None for parameter in self._trained):
            self._allow_unused()
        self.model.zero_grad()

    def _allow_unused(self) -> None:  # noqa: B027
        """Prepare for weights that a pass does not reach, such as a vision tower's."""

    def scaler(self) -> torch.GradScaler:
        # The loop's passes divide by samples, and a sample of text has a term for each token.
        terms = self.settings.spec.loss_terms(self.settings)
        start = 2.0 ** (17 - terms.bit_length())
        return torch.GradScaler(self._world.device.type, start, enabled=self._world.dtype == torch.float16)

    def _gradients(self) -> list[Tensor]:
        return [local(parameter.grad) for parameter in self._trained if parameter.grad is not None]

    def scale_gradients(self, factor: float) -> None:
        torch._foreach_mul_(self._gradients(), factor)

    def clip_gradients(self, norm: float) -> None:
        torch.nn.utils.clip_grad_norm_(self._trained, norm)

    def state(self) -> dict[str, Tensor]:
        """What training changes: trainable weights, and buffers, for which rank 0's stand for all."""
        stored = self.model.state_dict()
        buffers = {name: buffer for name, buffer in self.model.named_buffers() if name in stored}
        self._world.broadcast(buffers.values())
        return {name: p.detach() for name, p in self.model.named_parameters() if p.requires_grad} | buffers

    def whole_state(self) -> WholeState:
        """Every rank must ask for it."""
        return WholeState(self.model, self.state(), self.report_progress)


class Replicated(Parallel):
    def _parallelize(self) -> nn.Module:
        self._place(self.model.parameters())
        self.model.to(self._world.device)
        return self._ddp() if self.model.training else self.root

    def _ddp(self, **options: Any) -> nn.Module:
        # Each rank keeps its own BatchNorm statistics between saves, which spares a collective a step.
        renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        options["forward_sync_buffers" if renamed else "broadcast_buffers"] = False
        # Every rank has read the frozen weights itself, so they need not be sent.
        frozen = [name for name, p in self.root.named_parameters(remove_duplicate=False) if not p.requires_grad]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(self.root, frozen)
        return DistributedDataParallel(self.root, gradient_as_bucket_view=True, **options)

    def _allow_unused(self) -> None:
        assert isinstance(self._wrapped, DistributedDataParallel)
        self._wrapped._remove_autograd_hooks()
        self.model.zero_grad()
        self._wrapped = self._ddp(find_unused_parameters=True)

    def accumulating(self, active: bool) -> contextlib.AbstractContextManager[Any]:
        assert isinstance(self._wrapped, DistributedDataParallel)
        return self._wrapped.no_sync() if active else contextlib.nullcontext()
