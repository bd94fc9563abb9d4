"""FSDP2: each rank holds a share of every weight, and gathers one block at a time."""

import contextlib
from collections import Counter
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from trainlane.tasks.norms import batch_norms
from trainlane.training.parallel import Parallel
from trainlane.training.whole_state import GatheredState, WholeState

# Up to this many gradients are kept whole between a step's passes. More would undo the sharding.
WHOLE_GRADIENTS = 1 << 28


def _repeated(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        is_item = isinstance(module, nn.ModuleList | nn.Sequential) and next(child.children(), None) is not None
        if is_item and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield child
        else:
            yield from _repeated(child)


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """The outermost items of the model's lists, which are a transformer's layers. One that shares a weight
    with another part stays with the rest of the model."""
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    return [block for block in _repeated(model) if {uses[parameter] for parameter in block.parameters()} == {1}]


class Sharded(Parallel):
    needs_all_ranks = True

    def _parallelize(self) -> nn.Module:
        world, train = self._world, self.settings.train
        if train.parallelism == "hybrid":
            nodes = self.settings.cluster.nodes
            mesh = world.mesh((nodes, world.size // nodes), ("copy", "shard"))
        else:
            mesh = world.mesh((world.size,), ("shard",))
        self._sharers = mesh.get_group("shard")
        # Weights travel in the narrow type, unless BatchNorm needs them in that of its statistics.
        travelling = None if batch_norms(self.model) else world.dtype
        precision = MixedPrecisionPolicy(travelling, torch.float32, cast_forward_inputs=False)
        offload = CPUOffloadPolicy(pin_memory=world.device.type == "cuda") if train.cpu_offload else OffloadPolicy()
        # Weights that are mapped or deferred take no memory until they are placed, so only one block is ever whole.
        for module in (*blocks_of(self.model), self.root):
            parameters = [parameter for parameter in module.parameters() if not isinstance(parameter, DTensor)]
            self._place(parameters)
            for parameter in parameters:
                parameter.data = parameter.data.contiguous()
            fully_shard(module, mesh=mesh, mp_policy=precision, offload_policy=offload)
        return self.root

    @property
    def _fsdp(self) -> FSDPModule:
        assert isinstance(self.root, FSDPModule)
        return self.root

    @contextlib.contextmanager
    def accumulating(self, active: bool) -> Iterator[None]:
        if sum(parameter.numel() for parameter in self._trained) <= WHOLE_GRADIENTS:
            self._fsdp.set_requires_gradient_sync(not active)
        else:  # they are scattered in each pass, but a hybrid's nodes still meet only in the last
            self._fsdp.set_requires_all_reduce(not active)
        yield

    def clip_gradients(self, norm: float) -> None:
        gradients = self._gradients()
        # Offloaded gradients lie on the host, where the ranks may have no collectives.
        square = torch.nn.utils.get_total_norm(gradients).square().to(self._world.device)
        dist.all_reduce(square, group=self._sharers)
        factor = (norm / (square.sqrt() + 1e-6)).clamp(max=1)
        torch._foreach_mul_(gradients, factor.to(gradients[0].device))

    def state(self) -> dict[str, Tensor]:
        self._fsdp.reshard()  # an evaluation leaves the weights outside the blocks gathered
        return super().state()

    def whole_state(self) -> WholeState:
        return GatheredState(self.model, self.state(), self.report_progress, self._whole)

    def _whole(self, tensor: Tensor) -> Tensor:
        moved = tensor.to(self._world.device)
        return moved.full_tensor() if isinstance(moved, DTensor) else moved
