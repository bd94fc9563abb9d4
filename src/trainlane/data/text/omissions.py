"""Finds what a chat template leaves out, since templates drop what they do not know without a word.

Looking for a row's own words would miss much: "ok" is in most texts, and templates escape others. So a conversation is
rendered once more, with a numbered placeholder for each text. That holds for all conversations of the same outline.
"""

import contextlib
import dataclasses
import math
import re
from typing import Any

from trainlane.data.text.conversation import Conversation
from trainlane.data.text.messages import Message
from trainlane.data.text.template import TemplateError, reads
from trainlane.data.text.turn import FIXES, Renderer

_PLACEHOLDER = re.compile(r"Zq(\d+)pZ")
_KNOWN_FIELDS = {"role", "content", "reasoning_content", "tool_calls", "tool_call_id", "weight"}
_ROLE_FIXES = {
    "system": "Put it into the first user message, or set data.chat_template to one that writes it",
    "tool": "Choose a model that calls tools, or set data.chat_template to one that writes their results",
}


def outline(messages: list[Message], arguments: dict[str, Any]) -> int:
    """Equal for conversations that differ only in their texts."""
    own = [(key, bool(value) if key in ("tools", "documents") else repr(value)) for key, value in arguments.items()]
    turns = [(m["role"], not m["content"], len(m.get("tool_calls", ())), *m) for m in messages]
    return hash((*own, *turns))


class _Placeholders:
    def __init__(self) -> None:
        self.places: list[tuple[int, str]] = []  # the message and its part, by the placeholder's number

    def new(self, number: int, part: str) -> str:
        self.places.append((number, part))
        return f"Zq{len(self.places) - 1}pZ"

    def message(self, number: int, message: Message) -> Message:
        message = message | {"content": message["content"] and self.new(number, "text")}
        if "reasoning_content" in message:
            message["reasoning_content"] = self.new(number, "reasoning")
        if "tool_calls" in message:
            message["tool_calls"] = [
                call | {"function": call["function"] | {"arguments": {"key": self.new(number, "tool calls")}}}
                for call in message["tool_calls"]
            ]
        return message


def check(renderer: Renderer, messages: list[Message], turns: list[int]) -> list[str]:
    """Refuses a conversation that loses any of its content. Returns warnings about lesser things."""
    placeholders, arguments = _Placeholders(), renderer.arguments
    messages = [placeholders.message(number, message) for number, message in enumerate(messages[: turns[-1] + 1])]
    if documents := arguments.get("documents"):
        document = dict.fromkeys(documents[0], placeholders.new(-1, "documents"))
        renderer = dataclasses.replace(renderer, arguments=arguments | {"documents": [document]})
    sequences, _ = Conversation(renderer, messages, turns, math.inf).sequences()
    written = {int(found) for text, _ in sequences for found in _PLACEHOLDER.findall(text)}
    answers = (text[start:end] for text, spans in sequences for start, end in spans)
    trained, wanted = {int(found) for answer in answers for found in _PLACEHOLDER.findall(answer)}, set(turns)
    for index, (number, part) in enumerate(placeholders.places):
        # In service, too, a model does not see its earlier reasoning.
        if index in trained or (number not in wanted and (index in written or part == "reasoning")):
            continue
        if part == "documents":
            raise TemplateError(
                f"{renderer.where}: {renderer.name} leaves out the row's documents. "
                "Put them into a message, or set data.chat_template to one that writes them."
            )
        fix = _ROLE_FIXES.get(messages[number]["role"], FIXES[part])
        raise renderer.refusal(messages[: number + 1], f"leaves out its {part}", fix)
    return _warnings(renderer, messages[: turns[0]], messages)


def _warnings(renderer: Renderer, prompt: list[Message], messages: list[Message]) -> list[str]:
    lines, arguments, source = [], renderer.arguments, renderer.conventions.source
    if arguments.get("tools"):
        without = dataclasses.replace(renderer, arguments=arguments | {"tools": None})
        with contextlib.suppress(TemplateError):
            if without.render(prompt, prompt=True) == renderer.render(prompt, prompt=True):
                lines.append(f"{renderer.name} does not write the rows' tools; describe them in the system prompt")
    lines += [
        f"{renderer.name} does not read the argument {key}"
        for key in arguments
        if key != "tools" and not reads(source, key)
    ]
    fields = {key for message in messages if message["role"] != "tool" for key in message} - _KNOWN_FIELDS
    for key in fields:
        bare = [{name: m[name] for name in m if name != key or m["role"] == "tool"} for m in messages]
        with contextlib.suppress(TemplateError):
            if renderer.render(bare, prompt=False) == renderer.render(messages, prompt=False):
                lines.append(f"{renderer.name} does not read the messages' field {key}")
    return lines
