"""Rank 0 of a large job trains with fake tensors, which have a size and no values, on the `fake` process group.

A CPU cannot take fake CUDA tensors backwards, so its own stand in for them. What is explicitly copied to "cpu", and all
that is computed from that, counts as being on the host.
"""

import functools
import gc
import json
import os
import weakref
from collections import Counter
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.numpy import save_file
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.overrides import TorchFunctionMode
from torch.testing._internal.distributed.fake_pg import FakeStore

from trainlane import host
from trainlane.tasks.causal_lm import embeddings, models
from trainlane.tasks.causal_lm.network import Network
from trainlane.tasks.causal_lm.task import CausalLanguageModelling
from trainlane.training import whole_state
from trainlane.training.loop import Loop
from trainlane.training.monitor import RankMonitor
from trainlane.training.parallel import Parallel
from trainlane.training.stages import Stages
from trainlane.training.world import World
from trainlane.workspace.layout import SHARED_HOST


def _storage(tensor):
    return getattr(tensor, "_local_tensor", tensor).untyped_storage()


class HostMemory(TorchFunctionMode):
    """The most bytes that were alive at once, in each phase."""

    def __init__(self):
        super().__init__()
        self._sizes, self._phase, self.peaks = {}, "", Counter()

    def enter(self, phase):
        self._phase = phase.value
        self._note()

    def _note(self):
        self.peaks[self._phase] = max(self.peaks[self._phase], sum(self._sizes.values()))

    def _has(self, value):
        return bool(self._sizes) and torch.is_tensor(value) and id(_storage(value)) in self._sizes

    def __torch_function__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        names = [value for value in arguments if isinstance(value, str)]
        is_moved = function is torch.Tensor.cpu or (function is torch.Tensor.to and "cpu" in names)
        if is_moved and not self._has(result):
            result = result.clone()
        if torch.is_tensor(result) and (is_moved or any(map(self._has, arguments))) and not self._has(result):
            storage = _storage(result)
            self._sizes[id(storage)] = storage.nbytes()
            weakref.finalize(storage, self._sizes.pop, id(storage))
            self._note()
        return result


def _with_real_tensors(function):
    def called(*arguments, **options):
        with unset_fake_temporarily():
            return function(*arguments, **options)

    return called


def _skip_values(size):
    """In place of what reads a tensor, or hears from another rank."""

    def load(folder, **_):
        model = _with_real_tensors(models.without_weights)(folder).requires_grad_(False)
        for module in model.modules():
            for tensors in (module._parameters, module._buffers):
                for name, tensor in tensors.items():
                    if tensor is not None:
                        made = torch.empty(tensor.shape, dtype=tensor.dtype)
                        tensors[name] = torch.nn.Parameter(made) if tensors is module._parameters else made
        return model

    def self_check(network, _):
        network._set_packs(True)
        network.chunks = network._is_checked = True

    def all_gather_object(values, value, *_):
        values[:] = [value] * size

    models.load, Network._self_check = load, self_check
    embeddings.untrained, whole_state._is_finite = lambda *_: [], lambda _: True
    Loop._read = lambda self, shared, exchange: [1.0, 1.0] + [0.0] * (len(shared) - 2)
    Parallel.warm_up = lambda *_: None  # a second pass like the step's, which only DDP needs
    dist.all_gather_object, dist.broadcast_object_list = all_gather_object, lambda *_: None
    dist.new_group = lambda **_: dist.group.WORLD
    dcp.save = _with_real_tensors(functools.partial(dcp.save, no_dist=True))  # it computes offsets with tensors
    World.mesh = _with_real_tensors(World.mesh)
    CausalLanguageModelling.collate = _with_real_tensors(CausalLanguageModelling.collate)


def _count_writes():
    """Files get the names of their tensors, and none of their bytes."""
    written = Counter()

    def save_tensor(tensor, _):
        written["checkpoint"] += tensor.nbytes

    def save_weights(weights, path, metadata):
        written["model"] += sum(tensor.nbytes for tensor in weights.values())
        save_file(dict.fromkeys(weights, np.zeros(0)), path)

    torch.save = save_tensor
    mock.patch("transformers.modeling_utils.safe_save_file", save_weights).start()
    mock.patch("transformers.modeling_utils.id_tensor_storage", id).start()
    return written


def train(size, node_memory, attempt, rank):
    """A hook for `ranks.fork`. It leaves host.json in the attempt's folder."""
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
    host.memory_limit = lambda: node_memory
    del os.environ[SHARED_HOST]
    gc.disable()  # which is quicker, and can only raise the peak
    _skip_values(size)
    memory, written, monitor = HostMemory(), _count_writes(), RankMonitor(attempt, rank)
    enter = monitor.enter
    monitor.enter = lambda phase, **options: (memory.enter(phase), enter(phase, **options))
    stages = Stages(attempt, monitor, World(rank, size, torch.device("cpu"), torch.bfloat16, 0))
    with FakeTensorMode(allow_non_fake_inputs=True), memory:
        outcome = stages.train()
    found = {"step": outcome.exported_step, "peaks": memory.peaks, "written": written}
    (attempt.path / "host.json").write_text(json.dumps(found))
    os._exit(0)
