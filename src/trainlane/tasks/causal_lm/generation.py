"""Greedy answers to many prompts, in batches that depend on neither the ranks nor train.batch_size."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from trainlane.data.text.model_folder import context_length
from trainlane.tasks.causal_lm.linear import compute_dtype
from trainlane.tasks.causal_lm.lockstep import device_of
from trainlane.tasks.causal_lm.models import Model

MAX_ROWS = 64
MAX_TOKENS = 1 << 14  # of a batch, with its padding and its longest answers
MAX_CACHE_BYTES = 1 << 31
_DROP_EVERY = 8  # tokens


def context_of(model: Model) -> int:
    return context_length(model.config.to_dict()) or 2**31


@contextlib.contextmanager
def _without_generation_config(model: Model) -> Iterator[None]:
    """Whatever a call leaves unset is taken from it, such as a repetition penalty, beams or banned tokens."""
    own, model.generation_config = model.generation_config, type(model.generation_config)()
    try:
        yield
    finally:
        model.generation_config = own


def _generate(model: Model, prompts: list[list[int]], width: int, limit: int, stops: list[int], **options: Any) -> Any:
    rows = [[(0, 0)] * (width - len(prompt)) + [(token, 1) for token in prompt] for prompt in prompts]
    ids, mask = torch.tensor(rows, device=device_of(model)).unbind(2)
    with _without_generation_config(model):
        return model.generate(
            input_ids=ids,
            attention_mask=mask,
            do_sample=False,
            max_new_tokens=limit,
            eos_token_id=stops or None,
            pad_token_id=stops[0] if stops else 0,
            use_cache=True,
            return_dict_in_generate=True,
            synced_gpus=False,  # `lockstep` does that
            **options,
        )


def lead(
    model: Model,
    prompt: list[int],
    limit: int,
    stops: list[int],
    choose: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
    is_done: Callable[[], bool],
) -> None:
    """Generate with a logits processor, for what that sees on the way."""

    def must_stop(ids: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        return torch.tensor([is_done()], device=ids.device)

    limit = min(limit, context_of(model) - len(prompt))
    _generate(model, [prompt], len(prompt), limit, stops, logits_processor=[choose], stopping_criteria=[must_stop])


def _is_plain(model: Model, cache: object) -> bool:
    """Whether the cache is all that the model remembers, and each row of it stands alone."""
    is_text_only = model.config.get_text_config() is model.config  # others keep each row's position themselves
    return is_text_only and type(cache) is DynamicCache and {type(layer) for layer in cache.layers} == {DynamicLayer}


class Generator:
    def __init__(self, model: Model, stops: list[int]) -> None:
        self._model, self._stops, self._context = model, stops, context_of(model)
        self._pads, self._cache_name = False, ""

    def try_short_cuts(self) -> None:
        """Every rank must call this, or none. Some recurrent models take padding for text."""
        vocabulary = self._model.config.get_text_config().vocab_size
        prompt = [vocabulary // part for part in (2, 3, 4, 5)]
        alone, padded = (
            _generate(self._model, [prompt], width, 1, [], output_logits=True)
            for width in (len(prompt), 3 * len(prompt))
        )
        one, other = (made.logits[0][0] for made in (alone, padded))
        tolerance = 0.05 if torch.is_autocast_enabled(one.device.type) else 1e-3
        verdict = torch.tensor(int((one - other).norm() <= tolerance * one.norm()), device=one.device)
        if torch.distributed.is_initialized():
            torch.distributed.broadcast(verdict, 0)  # all must make the same batches
        self._pads = bool(verdict)
        self._cache_name = next((name for name, value in alone.items() if _is_plain(self._model, value)), "")

    def _token_budget(self) -> int:
        config = self._model.config.get_text_config()
        heads = getattr(config, "num_attention_heads", None) or 1
        share = (getattr(config, "num_key_value_heads", None) or heads) / heads
        weight = self._model.get_input_embeddings().weight
        values = 2 * getattr(config, "num_hidden_layers", 1) * weight.shape[1] * share  # a token's keys and values
        return int(min(MAX_TOKENS, MAX_CACHE_BYTES / (values * compute_dtype(weight).itemsize)))

    def batches(self, lengths: Sequence[int], limit: int) -> list[list[int]]:
        """Indices of prompts, the longest first, so that too little memory shows at once."""

        def kind(index: int) -> int:
            """Only prompts of one length share a batch where the context ends their answers, or padding would tell."""
            return 0 if self._pads and lengths[index] + limit <= self._context else lengths[index]

        batches, budget = [], self._token_budget()
        for _, group in itertools.groupby(sorted(range(len(lengths)), key=lambda index: -lengths[index]), kind):
            for first in group:
                rows = min(MAX_ROWS, budget // min(lengths[first] + limit, self._context))
                batches.append([first, *itertools.islice(group, max(rows - 1, 0))])  # noqa: B031
        return batches

    def __call__(self, prompts: list[list[int]], limit: int) -> list[list[int]]:
        """The likeliest tokens after each prompt of a batch, through the one that stops it.

        Where the cache allows, this generates a few tokens at a time, and goes on without the rows that have stopped.
        """
        longest = max(map(len, prompts))
        end = min(longest + limit, self._context)
        stride = _DROP_EVERY if self._cache_name else limit
        answers: list[list[int]] = [[] for _ in prompts]
        live, cache = list(range(len(prompts))), dict[str, Any]()
        for width in range(longest, end, stride):
            texts = [prompts[row] + answers[row] for row in live]
            made = _generate(self._model, texts, width, min(stride, end - width), self._stops, **cache)
            for row, tokens in zip(live, made.sequences[:, width:].tolist(), strict=True):
                stop = next((at for at, token in enumerate(tokens) if token in self._stops), len(tokens))
                answers[row] += tokens[: stop + 1]
            kept = [place for place, row in enumerate(live) if answers[row][-1] not in self._stops]
            if not kept or not self._cache_name:
                break
            if len(kept) < len(live):
                made[self._cache_name].batch_select_indices(torch.tensor(kept, device=made.sequences.device))
            live, cache = [live[place] for place in kept], {self._cache_name: made[self._cache_name]}
        return answers
