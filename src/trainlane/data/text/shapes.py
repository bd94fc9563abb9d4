"""What a row means: which of its fields are text, prompt, response, conversation or token ids."""

import functools
import json
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trainlane.data.io.streams import Row
from trainlane.data.text.sample import IGNORED, Document, ShapeName
from trainlane.errors import InputError
from trainlane.settings.sections.data import Data

Message = dict[str, Any]
Span = tuple[int, int]

MAX_DEPTH = 128  # within a message or a tool; pickling and templates recurse

_PAIRS = [
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
    ("question", "response"),
    ("input", "output"),
]
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant", "observation": "tool"}
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_MASKS = ("completion_mask", "assistant_masks")
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Example:
    """A row's content. With none, the row was empty."""

    where: str
    text: str = ""
    messages: list[Message] = field(default_factory=list)
    tools: list[Any] | None = None
    tokens: Document | None = None
    labelled: bool = False  # whether the tokens came with labels
    spans: list[Span] = field(default_factory=list)  # what is trained on, once the messages are rendered as `text`

    def size(self) -> int:
        """Roughly in characters, with those of tools and tool calls."""
        size = len(self.text) + (0 if self.tokens is None else self.tokens.size)
        values: list[Any] = [*self.messages, *(self.tools or ())]
        for _ in range(MAX_DEPTH):
            if not values:
                return size
            size += sum(len(value) if isinstance(value, str) else 8 for value in values)
            groups = (
                value.values() if isinstance(value, dict) else value
                for value in values
                if isinstance(value, dict | list)
            )
            values = [item for group in groups for item in group]
        raise InputError(
            f"{self.where} nests lists and objects deeper than the limit of {MAX_DEPTH}. Flatten that row."
        )


@functools.lru_cache(maxsize=1024)
def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


class _Fields:
    """A row's values by name, whatever the name's case and spacing."""

    def __init__(self, row: Row) -> None:
        self.where, self._values = row

    def refuse(self, name: str, problem: str) -> InputError:
        return InputError(f"{self.where}: the field '{name}' {problem}.")

    def get(self, name: str, *, needed: bool = True) -> Any:
        if name in self._values:
            return self._values[name]
        found = [key for key in self._values if _plain(key) == _plain(name)]
        if len(found) > 1:
            raise self.refuse(name, f"could be '{found[0]}' or '{found[1]}'. Rename one")
        if needed and not found:
            raise InputError(f"{self.where} has no field '{name}'. Its fields are: {_listed(self._values)}.")
        return self._values[found[0]] if found else None

    def text(self, name: str, value: Any) -> str:
        if value is None or value != value:  # pandas writes an empty cell as NaN
            return ""
        if isinstance(value, bool) or not isinstance(value, str | int | float):
            raise self.refuse(name, f"should be text, but is {str(value)[:40]} ({type(value).__name__})")
        text = str(value)
        if not text.isascii() and _SURROGATE.search(text):
            raise self.refuse(name, "holds half of a Unicode surrogate pair. Fix or remove that row")
        return text if text.strip() else ""

    def items(self, name: str, *, needed: bool = True) -> list[Any]:
        value = self.get(name, needed=needed)
        if isinstance(value, str):  # a table's cell
            try:
                value = json.loads(value.strip() or "[]")
            except (ValueError, RecursionError):
                raise self.refuse(name, "should be a list, but is text that is not JSON") from None
        if not isinstance(value, list | None):
            raise self.refuse(name, f"should be a list, but is {str(value)[:40]}")
        return value or []

    def messages(self, name: str) -> list[Message]:
        return [self._message(name, item) for item in self.items(name)]

    def _message(self, name: str, item: Any) -> Message:
        if not isinstance(item, dict) or not item.keys() & {"content", "value", "tool_calls"}:
            raise self.refuse(name, f"should hold messages with role and content (or from and value): {item!s:.60}")
        message = {key: value for key, value in item.items() if value is not None}  # Parquet fills gaps with nulls
        role = str(message.pop("from", message.get("role", ""))).strip().lower()
        if (role := _ROLES.get(role, role)) not in _KNOWN_ROLES:
            problem = f"has the role '{role}'" if role else "has a message without a role"
            raise self.refuse(name, f"{problem}. Use system, user, assistant or tool")
        content = message.pop("value", message.get("content"))
        if isinstance(content, list) and all(isinstance(p, dict) and p.get("type") == "text" for p in content):
            content = "".join(self.text(name, part.get("text")) for part in content)
        return message | {"role": role, "content": self.text(name, content)}

    def numbers(self, name: str, length: int | None = None) -> Document | None:
        values = self.items(name, needed=length is None)
        if not values:
            return None
        if set(map(type, values)) - {int, bool} or not IGNORED <= min(values) <= max(values) < 2**31:
            raise self.refuse(name, "should be a flat list of whole numbers: token ids, or -100 for no target")
        if length not in (None, len(values)):
            raise self.refuse(name, f"has {len(values)} items, but input_ids has {length}")
        return np.array(values, np.int32)


