"""What `train.compile` compiles, and how the watchdog hears of a compilation."""

import functools
import os
import sys
from collections import defaultdict
from typing import Any

import torch
from torch import nn

from trainlane.tasks import compilers
from trainlane.training.monitor import RankMonitor

_MOST = 0.8  # of the weights, that identical blocks must hold for the rest to be left eager


def is_wanted(setting: bool | str, device: torch.device) -> bool:
    """`auto` compiles for a GPU that Triton supports, on a node that has a compiler."""
    if setting != "auto" or device.type != "cuda":
        return setting is True
    from torch.utils._triton import has_triton

    return has_triton() and not compilers.lacking(os.environ, for_gpus=True)


def _weights(module: nn.Module) -> int:
    """Without embeddings, whose size says nothing of their work."""
    layers = (layer for layer in module.modules() if not isinstance(layer, nn.Embedding))
    return sum(weight.numel() for layer in layers for weight in layer.parameters(recurse=False))


def _structure(block: nn.Module) -> str:
    """The same for blocks that can share one graph. The compiler takes a number such as a layer's index as constant."""
    constants = [
        (name, value)
        for layer in block.modules()
        for name, value in vars(layer).items()
        if isinstance(value, int | float | str | tuple)
    ]
    return repr((block, constants, [(weight.shape, weight.requires_grad) for weight in block.parameters()]))


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """A transformer's layers. A ResNet has none, as its stages differ in shape and would each compile anew."""
    alike = defaultdict(list)
    for module in model.modules():
        if isinstance(module, nn.ModuleList | nn.Sequential):
            for block in module.children():
                if not isinstance(block, nn.ModuleList | nn.ModuleDict) and any(True for _ in block.children()):
                    alike[_structure(block)].append(block)
    groups = [blocks for blocks in alike.values() if len(blocks) > 1]
    largest = max(groups, key=lambda blocks: sum(map(_weights, blocks)), default=[])
    return largest if sum(map(_weights, largest)) >= _MOST * _weights(model) else []


def _compile(module: Any) -> None:
    """`Module.compile` makes no graph of torch's own classes, such as a Sequential. It does through our function."""
    eager = module.forward

    @functools.wraps(eager)
    def forward(*arguments: Any, **keywords: Any) -> Any:
        return eager(*arguments, **keywords)

    module.forward = torch.compile(forward)


def compile_model(model: nn.Module) -> None:
    """Identical blocks are compiled once for all, which takes a fraction of the time that the whole model would."""
    if type(model).compile is not nn.Module.compile:  # it knows best
        model.compile()
        return
    for module in repeated_blocks(model) or [model]:
        _compile(module)


def announce_compilations(monitor: RankMonitor) -> None:
    """Any guard may fail, and not only one on a batch's shape. A task may also compile by itself."""
    if callbacks := sys.modules.get("torch._dynamo.callback"):  # it is slow to import, and without it nothing compiles
        callbacks.on_compile_start(lambda _: monitor.expect_slow_step())
