"""What a task's model takes of a rank's memory, found without weights: on the meta device, and with fake tensors."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional
from torch.overrides import TorchFunctionMode


@dataclass(frozen=True)
class Footprint:
    """All figures are bytes, and those of a pass are for one micro-batch."""

    model: nn.Module  # on the meta device, with `requires_grad` as in training
    activations: int  # that the forward pass keeps for the backward pass
    temporary: int  # the most that the loss, or one layer's backward pass, needs on top of them
    evaluation: int  # beside the weights, with any generation
    batch: int  # of input, on the host
    libraries: int  # the resident memory of a rank that has run a tiny model on a CPU
    base_files: int  # the starting weights on disk
    loading: int  # on the host, on the way to a GPU
    export_files: int
    is_exported_in_pieces: bool = False
    can_recompute: bool = False
    four_bit: frozenset[nn.Parameter] = frozenset()
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Saved:
    """The bytes that autograd keeps for one part of a model."""

    fixed: int  # such as weights that autocast has copied
    per_sample: int

    def at(self, samples: float) -> int:
        return int(self.fixed + self.per_sample * samples)


class _Attention(torch.autograd.Function):
    """Keeps what a fused attention kernel keeps."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        batch, heads, length, _ = query.shape
        output = query.new_empty(batch, length, heads, value.shape[-1]).transpose(1, 2)
        ctx.save_for_backward(query, key, value, output)
        return output


class _WithoutValues(TorchFunctionMode):
    def __init__(self, on_gpu: bool) -> None:
        super().__init__()
        self._on_gpu = on_gpu

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.__bool__:  # models ask whether a rare case applies, such as a longer rotary table
            return False
        if func is functional.scaled_dot_product_attention and (self._on_gpu or not kwargs.get("dropout_p")):
            dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else args[0].dtype
            return _Attention.apply(*(tensor.to(dtype) for tensor in args[:3]))
        if getattr(func, "__name__", "").endswith("grouped_mm"):  # its fake takes only bf16; one expert keeps as much
            with torch.autocast("cpu", enabled=False):
                return args[0] @ args[1][0]
        return func(*args, **kwargs)


def _kind(block: nn.Module) -> tuple[Any, ...]:
    return type(block), *sorted((name, weight.shape) for name, weight in block.named_parameters())


@contextlib.contextmanager
def _once_each(kinds: dict[nn.Module, Any], running: list[Any]) -> Iterator[None]:
    """Of like blocks only the first computes, and `running` ends with its kind meanwhile."""
    outputs: dict[Any, Any] = {}

    def shortened(kind: Any, forward: Callable[..., Any]) -> Callable[..., Any]:
        def once(*arguments: Any, **options: Any) -> Any:
            if kind not in outputs:
                running.append(kind)
                outputs[kind] = forward(*arguments, **options)
                running.pop()
            return outputs[kind]

        return once

    for block, kind in kinds.items():
        block.forward = shortened(kind, block.forward)
    try:
        yield
    finally:
        for block in kinds:
            del block.forward


def saved_for_backward(
    model: nn.Module,
    inputs: Callable[[int], Tensor],
    dtype: torch.dtype,
    *,
    on_gpu: bool,
    trained_as: torch.dtype = torch.float32,
    blocks: Sequence[nn.Module] = (),
    **options: Any,
) -> tuple[Saved, list[Saved]]:
    """What a pass keeps outside the blocks, and in each. `inputs` makes a batch of so many samples."""
    kinds = {block: _kind(block) for block in blocks}

    def fake(tensor: Tensor) -> Tensor:
        kind = tensor.dtype
        if isinstance(tensor, nn.Parameter) and tensor.is_floating_point():
            kind = trained_as if tensor.requires_grad else dtype
        return torch.empty(tensor.shape, dtype=kind, requires_grad=tensor.requires_grad)

    def trace(samples: int) -> Counter[Any]:
        state = {name: fake(tensor) for name, tensor in (*model.named_parameters(), *model.named_buffers())}
        seen, sizes, running = {tensor.untyped_storage() for tensor in state.values()}, Counter[Any](), [None]

        def count(tensor: Tensor) -> None:
            if (storage := tensor.untyped_storage()) not in seen:
                seen.add(storage)
                sizes[running[-1]] += storage.nbytes()

        with (
            _once_each(kinds, running),
            _WithoutValues(on_gpu),
            torch.autocast("cpu", dtype, enabled=dtype != torch.float32),
            torch.autograd.graph.saved_tensors_hooks(count, lambda _: torch.empty(0)),
        ):
            torch.func.functional_call(model, state, inputs(samples), options)
        return sizes

    with FakeTensorMode(allow_non_fake_inputs=True):
        two, three = trace(2), trace(3)  # BatchNorm refuses a single sample
    parts = [Saved(3 * two[kind] - 2 * three[kind], three[kind] - two[kind]) for kind in (None, *kinds.values())]
    return parts[0], parts[1:]
