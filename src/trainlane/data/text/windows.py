"""Tokenises texts of any length in bounded memory, since a tokenizer takes some 200 bytes for each character.

A long text goes through in overlapping windows. Tokens near a window's edge may be wrong, so two windows are joined
only in the middle of a stretch on whose tokens they agree.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainlane import host
from trainlane.data.parallel import ordered_map
from trainlane.data.text.example import Span
from trainlane.data.text.tokenizer import Tokenizer
from trainlane.errors import InputError

MAX_WINDOW = 1 << 20  # characters, as are the next two

_WINDOW = 1 << 17
_MARGIN = 1 << 10  # windows overlap by three of these, and must agree on the middle one
_SHIFTS = 64

Ids = NDArray[np.int32]
_Tokens = NDArray[np.int32]  # of shape (n, 3): each token's id, and its start and end in the text


class Text(NamedTuple):
    where: str
    text: str
    spans: Sequence[Span] = ()


def _encode(tokenizer: Tokenizer, texts: list[str], *, offsets: bool) -> Any:
    return tokenizer(
        texts, add_special_tokens=False, return_attention_mask=False, return_offsets_mapping=offsets, verbose=False
    )


def _tokens(tokenizer: Tokenizer, texts: list[str]) -> Iterator[_Tokens]:
    encoded = _encode(tokenizer, texts, offsets=True)
    for ids, offsets in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True):
        tokens = np.empty((len(ids), 3), np.int32)
        tokens[:, 0] = ids
        tokens[:, 1:] = np.fromiter(itertools.chain.from_iterable(offsets), np.int32).reshape(-1, 2)
        yield tokens


def _window(tokenizer: Tokenizer, text: str, start: int, end: int) -> _Tokens:
    (tokens,) = _tokens(tokenizer, [text[start:end]])
    tokens[:, 1:] += start
    return tokens


def _following(tokenizer: Tokenizer, text: str, tokens: _Tokens, end: int) -> tuple[int, _Tokens] | None:
    """The start and the tokens of a window that continues these, which reach to `end`."""

    def middle(tokens: _Tokens) -> _Tokens:
        return tokens[(tokens[:, 1] >= end - 2 * _MARGIN) & (tokens[:, 1] < end - _MARGIN)]

    expected, earlier = middle(tokens), tokens[tokens[:, 1] <= end - 3 * _MARGIN, 1]
    if not len(expected) or not len(earlier) or earlier[-1] < end - 4 * _MARGIN:
        return None
    # In a run such as "aaaa", tokens depend on where it starts, and on any space that the tokenizer puts first.
    for start in range(earlier[-1], earlier[-1] - _SHIFTS, -1):
        if np.array_equal(middle(_window(tokenizer, text, start, end)), expected):
            following = _window(tokenizer, text, start, end + _WINDOW)
            return (start, following) if np.array_equal(middle(following), expected) else None
    return None


def _pieces(tokenizer: Tokenizer, item: Text) -> Iterator[_Tokens]:
    """A text's tokens, a window at a time."""
    text, start, end, seam = item.text, 0, _WINDOW, 0
    tokens = _window(tokenizer, text, start, end)
    while end < len(text):
        if following := _following(tokenizer, text, tokens, end):
            previous, seam = seam, end - 3 * _MARGIN // 2
            yield tokens[(tokens[:, 1] >= previous) & (tokens[:, 1] < seam)]
            (start, tokens), end = following, end + _WINDOW
        elif end - start < MAX_WINDOW:
            end = start + min(2 * (end - start), MAX_WINDOW)
            tokens = _window(tokenizer, text, start, end)
        else:
            raise InputError(
                f"{item.where} has a stretch of over {MAX_WINDOW:,} characters that this tokenizer cannot take in "
                f"parts, from {text[seam : seam + 20]!r} on. Break it up with spaces, or split it into several rows."
            )
    yield tokens[tokens[:, 1] >= seam]


def _joined(pieces: Iterable[_Tokens], spans: Sequence[Span]) -> tuple[Ids, list[Span]]:
    marks = np.array(spans, np.int64).reshape(-1, 2)
    places, straddles = np.zeros_like(marks), np.zeros(len(marks), bool)
    ids, count = [], 0
    for tokens in pieces:
        inside = np.searchsorted(tokens[:, 2], marks, side="right")
        # An end token may swallow the space after it, and so reach beyond its span.
        ends_here = (places[:, 1] == count) & (inside[:, 1] < len(tokens))
        straddles[ends_here] = tokens[inside[ends_here, 1], 1] < marks[ends_here, 1]
        places += inside
        ids.append(tokens[:, 0].copy())
        count += len(tokens)
    places[:, 1] += straddles
    return np.concatenate(ids), [(start, end) for start, end in places.tolist()]


def _is_long(tokenizer: Tokenizer, item: Text) -> bool:
    return len(item.text) > 2 * _WINDOW and tokenizer.is_fast  # the others give no offsets


def _in_windows(tokenizer: Tokenizer, texts: Sequence[Text]) -> Iterator[tuple[Ids, list[Span]]]:
    """The long ones among the texts, in parallel."""
    long = [item for item in texts if _is_long(tokenizer, item)]
    threads = host.cpu_count() if len(long) > 1 else 0
    return iter(list(ordered_map(lambda item: _joined(_pieces(tokenizer, item), item.spans), long, threads)))


def token_spans(tokenizer: Tokenizer, texts: Sequence[Text]) -> list[tuple[Ids, list[Span]]]:
    """Each text's ids, and its spans counted in tokens. It takes a fast tokenizer."""
    long = _in_windows(tokenizer, texts)
    short = _tokens(tokenizer, [item.text for item in texts if not _is_long(tokenizer, item)])
    return [next(long) if _is_long(tokenizer, item) else _joined([next(short)], item.spans) for item in texts]


def token_ids(tokenizer: Tokenizer, texts: Sequence[Text]) -> list[Ids]:
    """The ids alone, which is quicker, from any tokenizer."""
    long = _in_windows(tokenizer, texts)
    short = itertools.chain.from_iterable(
        _encode(tokenizer, group, offsets=False)["input_ids"]
        for group in _groups(item.text for item in texts if not _is_long(tokenizer, item))
    )
    return [next(long)[0] if _is_long(tokenizer, item) else np.array(next(short), np.int32) for item in texts]


def _groups(texts: Iterable[str]) -> Iterator[list[str]]:
    """One long conversation may come as very many short texts."""
    group: list[str] = []
    size = 0
    for text in texts:
        group.append(text)
        if (size := size + 100 + len(text)) >= MAX_WINDOW:
            yield group
            group, size = [], 0
    if group:
        yield group
