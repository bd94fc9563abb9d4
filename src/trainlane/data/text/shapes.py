"""What a row means: which of its fields are text, prompt, response, conversation or token ids."""

import contextlib
import json
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from trainlane.data.io.streams import Row
from trainlane.data.text import messages
from trainlane.data.text.example import Example
from trainlane.data.text.fields import Fields, listed, plain, truth
from trainlane.data.text.messages import REASONING, Message
from trainlane.data.text.sample import IGNORED, ShapeName
from trainlane.errors import InputError
from trainlane.settings.sections.data import Data

_PAIRS = [
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
    ("question", "response"),
    ("input", "output"),
]
_JSON_MESSAGES = re.compile(r'\s*\[\s*\{\s*"(role|content|from|value)"')
_MASKS = ("completion_mask", "assistant_masks")
_SYSTEM = ("system", "system_prompt")
_FOR_THE_TEMPLATE = ("tools", "functions", "documents", "chat_template_kwargs")

_PREFERENCE = ("rejected", "rejected_response", "rejected_messages")
_RATINGS = ("label", "kto_tag")
MEDIA = ("image", "images", "audio", "audios", "video", "videos")
_WEIGHTS = ("weight", "sample_weight", "loss_weight")
_TELLING = frozenset((*_PREFERENCE, *_RATINGS, *MEDIA, *_WEIGHTS))


def _tokens(fields: Fields) -> Example:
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


def _refuse_other_kinds(fields: Fields, prompt: str) -> None:
    """Rows that look like plain fine-tuning data, and are not. `prompt` is the field that holds it, if any."""
    ignore = "To ignore it, remove it, or name the fields to train on in data.prompt_field and data.response_field"
    for name in fields.filled(_PREFERENCE):
        is_text = not prompt and not as_messages(fields.get("chosen", needed=False))
        fix = (
            f"data.prompt_field={prompt} and " * bool(prompt) + f"data.{'text' if is_text else 'response'}_field=chosen"
        )
        raise fields.refuse(
            name,
            "makes this preference data, which fine-tuning cannot learn from. "
            f"Set task=dpo. To train on the preferred answers alone, set {fix}",
        )
    for name in fields.filled(_RATINGS):
        is_rating = name != "label" or "completion" in fields.names or str(fields.get(name)).strip().isalpha()
        if is_rating and truth(fields.get(name)) is False:
            raise fields.refuse(name, f"marks the answer as a bad one, which would be trained as good. {ignore}")
    for name in fields.filled(MEDIA):
        raise fields.refuse(name, f"is not text, and the answer would be trained without it. {ignore}")
    for name in fields.filled(_WEIGHTS):
        if not truth(fields.get(name)):
            raise fields.refuse(name, f"is {fields.get(name)!s:.40}, but all rows are trained alike. {ignore}")


def _history(fields: Fields) -> list[Message]:
    """Alpaca's earlier exchanges, each a pair of texts."""
    turns = []
    for item in fields.items("history"):
        is_pair = isinstance(item, list) and len(item) == 2
        turns += (
            [{"role": "user", "content": item[0]}, {"role": "assistant", "content": item[1]}] if is_pair else [item]
        )
    return turns


