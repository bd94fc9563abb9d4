"""A row's content, on its way to tokens."""

import json
import unicodedata
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest

from trainlane.data.text.messages import Message
from trainlane.data.text.sample import Document
from trainlane.errors import InputError

Span = tuple[int, int]

MAX_DEPTH = 128  # within a message or a tool; pickling and templates recurse


def _hash(value: Any) -> int:
    """Systems differ in how they store accents, spaces and line ends."""
    text = json.dumps(value, ensure_ascii=False, sort_keys=True, default=str).replace(r"\r\n", r"\n")
    return xxh3_64_intdigest(unicodedata.normalize("NFKC", text).encode(errors="surrogatepass"))


def _calls(message: Message) -> list[Any]:
    """Without their ids, which an export may give anew each time."""
    return [call["function"] for call in message.get("tool_calls", ())]


class Marked(NamedTuple):
    """The text of one training sequence, and the answers in it."""

    text: str
    spans: list[Span]


@dataclass(frozen=True)
class Example:
    """With no content, the row was empty."""

    where: str
    text: str = ""
    messages: list[Message] = field(default_factory=list)
    arguments: dict[str, Any] = field(default_factory=dict)  # for the chat template: tools, documents and its own
    tokens: Document | None = None
    labelled: bool = False  # whether the tokens came with labels
    sequences: list[Marked] = field(default_factory=list)  # the messages, once they are rendered
    is_cut: bool = False  # whether turns that lie far beyond a sample's length were left unrendered

    def ids(self) -> tuple[int, int]:
        """Hashes of what it says, and of its prompt: all before the last answer. Splits follow from them."""
        if self.tokens is not None and self.tokens.size:
            return (xxh3_64_intdigest(self.tokens[0].astype("<i8").tobytes()),) * 2
        if not self.messages:
            return (_hash(text) if (text := self.text.strip()) else 0,) * 2
        self.size()  # refuses what is too deep for JSON
        turns = [(turn["role"], turn["content"].strip(), _calls(turn)) for turn in self.messages]
        last = max((number for number, turn in enumerate(turns) if turn[0] == "assistant"), default=0)
        return _hash(turns), _hash(turns[:last] or turns)

    def size(self) -> int:
        """Roughly in characters, with those of tools and tool calls."""
        size = len(self.text) + (0 if self.tokens is None else self.tokens.size)
        size += sum(len(sequence.text) for sequence in self.sequences)
        values: list[Any] = [*self.messages, *self.arguments.values()]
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