def _listed(names: Collection[str]) -> str:
    return ", ".join(name[:40] for name in names) or "none"


def _tokens(fields: _Fields) -> Example:
    ids = fields.numbers("input_ids")
    if ids is None:
        return Example(fields.where)
    labels = fields.numbers("labels", len(ids))
    if labels is not None:
        trained = labels != IGNORED
        if (labels != ids)[trained].any() and (labels[:-1] == ids[1:])[trained[:-1]].all():
            raise fields.refuse("labels", "is shifted by one. Align it with input_ids: the model shifts it itself")
    for name in _MASKS:
        if (mask := fields.numbers(name, len(ids))) is not None:
            labels = np.where(mask, ids if labels is None else labels, IGNORED)
    tokens = np.stack([ids, ids if labels is None else labels])
    if (real := fields.numbers("attention_mask", len(ids))) is not None:
        tokens = tokens[:, real != 0]
    return Example(fields.where, tokens=tokens, labelled=labels is not None)


@dataclass(frozen=True)
class Shape:
    name: ShapeName
    fields: tuple[str, ...]

    def unused(self, names: Iterable[str]) -> list[str]:
        """Those of a row's fields that have no part in its example."""
        used = {*map(_plain, self.fields), *self._optional()}
        return [name for name in names if _plain(name) not in used]

    def _optional(self) -> tuple[str, ...]:
        if self.name == "prompt-response":
            return "system", *self._second_parts()
        return {"text": (), "chat": ("system", "tools"), "tokens": ("labels", "attention_mask", *_MASKS)}[self.name]

    def _second_parts(self) -> list[str]:
        """Alpaca's and Dolly's instructions may have one."""
        prompt, response = map(_plain, self.fields)
        return [name for name in ("input", "context") if prompt == "instruction" and name != response]

    def example(self, row: Row) -> Example:
        fields = _Fields(row)
        if self.name == "tokens":
            return _tokens(fields)
        if self.name == "text":
            return Example(row.where, text=fields.text(self.fields[0], fields.get(self.fields[0])))
        messages = fields.messages(self.fields[0]) if self.name == "chat" else self._exchange(fields)
        system = "" if "system" in self.fields else fields.text("system", fields.get("system", needed=False))
        if system and messages and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        tools = fields.items("tools", needed=False) if self.name == "chat" else None
        return Example(row.where, messages=messages, tools=tools or None)

    def _exchange(self, fields: _Fields) -> list[Message]:
        prompt, response = (fields.get(name) for name in self.fields)
        if isinstance(prompt, list) and isinstance(response, list):  # each is a part of a conversation
            before, after = map(fields.messages, self.fields)
            return [message | {"weight": 0} for message in before] + after
        parts = [fields.text(self.fields[0], prompt)]
        parts += [fields.text(name, fields.get(name, needed=False)) for name in self._second_parts()]
        prompt, response = "\n\n".join(filter(None, parts)), fields.text(self.fields[1], response)
        if not (prompt and response):
            return []
        return [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]


def match(names: Collection[str], data: Data) -> Shape | None:
    """The first shape whose fields are all among the names. What the user named is the only candidate."""
    if data.text_field:
        candidates = [Shape("text", (data.text_field,))]
    else:
        pairs = [(data.prompt_field or prompt, data.response_field or response) for prompt, response in _PAIRS]
        candidates = [Shape("prompt-response", pair) for pair in pairs if _plain(pair[0]) != _plain(pair[1])]
        if not (data.prompt_field or data.response_field):
            chats = [Shape("chat", (name,)) for name in ("messages", "conversations", "conversation")]
            candidates = [Shape("tokens", ("input_ids",)), *chats, *candidates, Shape("text", ("text",))]
    present = set(map(_plain, names))
    return next((shape for shape in candidates if present.issuperset(map(_plain, shape.fields))), None)


def detect(row: Row, data: Data) -> Shape:
    if shape := match(row.fields, data):
        return shape
    has = f"Its fields are: {_listed(row.fields)}."
    for option in ("text_field", "prompt_field", "response_field"):
        if (name := getattr(data, option)) and _plain(name) not in map(_plain, row.fields):
            raise InputError(f"{row.where} has no field '{name}', which data.{option} names. {has}")
    raise InputError(
        f"{row.where} has no fields of a known shape, such as text, prompt and response, or messages. {has} "
        "Set data.text_field, or both data.prompt_field and data.response_field."
    )
