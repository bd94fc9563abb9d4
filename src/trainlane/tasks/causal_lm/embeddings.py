"""Tokens that the base model cannot produce: new ones, and those whose embedding was never trained."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor

from trainlane.data.text.tokenizer import Tokenizer

# A share of the usual distance from the mean row. SmolLM2's end of turn has 0.02 in the base, and 0.2 in Instruct.
_SAME = 0.1
_CHUNK_ROWS = 8192


@torch.no_grad()
def grow(model: Any, size: int) -> None:
    """New rows are the mean of the old, which leaves the model's predictions much as they were."""
    old = len(model.get_input_embeddings().weight)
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


def _indistinct(weight: Tensor, ids: Sequence[int], twins: int) -> Tensor:
    """Which of these rows lie at zero, at the mean, or on so many others. Resizing puts rows at the mean,
    and tokens that pretraining never met stay at zero or all drift to one place."""
    mean = _mean(weight)
    rows, spreads, nearest = weight[list(ids)].float() - mean, [], []
    for chunk in weight.split(_CHUNK_ROWS):
        centred = chunk.float() - mean
        spreads.append(centred.norm(dim=1))
        nearest.append(torch.cdist(rows, centred).topk(min(twins + 1, len(chunk)), largest=False).values)
    twin = torch.cat(nearest, 1).kthvalue(twins + 1).values  # the nearest is the row itself
    least = torch.stack([twin, rows.norm(dim=1), (rows + mean).norm(dim=1)]).amin(0)
    return least < _SAME * torch.cat(spreads).median()


@torch.no_grad()
def untrained(model: Any, tokenizer: Tokenizer, candidates: Collection[int]) -> list[int]:
    """The tokens that adapters cannot teach, since their row of the output layer does not set them apart."""
    weight = model.get_output_embeddings().weight
    ids = sorted(token for token in set(candidates) if token < len(weight))
    if not ids:
        return []
    deviation = getattr(model.config.get_text_config(), "initializer_range", None) or 0.02
    # Resizing may also draw rows afresh. Their lengths are then within four standard deviations of this.
    is_fresh = (weight[ids].float().norm(dim=1) / deviation - math.sqrt(weight.shape[1])).abs() < 3
    return [
        token
        for token, lost, fresh in zip(ids, _indistinct(weight, ids, 1).tolist(), is_fresh.tolist(), strict=True)
        if lost or (fresh and _is_users(tokenizer, token))
    ]


def _is_users(tokenizer: Tokenizer, token: int) -> bool:
    """Whether a user may have added it. A vendor's trained row may have a fresh one's length by chance."""
    if token not in tokenizer.added_tokens_decoder or token in (tokenizer.bos_token_id, tokenizer.eos_token_id):
        return False
    text = str(tokenizer.added_tokens_decoder[token])
    return not text.isspace() and text not in str(tokenizer.chat_template)


@torch.no_grad()
def set_apart(model: Any, tokens: Sequence[int]) -> None:
    """Start indistinct rows at a random place among the others. From the mean, a token takes many times the steps."""
    if not tokens:
        return
    adapters: list[Any] = [layer for layer in model.modules() if isinstance(layer, TrainableTokensLayer)]
    deltas = {layer.get_base_layer().weight: layer.trainable_tokens_delta["default"] for layer in adapters}
    for weight in deltas or dict.fromkeys((model.get_input_embeddings().weight, model.get_output_embeddings().weight)):
        lost = _indistinct(weight, tokens, 2).cpu()  # a row with one twin may be a trained one that was copied
        usual = weight[:: math.ceil(len(weight) / _CHUNK_ROWS)].float().cpu()
        drawn = usual.mean(0) + usual.std(0) * torch.randn(len(tokens), weight.shape[1])
        rows, places = (deltas[weight], torch.arange(len(tokens))) if deltas else (weight, torch.tensor(tokens))
        rows[places[lost]] = drawn[lost].to(rows)
