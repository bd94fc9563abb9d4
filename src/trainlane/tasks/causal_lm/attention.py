"""Attention within each document of a pack. With no mask, the pairs across documents cost nothing."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from trainlane.tasks.causal_lm.documents import Documents

NAME = "trainlane_documents"

_SHORT = 512  # up to here, a CPU does plain bf16 products faster than torch's attention kernel


@functools.cache
def _kernel_options(device: torch.device) -> frozenset[str]:
    """The options of torch's variable-length kernel. There are none where it cannot run."""
    if device.type != "cuda" or not torch.backends.cuda.is_flash_attention_available():
        return frozenset()
    from torch.nn.attention.varlen import varlen_attn

    probe = torch.empty(1, 1, 8, 64, dtype=torch.float16, device=device)
    usable = torch.backends.cuda.can_use_flash_attention(
        torch.backends.cuda.SDPAParams(probe, probe, probe, None, 0.0, True, False)
    )
    return frozenset(inspect.signature(varlen_attn).parameters if usable else ())


def _in_one_kernel(query: Tensor, key: Tensor, value: Tensor, documents: Documents, scale: float) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    dtype, groups = torch.get_autocast_dtype(query.device.type), query.shape[1] // key.shape[1]
    query, key, value = (tensor[0].transpose(0, 1).to(dtype) for tensor in (query, key, value))
    options: dict[str, Any] = {"scale": scale, "window_size": (-1, 0)}
    if "enable_gqa" in _kernel_options(query.device):
        options["enable_gqa"] = groups > 1
    else:
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    cu_seqlens, longest = documents.cu_seqlens, max(documents.lengths)
    output = varlen_attn(query, key, value, cu_seqlens, cu_seqlens, longest, longest, **options)
    assert isinstance(output, Tensor)
    return output[None]


def _eager(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    """One document. The heads that share keys are taken as one head with more queries."""
    _, heads, length, width = query.shape
    shared = key.shape[1]
    scores = torch.baddbmm(
        mask[:length, :length].repeat(heads // shared, 1), query.reshape(shared, -1, width), key[0].mT, alpha=scale
    )
    return (scores.softmax(2) @ value[0]).view(1, heads, length, -1).transpose(1, 2)


@torch.compiler.disable  # type: ignore[untyped-decorator]  # each batch has other lengths
def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    documents: Documents | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes (1, heads, tokens, width), and gives (1, tokens, heads, width)."""
    is_plain = attention_mask is None and options.get("position_bias") is None
    if documents is None or not is_plain or not query.shape[2] == key.shape[2] == len(documents.ids):
        # Fall back to SDPA. The self-check will then find attention across documents.
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    width, device, longest = query.shape[3], query.device, max(documents.lengths)
    scale = options.get("scaling") or width**-0.5
    is_half_precision = (
        torch.is_autocast_enabled(device.type) and not options.get("dropout") and not options.get("softcap")
    )
    has_kernel = {"scale", "window_size"} <= _kernel_options(device)
    if is_half_precision and has_kernel and width == value.shape[3] <= 128 and width % 8 == 0:
        return _in_one_kernel(query, key, value, documents, scale), None
    parts = zip(*(tensor.split(documents.lengths, dim=2) for tensor in (query, key, value)), strict=True)
    if is_half_precision and query.is_cpu and value.dtype == torch.bfloat16 and longest <= _SHORT:
        mask = value.new_full((longest, longest), -torch.inf).triu_(1)
        return torch.cat([_eager(q, k, v, mask, scale) for q, k, v in parts], dim=1), None
    return torch.cat([sdpa_attention_forward(module, q, k, v, None, **options)[0] for q, k, v in parts], dim=1), None


AttentionInterface.register(NAME, _attend)
