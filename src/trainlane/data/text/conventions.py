"""What a chat template expects of messages, and how it ends a turn. Templates declare neither, so it is tried out."""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Collection
from typing import Any

from trainlane.data.text.messages import REASONING, Message, as_json
from trainlane.data.text.template import TemplateError

Render = Callable[[list[Message], bool], str]  # the flag adds the generation prompt

THINK, END_THINK = "<think>", "</think>"

_ASKED, _ANSWERED, _NEXT, _THOUGHT = "Zq1qZ", "Zq2qZ", "Zq3qZ", "Zq4qZ"
_USER = {"role": "user", "content": _ASKED}
_ANSWER = {"role": "assistant", "content": _ANSWERED}
_FUNCTION = {"name": "probe", "arguments": {"key": _ANSWERED}}
_CALL = {**_ANSWER, "content": "", "tool_calls": [{"id": "call00001", "type": "function", "function": _FUNCTION}]}
_RESULT = {"role": "tool", "tool_call_id": "call00001", "content": _NEXT}
_INLINE = re.compile(rf"\s*{THINK}(.*?){END_THINK}(.*)", re.DOTALL)
_RESULT_TAG = "<tool_response>"
_TAGGED = re.compile(rf"\s*{_RESULT_TAG}(.*)</tool_response>\s*", re.DOTALL)
_CALL_FORMS: tuple[Callable[[dict[str, Any]], dict[str, Any]], ...] = (
    lambda call: call,
    lambda call: call | {"function": call["function"] | {"arguments": as_json(call["function"]["arguments"])}},
    lambda call: {"id": call["id"], **call["function"]},
)


class Conventions:
    def __init__(self, source: str, render: Render, tokens: re.Pattern[str], stops: Collection[str]) -> None:
        """`tokens` finds the tokenizer's added tokens, and `stops` are those at which a server ends an answer."""
        self.source, self._render, self._tokens, self._stops = source, render, tokens, stops
        self.knows_think_tags = THINK in source or END_THINK in source
        self._knows_developer = "developer" in source
        self._pieces = re.compile(rf"{tokens.pattern}|<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|.", re.DOTALL)
        self._form_of_calls = _CALL_FORMS[0]
        for takes_parts, system in itertools.product((False, True), ([], [{"role": "system", "content": "Be brief."}])):
            self._takes_parts, self._opening = takes_parts, [*system, _USER]
            if _ASKED in (text := self._try(_ANSWER)) and _ANSWERED in text:
                break
        else:
            self._takes_parts, self._opening = False, [_USER]
        self._form_of_calls = next(filter(self._writes_calls, _CALL_FORMS), _CALL_FORMS[0])

    def _try(self, *messages: Message, prompt: bool = False) -> str:
        with contextlib.suppress(TemplateError):
            return self._render(list(map(self.spelt, [*self._opening, *messages])), prompt)
        return ""

    def _writes_calls(self, form: Callable[[dict[str, Any]], dict[str, Any]]) -> bool:
        """Neither as Python prints a dict, nor as JSON inside a string."""
        self._form_of_calls = form
        text = self._try(_CALL)
        return _ANSWERED in text and "{'key'" not in text and '\\"key' not in text

    def spelt(self, message: Message) -> Message:
        """The message as this template takes it."""
        if message["role"] == "developer" and not self._knows_developer:
            message = message | {"role": "system"}
        if "reasoning_content" in message:
            message = message | dict.fromkeys(REASONING, message["reasoning_content"])
        if "tool_calls" in message:
            message = message | {"tool_calls": list(map(self._form_of_calls, message["tool_calls"]))}
        if message["role"] == "tool" and _RESULT_TAG in self.source and (bare := _TAGGED.fullmatch(message["content"])):
            message = message | {"content": bare[1].strip()}  # Hermes' data has the tags that the template adds
        if self._takes_parts:
            message = message | {"content": [{"type": "text", "text": message["content"]}]}
        return message

    @functools.cached_property
    def _inline_answer(self) -> str:
        return self._try(_ANSWER | {"content": f"{THINK}{_THOUGHT}{END_THINK}{_ANSWERED}"}).partition(_ASKED)[2]

    @property
    def hides_reasoning(self) -> bool:
        """Whether the template cuts out the reasoning that its model writes, as DeepSeek-R1's does."""
        return _ANSWERED in self._inline_answer and _THOUGHT not in self._inline_answer

    def with_reasoning_apart(self, message: Message) -> Message:
        """Reasoning in the content moves to its field, where the template would write an empty block before it."""
        inline = _INLINE.fullmatch(message["content"]) if message["role"] == "assistant" else None
        if not inline or "reasoning_content" in message or self._inline_answer.count(END_THINK) < 2:
            return message
        reasoning = {"reasoning_content": inline[1].strip()} if inline[1].strip() else {}
        return message | {"content": inline[2].lstrip(), **reasoning}

    def shared(self, first: str, second: str) -> int:
        """The length of two texts' common start, which never ends inside a word or a tag."""
        pairs = zip(self._pieces.finditer(first), self._pieces.finditer(second), strict=False)
        return sum(len(one[0]) for one, _ in itertools.takewhile(lambda pair: pair[0][0] == pair[1][0], pairs))

    def from_last_token(self, text: str) -> str:
        tokens = list(self._tokens.finditer(text))
        return text[tokens[-1].start() :] if tokens else ""

    def _after(self, answer: Message, following: Message) -> tuple[str, str]:
        """What follows an answer's text at the conversation's end, and before another message's text."""
        before_next = self._try(answer, following, prompt=True).partition(_NEXT)[0]
        return self._try(answer).partition(_ANSWERED)[2], before_next.partition(_ANSWERED)[2]

    @functools.cached_property
    def _surplus(self) -> str:
        """What the template writes after the token at which the model stops."""
        closing, between = self._after(_ANSWER, _USER | {"content": _NEXT})
        own = closing[: self.shared(closing, between)]  # Phi's template ends the whole conversation with one more
        own = own if self._tokens.search(own) else closing
        prompted = self._try(prompt=True).partition(_ASKED)[2]
        ends = list(self._tokens.finditer(own))
        if closing == prompted:  # it writes the generation prompt unasked
            ends = ends[:1]
        end = next((end for end in ends if end[0] in self._stops), ends[-1] if ends else None)
        return closing[end.end() :] if end else ""

    @functools.cached_property
    def _next_roles(self) -> tuple[str, str]:
        """GLM has no end token, and stops at the next role's. These follow an answer, and a call."""

        def next_role(closing: str, between: str) -> str:
            rest = between.removeprefix(closing)
            token = self._tokens.search(rest)
            return rest[: token.end()] if token and not rest[: token.start()].strip() else ""

        closing, between = self._after(_ANSWER, _USER | {"content": _NEXT})
        if self._tokens.search(closing):
            return "", ""
        return next_role(closing, between), next_role(*self._after(_CALL, _RESULT)) or next_role(closing, between)

    def ended(self, answer: str, after: int, *, is_call: bool) -> str | None:
        """The answer through the token that ends it, which lies beyond `after`. None if there is none."""
        if role := self._next_roles[is_call]:
            return answer + role
        ends = list(self._tokens.finditer(answer.removesuffix(self._surplus), after))
        return answer[: ends[-1].end()] if ends else None
