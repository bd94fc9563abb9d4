"""torch.compile for a model's repeated blocks. They share their code, so it is compiled once for all."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
import torch._dynamo
import torch.fx.experimental._config
from torch import nn


def _compile(block: Any, options: dict[str, Any]) -> None:
    """The block's hooks, such as FSDP's, stay outside the compiled code."""
    eager = block.forward
    compiled = torch.compile(eager, **options)
    # Attention breaks the graph, and the compiler skips a checkpoint with a break inside. So that is outside too.
    checkpoint = block._gradient_checkpointing_func if getattr(block, "gradient_checkpointing", False) else None
    block.gradient_checkpointing = False

    @functools.wraps(eager)
    def forward(*arguments: Any, **keywords: Any) -> Any:
        if not torch.is_grad_enabled():  # evaluation and generation would each need graphs of their own
            return eager(*arguments, **keywords)
        if checkpoint:
            return checkpoint(functools.partial(compiled, **keywords), *arguments)
        return compiled(*arguments, **keywords)

    block.forward = forward


def compile_blocks(blocks: Iterable[nn.Module], **options: Any) -> None:
    """For training, with any number of tokens. `options` are torch.compile's."""
    torch.fx.experimental._config.use_duck_shape = False  # a first batch may be as long as the model is wide
    torch._dynamo.config.optimize_ddp = False  # gradients already leave between the blocks
    torch._dynamo.config.recompile_limit = 32  # kinds of block share the limit of transformers' decorators
    for block in blocks:
        _compile(block, {"dynamic": True, **options})
