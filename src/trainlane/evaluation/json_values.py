"""JSON in a model's text, in a form that compares as JSON does."""

import json
from collections.abc import Hashable, Iterator
from typing import Any

_DECODER = json.JSONDecoder(parse_constant=str)  # NaN would differ from itself


def comparable(value: Any) -> Hashable:
    """The order of keys is lost, and 1.0 equals 1. Unlike in Python, true does not."""
    if isinstance(value, dict):
        return frozenset((key, comparable(item)) for key, item in value.items())
    if isinstance(value, list | tuple | set):
        return tuple(map(comparable, value))
    return (bool, value) if isinstance(value, bool) else (object, value)


def parse(text: str) -> Any:
    """Raises ValueError unless the whole text is one value."""
    return _DECODER.decode(text)


def at(text: str, start: int) -> Any:
    """The value that begins there. Raises ValueError if none does."""
    return _DECODER.raw_decode(text, start)[0]


def objects(text: str) -> Iterator[dict[str, Any]]:
    """The outermost objects, whatever lies between them."""
    end = 0
    while (start := text.find("{", end)) >= 0:
        try:
            value, end = _DECODER.raw_decode(text, start)
        except ValueError:
            end = start + 1
        else:
            yield value
