"""Tokens that the base model cannot produce: new ones, and those whose embedding was never trained."""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from trainlane.data.text.tokenizer import Tokenizer

# As a share of the usual distance from the mean row. SmolLM2's end of turn has 0.02 in the base model, and 0.2 in Instruct.
_SAME = 0.1
_CHUNK_ROWS = 8192


def count(model: Any) -> int:
    return len(model.get_input_embeddings().weight)


@torch.no_grad()
def grow(model: Any, size: int) -> None:
    """New rows are the mean of the old, which leaves the model's predictions much as they were."""
    old = count(model)
    if size <= old:
        return
    with torch.random.fork_rng(devices=[]):
        model.resize_token_embeddings(size, mean_resizing=False)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        for weight in layer.parameters():
            weight[old:] = _mean(weight[:old])
            weight.requires_grad_(False)


def _mean(rows: Tensor) -> Tensor:
    return torch.stack([chunk.sum(0, dtype=torch.float32) for chunk in rows.split(_CHUNK_ROWS)]).sum(0) / len(rows)


@torch.no_grad()
def untrained(model: Any, tokenizer: Tokenizer, candidates: Collection[int]) -> list[int]:
    """Those of the tokens that adapters cannot teach, since their row of the output layer does not set them apart.

    Tokens that pretraining never met all drift to one place, or stay at zero. Resizing puts rows at the mean, or draws them.
    """
    weight = model.get_output_embeddings().weight
    ids = sorted(token for token in set(candidates) if token < len(weight))
    if not ids:
        return []
    mean = _mean(weight)
    rows, spreads, nearest = weight[ids].float() - mean, [], []
    for chunk in weight.split(_CHUNK_ROWS):
        centred = chunk.float() - mean
        spreads.append(centred.norm(dim=1))
        nearest.append(torch.cdist(rows, centred).topk(min(2, len(chunk)), largest=False).values)
    twin = torch.cat(nearest, 1).kthvalue(2).values  # the nearest is the row itself
    norms = (rows + mean).norm(dim=1)
    is_lost = torch.stack([twin, rows.norm(dim=1), norms]).amin(0) < _SAME * torch.cat(spreads).median()
    width, deviation = weight.shape[1], getattr(model.config.get_text_config(), "initializer_range", None) or 0.02
    is_drawn = (norms / deviation - math.sqrt(width)).abs() < 3  # four standard deviations of a drawn row's length
    return [
        token
        for token, lost, drawn in zip(ids, is_lost.tolist(), is_drawn.tolist(), strict=True)
        if lost or (drawn and _is_users(tokenizer, token))
    ]


def _is_users(tokenizer: Tokenizer, token: int) -> bool:
    """A trained row may have a drawn one's length by chance, so that counts only for a token that a user may have added."""
    if token not in tokenizer.added_tokens_decoder or token in (tokenizer.bos_token_id, tokenizer.eos_token_id):
        return False
    text = str(tokenizer.added_tokens_decoder[token])
    return not text.isspace() and text not in str(tokenizer.chat_template)
