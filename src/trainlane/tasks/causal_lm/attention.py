"""Attention within each document of a pack. With no mask, the pairs across documents cost nothing."""

import functools
import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from trainlane.tasks.causal_lm.documents import Documents

NAME = "trainlane_documents"
WINDOWED = "trainlane_windows"  # the same, where some layers have a sliding window

_SHORT = 512  # up to here, a CPU does plain bf16 products faster than torch's attention kernel


@dataclass(frozen=True)
class _Window:
    """Takes the place of a layer's mask. Some models tell their attention of its window in no other way."""

    size: int  # counts the token itself


def _mask(*_: Any, local_size: int | None = None, **__: Any) -> _Window | None:
    return _Window(local_size) if local_size else None


@functools.cache
def _kernel_options(device: torch.device, width: int) -> frozenset[str]:
    """The options of torch's variable-length kernel. There are none where it cannot train heads of this width."""
    if device.type != "cuda" or not torch.backends.cuda.is_flash_attention_available():
        return frozenset()
    from torch.nn.attention.varlen import varlen_attn

    with torch.enable_grad():  # some GPUs lack only the backward pass of wide heads
        probe = torch.empty(1, 1, 8, width, dtype=torch.float16, device=device, requires_grad=True)
        usable = torch.backends.cuda.can_use_flash_attention(
            torch.backends.cuda.SDPAParams(probe, probe, probe, None, 0.0, True, False)
        )
    return frozenset(inspect.signature(varlen_attn).parameters if usable else ())


def _in_one_kernel(
    query: Tensor, key: Tensor, value: Tensor, documents: Documents, scale: float, window: int | None
) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    dtype, groups = torch.get_autocast_dtype(query.device.type), query.shape[1] // key.shape[1]
    query, key, value = (tensor[0].transpose(0, 1).to(dtype) for tensor in (query, key, value))
    options: dict[str, Any] = {"scale": scale, "window_size": (window - 1 if window else -1, 0)}
    if "enable_gqa" in _kernel_options(query.device, query.shape[2]):
        options["enable_gqa"] = groups > 1
    else:
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    cu_seqlens, longest = documents.cu_seqlens, max(documents.lengths)
    output = varlen_attn(query, key, value, cu_seqlens, cu_seqlens, longest, longest, **options)
    assert isinstance(output, Tensor)
    return output[None]


def _visible(length: int, window: int | None, device: torch.device) -> Tensor:
    """Which keys each query of a document attends to."""
    return torch.ones(length, length, dtype=torch.bool, device=device).tril_().triu_(1 - (window or length))


def _eager(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float, options: dict[str, Any]) -> Tensor:
    """One document. The heads that share keys are taken as one head with more queries."""
    _, heads, length, width = query.shape
    shared, cap, sinks = key.shape[1], options.get("softcap"), options.get("s_aux")
    queries, mask = query.reshape(shared, -1, width), mask[:length, :length].repeat(heads // shared, 1)
    if cap:
        scores = (queries @ key[0].mT * (scale / cap)).tanh() * cap + mask
    else:
        scores = torch.baddbmm(mask, queries, key[0].mT, alpha=scale)
    if sinks is None:
        weights = scores.softmax(2)
    else:  # each head has one more score, whose share goes to no value
        column = sinks.to(scores.dtype).repeat_interleave(length).view(shared, -1, 1)
        weights = torch.cat([scores, column], 2).softmax(2)[..., :-1]
    weights = functional.dropout(weights, options.get("dropout") or 0.0)
    return (weights @ value[0]).view(1, heads, length, -1).transpose(1, 2)


@torch.compiler.disable  # type: ignore[untyped-decorator]  # each batch has other lengths
def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | _Window | None,
    documents: Documents | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes (1, heads, tokens, width), and gives (1, tokens, heads, width)."""
    window, mask = (attention_mask.size, None) if isinstance(attention_mask, _Window) else (None, attention_mask)
    is_plain = mask is None and options.get("position_bias") is None
    if documents is None or not is_plain or not query.shape[2] == key.shape[2] == len(documents.ids):
        # Fall back to SDPA. The self-check will then find attention across documents.
        options["softcap"] = None
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    width, device, longest = query.shape[3], query.device, max(documents.lengths)
    window, scale = window if window and window < longest else None, options.get("scaling") or width**-0.5
    fits_kernels = not options.get("softcap") and options.get("s_aux") is None
    is_half_precision = torch.is_autocast_enabled(device.type)
    has_kernel = (
        width == value.shape[3] and width % 8 == 0 and {"scale", "window_size"} <= _kernel_options(device, width)
    )
    if fits_kernels and is_half_precision and has_kernel and not options.get("dropout"):
        return _in_one_kernel(query, key, value, documents, scale, window).contiguous(), None
    parts = zip(*(tensor.split(documents.lengths, dim=2) for tensor in (query, key, value)), strict=True)
    if not fits_kernels or (is_half_precision and query.is_cpu and value.dtype == torch.bfloat16 and longest <= _SHORT):
        mask = value.new_full((longest, longest), -torch.inf).masked_fill_(_visible(longest, window, device), 0)
        outputs = [_eager(q, k, v, mask, scale, options) for q, k, v in parts]
    else:
        masks = (_visible(n, window, device)[None, None] if window and window < n else None for n in documents.lengths)
        outputs = [sdpa_attention_forward(module, q, k, v, next(masks), **options)[0] for q, k, v in parts]
    return torch.cat(outputs, dim=1).contiguous(), None  # other strides would compile the rest of the block again


AttentionInterface.register(NAME, _attend)
AttentionInterface.register(WINDOWED, _attend)
AttentionMaskInterface.register(WINDOWED, _mask)
