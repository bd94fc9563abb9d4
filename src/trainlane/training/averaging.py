"""An exponential moving average (EMA) of the trained weights, and of BatchNorm's statistics."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from trainlane.tasks.norms import batch_norms
from trainlane.training.parallel import Parallel, local
from trainlane.training.world import World

_WARM_UP = 10  # as in TensorFlow: without it, a short run's average would be mostly its starting weights


class Average:
    """With a decay of 0 it holds nothing and does nothing."""

    def __init__(self, parallel: Parallel, world: World, decay: float) -> None:
        self._parallel, self._world, self._decay = parallel, world, decay
        statistics = {b for norm in batch_norms(parallel.model) for b in norm.buffers() if b.is_floating_point()}
        self._buffers = [name for name, buffer in parallel.model.named_buffers() if decay and buffer in statistics]
        self._tensors = {name: tensor.detach().clone() for name, tensor in self._current().items()} if decay else {}

    def _current(self) -> dict[str, Tensor]:
        model = self._parallel.model
        trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        return trained | {name: model.get_buffer(name) for name in self._buffers}

    @torch.no_grad()
    def update(self, step: int) -> None:
        """After a step, counted from 1."""
        if self._tensors:
            decay, current = min(self._decay, step / (step - 1 + _WARM_UP)), self._current()
            averages = [local(tensor) for tensor in self._tensors.values()]
            torch._foreach_lerp_(averages, [local(current[name]) for name in self._tensors], 1 - decay)

    def state(self) -> dict[str, Tensor]:
        """As for the model, rank 0's statistics stand for all."""
        self._world.broadcast(self._tensors[name] for name in self._buffers)
        return self._tensors

    @torch.no_grad()
    def swap(self) -> None:
        """Exchange the model's weights with their averages. Every rank must."""
        current = self._parallel.state() if self._tensors else {}
        for name, average in self.state().items():
            held = local(current[name]).clone()
            local(current[name]).copy_(local(average))
            local(average).copy_(held)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        self.swap()
        yield
        self.swap()
