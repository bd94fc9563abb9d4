"""Renders a conversation with a chat template, and finds the assistant's turns in the result.

Few templates mark those turns, so each is found the way generation meets it: it starts where the
prompt for that turn ends, and runs to the first special token after its text.

Rendering every turn's whole prompt would take quadratic time. So a late turn is rendered in an excerpt that starts at
the turn before. What the excerpt gains between the two prompts must be what the whole text has there.
"""

import contextlib
import dataclasses
import itertools
import re
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from trainlane.data.text import template
from trainlane.data.text.shapes import Example, Message, Span
from trainlane.data.text.tokenizer import Tokenizer
from trainlane.data.worker import Worker
from trainlane.errors import InputError

MAX_WITHOUT_EXCERPTS = 1000  # messages

_EARLY = 16  # messages, whose whole prompts cost no more than excerpts
_SPARE_RENDERINGS = 16  # turns of a longer conversation whose excerpts may fail
_CONTEXT_CHARACTERS = 1 << 15  # of each end of a message that many excerpts repeat
_NUMBER = re.compile(r"[0-9]+")


class _Place(NamedTuple):
    """Where a turn lies in the whole text."""

    start: int  # the length of its prompt
    limit: int  # the length of the conversation up to and with it
    is_kept: bool  # whether later messages leave its text as it was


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


class _Conversation:
    def __init__(self, tokenizer: Tokenizer, special: re.Pattern[str], example: Example, turns: list[int]) -> None:
        self._tokenizer, self._special, self._example, self._turns = tokenizer, special, example, turns
        messages = example.messages
        opening = itertools.takewhile(lambda message: message["role"] in ("system", "developer"), messages[:2])
        self._system = list(map(_shortened, opening))
        asked = (number if message["role"] == "user" else -1 for number, message in enumerate(messages))
        self._last_user = list(itertools.accumulate(asked, max))
        self._spare = _SPARE_RENDERINGS
        if len(messages) > MAX_WITHOUT_EXCERPTS:  # a template that loops is given less time for a few messages
            self._render(messages[: turns[0]], prompt=True)
        self.text = self._render(messages[: turns[-1] + 1])

    def _render(self, messages: list[Message], *, prompt: bool = False, is_excerpt: bool = False) -> str:
        tools = self._example.tools
        tools = tools[:1] if tools and is_excerpt else tools
        return template.render(self._tokenizer, self._example.where, messages, tools, prompt=prompt)

    def spans(self) -> list[Span]:
        spans = self._spans(by_excerpts=True)
        # Each excerpt is placed after the one before, so the last turn's whole prompt checks them all.
        if self._turns[-1] >= _EARLY and spans[-1] != self._from_whole(self._turns[-1]):
            return self._spans(by_excerpts=False)
        return spans

    def _spans(self, *, by_excerpts: bool) -> list[Span]:
        spans = [self._from_whole(self._turns[0])]
        for previous, number in itertools.pairwise(self._turns):
            span = None
            if number >= _EARLY:
                span = self._from_excerpt(previous, spans[-1][0], number) if by_excerpts else None
                self._spare -= span is None
                if self._spare < 0 and len(self._example.messages) > MAX_WITHOUT_EXCERPTS:
                    raise InputError(
                        f"{self._example.where} has {len(self._example.messages):,} messages. The limit is "
                        f"{MAX_WITHOUT_EXCERPTS:,} with this chat template, as how it writes a turn depends on turns "
                        "long before. Split the conversation, or set data.chat_template."
                    )
            spans.append(span or self._from_whole(number))
        return spans

    def _from_excerpt(self, previous: int, previous_start: int, number: int) -> Span | None:
        """None where the excerpt does not settle it."""
        messages, asked = self._example.messages, self._last_user[previous]
        context = [*self._system, _shortened(messages[asked])] if asked >= 0 else self._system
        with contextlib.suppress(InputError):  # the whole prompt will show whether the row is at fault
            anchor = self._render(context, prompt=True, is_excerpt=True)
            before = self._render(context + messages[previous:number], prompt=True, is_excerpt=True)
            through = self._render(context + messages[previous : number + 1], is_excerpt=True)
            start = _match(self.text, previous_start, before[len(anchor) :]) if before.startswith(anchor) else None
            if start is not None:
                end = _match(self.text, start, through[len(before) :]) if through.startswith(before) else None
                return self._span(number, _Place(start, end or start + len(through) - len(before), end is not None))
        return None

    def _from_whole(self, number: int) -> Span:
        before = self._render(self._example.messages[:number], prompt=True)
        through = self.text if number == self._turns[-1] else self._render(self._example.messages[: number + 1])
        if not self.text.startswith(before):
            raise self._refusal(number, "the prompt for it is not how the whole conversation begins")
        return self._span(number, _Place(len(before), len(through), self.text.startswith(through)))

    def _span(self, number: int, place: _Place) -> Span:
        message = self._example.messages[number]
        content = message["content"].strip()
        found = self.text[place.start : place.limit].find(content)
        if found < 0:
            raise self._refusal(number, "its text is changed or left out")
        ends: Iterable[re.Match[str]] = self._special.finditer(self.text, place.start, place.limit)
        if message.get("tool_calls"):  # their text is the template's own, so only the turn's last token can tell
            ends = deque(ends, maxlen=1) if place.is_kept else []
        for end in ends:
            if end.start() >= place.start + found + len(content):
                return place.start, end.end()
        raise self._refusal(number, "no end token follows it, so the model would not learn to stop")

    def _refusal(self, number: int, problem: str) -> InputError:
        return InputError(
            f"{self._example.where}: with this chat template, the assistant's turn (message {number + 1}) cannot be "
            f"trained on: {problem}. Set data.chat_template to one that writes each message in turn, and ends "
            "the assistant's with {{ eos_token }}."
        )


class Turns:
    def __init__(self, tokenizer: Tokenizer) -> None:
        if not tokenizer.chat_template:
            raise InputError(
                "The data holds conversations, but the model's tokenizer has no chat template. "
                "Set data.chat_template, or choose the model's instruction-tuned variant."
            )
        self._tokenizer = tokenizer
        added = (token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
        special = sorted({*added, *tokenizer.all_special_tokens}, key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, special)) or "(?!)")

    def find(self, example: Example) -> tuple[str, list[Span]]:
        """The conversation's text, and the parts of it to train on."""
        turns = [
            number
            for number, message in enumerate(example.messages)
            if message["role"] == "assistant"
            and number > 0  # an opening greeting answers no prompt
            and message.get("weight") != 0
            and (message["content"] or message.get("tool_calls"))
        ]
        if not turns:
            return "", []
        conversation = _Conversation(self._tokenizer, self._special, example, turns)
        return conversation.text, conversation.spans()

    def rendered(self, batches: Iterable[list[Example]]) -> Iterator[Example]:
        """Each example with its text and spans, found in a worker that holds the template to its limits."""
        with Worker(self.find, template.MAX_MEMORY) as worker:
            for batch in batches:
                results = worker.map(batch)
                for example in batch:
                    with template.limits_explained(example.where):
                        text, spans = next(results)
                    yield dataclasses.replace(example, text=text, spans=spans)