@dataclass(frozen=True)
class Shape:
    name: ShapeName
    fields: tuple[str, ...]
    is_named: bool = False  # the user chose the fields, so no other is taken to change what they mean

    def unused(self, names: Iterable[str]) -> list[str]:
        """Those of a row's fields that have no part in its example."""
        used = {*map(plain, self.fields), *self._optional()}
        return [name for name in names if plain(name) not in used]

    def _optional(self) -> tuple[str, ...]:
        if self.name == "prompt-response":
            return *_SYSTEM, *_FOR_THE_TEMPLATE, *self._second_parts(), *self._unless_named("history", *REASONING)
        chat = (*_SYSTEM, *_FOR_THE_TEMPLATE)
        return {"text": (), "chat": chat, "tokens": ("labels", "attention_mask", *_MASKS)}[self.name]

    def _unless_named(self, *names: str) -> tuple[str, ...]:
        return () if self.is_named else names

    def _second_parts(self) -> list[str]:
        """Of the prompt, as in Alpaca and Dolly."""
        own = list(map(plain, self.fields))
        return [
            name for name in ("input", "context") if name not in own and (own[0] == "instruction" or not self.is_named)
        ]

    def example(self, row: Row) -> Example:
        fields = Fields(row)
        if self.name == "tokens":
            return _tokens(fields)
        if self.name == "text":
            return Example(row.where, text=fields.text(self.fields[0], fields.get(self.fields[0])))
        if not self.is_named and fields.names & _TELLING:
            _refuse_other_kinds(fields, "prompt" if "prompt" in fields.names else self.fields[0])
        items = fields.items(self.fields[0]) if self.name == "chat" else self._exchange(fields)
        turns = messages.read(fields, self.fields[0], items)
        if not turns or len(fields.names) == len(self.fields):
            return Example(row.where, messages=turns)
        return Example(row.where, messages=self._system(fields, turns) + turns, arguments=self._arguments(fields))

    def _others(self, fields: Fields, names: Iterable[str]) -> list[str]:
        return fields.filled([name for name in names if name not in map(plain, self.fields)])

    def _system(self, fields: Fields, turns: list[Message]) -> list[Message]:
        own = turns[0]["content"] if turns[0]["role"] == "system" else ""
        given = ""
        for name in self._others(fields, _SYSTEM):
            text, other = fields.text(name, fields.get(name)), own or given
            if text and other and text.strip() != other.strip():
                raise fields.refuse(name, "differs from the row's other system prompt. Keep one")
            given = given or text
        if given and turns[0]["role"] == "system":
            turns[0]["content"], given = own or given, ""
        return [{"role": "system", "content": given}] if given else []

    def _arguments(self, fields: Fields) -> dict[str, Any]:
        name = "chat_template_kwargs"
        arguments = dict(fields.parsed(name, fields.get(name, needed=False), dict))
        if self._others(fields, ("tools", "functions")) and (tools := messages.tools(fields)):
            arguments["tools"] = tools
        if self._others(fields, ("documents",)):
            documents = fields.items("documents")
            arguments["documents"] = [item if isinstance(item, dict) else {"text": item} for item in documents]
        return arguments

    def _exchange(self, fields: Fields) -> list[Any]:
        prompt, response = (fields.get(name) for name in self.fields)
        if isinstance(prompt, list) or as_messages(prompt) or as_messages(response):
            for name in fields.filled([*self._second_parts(), *self._unless_named("history", *REASONING)]):
                raise fields.refuse(
                    name, "has no place among the row's messages. Put it into one of them, or remove it"
                )
            return self._continuation(fields, prompt, response)
        parts = [fields.text(self.fields[0], prompt)]
        parts += [fields.text(name, fields.get(name)) for name in fields.filled(self._second_parts())]
        prompt, response = "\n\n".join(filter(None, parts)), fields.text(self.fields[1], response)
        if not (prompt and response):
            return []
        reasoning = {name: fields.get(name) for name in fields.filled(self._unless_named(*REASONING))}
        earlier = _history(fields) if fields.filled(self._unless_named("history")) else []
        return [*earlier, {"role": "user", "content": prompt}, {"role": "assistant", "content": response, **reasoning}]

    def _continuation(self, fields: Fields, prompt: Any, response: Any) -> list[Message]:
        """Either field may be a part of a conversation, and the response may repeat the prompt."""

        def turns(name: str, value: Any, role: str) -> list[Message]:
            items = value if isinstance(value, list) else as_messages(value) or [{"role": role, "content": value}]
            return messages.read(fields, name, items)

        before, after = turns(self.fields[0], prompt, "user"), turns(self.fields[1], response, "assistant")
        if before and after and before[-1]["role"] == after[0]["role"] == "assistant":
            raise fields.refuse(self.fields[0], f"ends with the start of the answer. Move that to '{self.fields[1]}'")
        asked = max((number + 1 for number, message in enumerate(after) if message["role"] == "user"), default=0)
        repeated = {(message["role"], message["content"].strip()) for message in after[:asked]}
        if before and all((message["role"], message["content"].strip()) in repeated for message in before):
            before, after = after[:asked], after[asked:]
        return [message | {"weight": 0} if message["role"] == "assistant" else message for message in before] + after


def as_messages(value: Any) -> list[Any]:
    """Empty unless the value is a message, a list of them, or such a list as a table's cell holds it."""
    if isinstance(value, str) and _JSON_MESSAGES.match(value):
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    items = value if isinstance(value, list) else [value]
    first = items[0] if items and isinstance(items[0], dict) else {}
    return items if first.keys() & {"role", "from"} and first.keys() & {"content", "value", "tool_calls"} else []


class Shapes(Protocol):
    """Tells which shape a source's rows have. This module is one."""

    def match(self, names: Collection[str], data: Data) -> Shape | None: ...

    def detect(self, row: Row, data: Data) -> Shape: ...


def match(names: Collection[str], data: Data) -> Shape | None:
    """The first shape whose fields are all among the names. What the user named is the only candidate."""
    is_named = bool(data.prompt_field or data.response_field)
    if data.text_field:
        candidates = [Shape("text", (data.text_field,))]
    else:
        pairs = [(data.prompt_field or prompt, data.response_field or response) for prompt, response in _PAIRS]
        candidates = [Shape("prompt-response", pair, is_named) for pair in pairs if plain(pair[0]) != plain(pair[1])]
        if not is_named:
            chats = [Shape("chat", (name,)) for name in ("messages", "conversations", "conversation")]
            candidates = [Shape("tokens", ("input_ids",)), *chats, *candidates, Shape("text", ("text",))]
    present = set(map(plain, names))
    return next((shape for shape in candidates if present.issuperset(map(plain, shape.fields))), None)


def detect(row: Row, data: Data) -> Shape:
    if shape := match(row.fields, data):
        return shape
    has, fields = f"Its fields are: {listed(row.fields)}.", Fields(row)
    for option in ("text_field", "prompt_field", "response_field"):
        if (name := getattr(data, option)) and plain(name) not in fields.names:
            raise InputError(f"{row.where} has no field '{name}', which data.{option} names. {has}")
    if data.response_field and as_messages(fields.get(data.response_field)):  # it holds its own prompt
        return Shape("chat", (data.response_field,), is_named=True)
    if fields.filled(_PREFERENCE):
        _refuse_other_kinds(fields, next(iter(fields.filled([prompt for prompt, _ in _PAIRS])), ""))
    raise InputError(
        f"{row.where} has no fields of a known shape, such as text, prompt and response, or messages. {has} "
        "Set data.text_field, or both data.prompt_field and data.response_field."
    )
