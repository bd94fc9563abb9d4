"""A row's content, on its way to tokens."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from trainlane.data.text.messages import Message
from trainlane.data.text.sample import Document
from trainlane.errors import InputError

Span = tuple[int, int]

MAX_DEPTH = 128  # within a message or a tool; pickling and templates recurse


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
