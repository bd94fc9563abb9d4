"""Reads a row's values as the types that they should have, whatever their names' case and spacing."""

import functools
import itertools
import json
import re
from collections.abc import Collection
from typing import Any

import numpy as np

from trainlane.data.io.streams import Row
from trainlane.data.text.sample import IGNORED, Document
from trainlane.errors import InputError

_SURROGATE = re.compile("[\ud800-\udfff]")
_TRUTHS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}


@functools.lru_cache(maxsize=1024)
def plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def listed(names: Collection[str]) -> str:
    return ", ".join(name[:40] for name in names) or "none"


def truth(value: Any) -> bool | None:
    """None for anything but a spelling of 0 or 1."""
    return _TRUTHS.get(str(value).strip().lower())


def is_broken(text: str) -> bool:
    """JSON can spell half of a surrogate pair, which no tokenizer takes."""
    return not text.isascii() and bool(_SURROGATE.search(text))


def is_blank(value: Any) -> bool:
    return value in (None, "", [], {}, "[]", "{}") or value != value  # pandas writes an empty cell as NaN


class Fields:
    def __init__(self, row: Row) -> None:
        self.where, self._values = row
        self.names = set(map(plain, self._values))

    def refuse(self, name: str, problem: str) -> InputError:
        return InputError(f"{self.where}: the field '{name}' {problem}.")

    def get(self, name: str, *, needed: bool = True) -> Any:
        if name in self._values:
            return self._values[name]
        if plain(name) not in self.names:
            if needed:
                raise InputError(f"{self.where} has no field '{name}'. Its fields are: {listed(self._values)}.")
            return None
        found = [key for key in self._values if plain(key) == plain(name)]
        if len(found) > 1:
            raise self.refuse(name, f"could be '{found[0]}' or '{found[1]}'. Rename one")
        return self._values[found[0]]

    def filled(self, names: Collection[str]) -> list[str]:
        """Those of the names under which the row has something."""
        return [name for name in names if name in self.names and not is_blank(self.get(name))]

    def text(self, name: str, value: Any) -> str:
        if value is None or value != value:
            return ""
        if isinstance(value, bool) or not isinstance(value, str | int | float):
            raise self.refuse(name, f"should be text, but is {str(value)[:40]} ({type(value).__name__})")
        text = str(value)
        if is_broken(text):
            raise self.refuse(name, "holds half of a Unicode surrogate pair. Fix or remove that row")
        return text if text.strip() else ""

    def parsed(self, name: str, value: Any, *kinds: type) -> Any:
        """A list or an object, which a table's cell holds as JSON. An empty one is of the first kind."""
        if isinstance(value, str):
            try:
                value = json.loads(value.strip() or "null")
            except (ValueError, RecursionError):
                raise self.refuse(name, f"holds text that should be JSON, but is not: {value[:60]}") from None
        if value is None or value != value:
            return kinds[0]()
        if not isinstance(value, kinds):
            raise self.refuse(name, f"should be {'a list' if kinds[0] is list else 'an object'}, but is {value!s:.40}")
        return value

    def items(self, name: str, *, needed: bool = True) -> list[Any]:
        value = self.get(name, needed=needed)
        if isinstance(value, dict) and all(isinstance(column, list) for column in value.values()):
            # The datasets library has stored a list of objects as an object of lists.
            value = [dict(zip(value, item, strict=True)) for item in itertools.zip_longest(*value.values())]
        items: list[Any] = self.parsed(name, value, list)
        return items

    def numbers(self, name: str, length: int | None = None) -> Document | None:
        values = self.items(name, needed=length is None)
        if not values:
            return None
        if set(map(type, values)) - {int, bool} or not IGNORED <= min(values) <= max(values) < 2**31:
            raise self.refuse(name, "should be a flat list of whole numbers: token ids, or -100 for no target")
        if length not in (None, len(values)):
            raise self.refuse(name, f"has {len(values)} items, but input_ids has {length}")
        return np.array(values, np.int32)
