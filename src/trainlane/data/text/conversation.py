"""Joins a conversation's turns into as few sequences as its template allows.

A turn lies in a later turn's sequence if that begins with the turn's own prompt and answer. Where the template
rewrites earlier turns, it does not, and the turn has a sequence of its own.

Rendering every turn's whole prompt would take quadratic time. So a late turn is rendered in an excerpt that starts at
the turn before. What the excerpt gains between the two prompts must be what the last prompt has there.
"""

import contextlib
import dataclasses
import functools
import itertools
import re

from trainlane.data.text.example import Marked, Span
from trainlane.data.text.messages import Message
from trainlane.data.text.template import TemplateError
from trainlane.data.text.turn import Renderer
from trainlane.errors import InputError

MAX_WITHOUT_EXCERPTS = 1000  # messages

_EARLY = 16  # messages, whose whole prompts cost no more than excerpts
_SPARE_RENDERINGS = 16  # turns of a longer conversation whose excerpts may fail
_CONTEXT_CHARACTERS = 1 << 15  # of each end of a message that many excerpts repeat
_NUMBER = re.compile(r"[0-9]+")


def trained_turns(messages: list[Message]) -> list[int]:
    return [
        number
        for number, message in enumerate(messages)
        if message["role"] == "assistant"
        and number > 0  # an opening greeting answers no prompt
        and message.get("weight") != 0
        and any(map(message.get, ("content", "tool_calls", "function_calls", "reasoning_content")))
    ]


def _shortened(message: Message) -> Message:
    content = message["content"]
    if len(content) <= 2 * _CONTEXT_CHARACTERS:
        return message
    return message | {"content": content[:_CONTEXT_CHARACTERS] + content[-_CONTEXT_CHARACTERS:]}


def _match(text: str, start: int, part: str) -> int | None:
    """Where `part` ends if `text` has it at `start`. Numbers may differ, as some templates count turns or calls."""
    if text.startswith(part, start):
        return start + len(part)
    *pieces, last = _NUMBER.split(part)
    for piece in pieces:
        if not (text.startswith(piece, start) and (number := _NUMBER.match(text, start + len(piece)))):
            return None
        start = number.end()
    return start + len(last) if last and text.startswith(last, start) else None


class Conversation:
    def __init__(self, renderer: Renderer, messages: list[Message], turns: list[int], longest: float) -> None:
        """A prompt of more than `longest` characters gets no sequence of its own, and nor do later ones."""
        self._renderer, self._messages, self._turns, self._longest = renderer, messages, turns, longest
        self._spare = _SPARE_RENDERINGS
        if len(messages) > MAX_WITHOUT_EXCERPTS:  # a template that loops is given less time for a few messages
            renderer.render(messages[: turns[0]], prompt=True)
        self._prompt, self._answer = renderer.turn(messages[: turns[-1] + 1])

    def sequences(self, *, by_excerpts: bool = True) -> tuple[list[Marked], list[int]]:
        """The sequences, and the turns that they hold."""
        spans: list[Span] = []  # in the last turn's sequence
        apart: list[Marked] = []
        previous: tuple[int, int] | None = None  # the turn before and its start, if that is in the last prompt
        for done, number in enumerate(self._turns[:-1]):
            span = self._from_excerpt(*previous, number) if previous and by_excerpts and number >= _EARLY else None
            if span is None:
                prompt, answer = self._from_whole(number)
                span, text = (len(prompt), len(prompt) + len(answer)), prompt + answer
                if not self._prompt.startswith(text):
                    if len(prompt) > self._longest:
                        return apart + self._up_to(spans), self._turns[:done]
                    earlier = apart.pop().spans if apart and prompt.startswith(apart[-1].text) else []
                    apart.append(Marked(text, [*earlier, span]))
                    previous = None
                    continue
            spans.append(span)
            previous = number, span[0]
        last = len(self._prompt), len(self._prompt) + len(self._answer)
        # Each excerpt is placed after the one before, so the last turn's whole prompt checks them all.
        if by_excerpts and previous and previous[0] >= _EARLY:
            placed = self._from_excerpt(*previous, self._turns[-1])
            if placed != last:
                return self.sequences(by_excerpts=False)
        return [*apart, Marked(self._prompt + self._answer, [*spans, last])], self._turns

    def _up_to(self, spans: list[Span]) -> list[Marked]:
        return [Marked(self._prompt[: spans[-1][1]], spans)] if spans else []

    def _from_whole(self, number: int) -> tuple[str, str]:
        self._spare -= number >= _EARLY
        if self._spare < 0 and len(self._messages) > MAX_WITHOUT_EXCERPTS:
            raise InputError(
                f"{self._renderer.where} has {len(self._messages):,} messages. The limit is "
                f"{MAX_WITHOUT_EXCERPTS:,} with this chat template, as how it writes a turn depends on other turns. "
                "Split the conversation, or set data.chat_template."
            )
        return self._renderer.turn(self._messages[: number + 1])

    @functools.cached_property
    def _excerpts(self) -> tuple[Renderer, list[Message], list[int], str]:
        """What all excerpts need: their renderer, the system prompt, each message's last question, the whole text."""
        renderer, messages = self._renderer, self._messages
        tools = {"tools": renderer.arguments["tools"][:1]} if renderer.arguments.get("tools") else {}
        opening = itertools.takewhile(lambda message: message["role"] in ("system", "developer"), messages[:2])
        asked = (number if message["role"] == "user" else -1 for number, message in enumerate(messages))
        return (
            dataclasses.replace(renderer, arguments=renderer.arguments | tools),
            list(map(_shortened, opening)),
            list(itertools.accumulate(asked, max)),
            self._prompt + self._answer,
        )

    def _from_excerpt(self, previous: int, previous_start: int, number: int) -> Span | None:
        """None where the excerpt does not settle it."""
        renderer, system, last_user, text = self._excerpts
        messages, asked = self._messages, last_user[previous]
        context = [*system, _shortened(messages[asked])] if asked >= 0 else system
        with contextlib.suppress(TemplateError):  # the whole prompt will show whether the row is at fault
            anchor = renderer.render(context, prompt=True)
            prompt, answer = renderer.turn(context + messages[previous : number + 1])
            start = _match(text, previous_start, prompt[len(anchor) :]) if prompt.startswith(anchor) else None
            if start is not None and (end := _match(text, start, answer)):
                return start, end
        return None
