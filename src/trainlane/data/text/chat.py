"""Renders a conversation with a chat template, and finds the assistant's turns in the result.

Few templates mark those turns, so each is found the way generation meets it: it starts where the
prompt for that turn ends, and runs to the first special token after its text.
"""

import datetime
import re
from typing import Any

from trainlane.data.text.shapes import Example, Message
from trainlane.data.text.tokenizer import Tokenizer
from trainlane.errors import InputError

Span = tuple[int, int]

# Some templates print today's date, which would give other shards each day. This is Llama 3's own default.
_TODAY = datetime.date(2024, 7, 26)


def render(tokenizer: Tokenizer, messages: list[Message], tools: list[Any] | None = None, *, prompt: bool) -> str:
    text: str = tokenizer.apply_chat_template(
        messages, tools=tools, add_generation_prompt=prompt, tokenize=False, strftime_now=_TODAY.strftime
    )
    return text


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

    def _render(self, example: Example, count: int, *, prompt: bool = False) -> str:
        try:
            return render(self._tokenizer, example.messages[:count], example.tools, prompt=prompt)
        except Exception as error:  # a template can raise anything
            raise InputError(
                f"{example.where}: the chat template fails ({error}). Mend the row, or data.chat_template."
            ) from None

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
        text = self._render(example, turns[-1] + 1)
        spans = []
        for number in turns:
            before = self._render(example, number, prompt=True)
            through = text if number == turns[-1] else self._render(example, number + 1)
            spans.append(self._span(example, number, text, before, through))
        return text, spans

    def _span(self, example: Example, number: int, text: str, before: str, through: str) -> Span:
        message, start = example.messages[number], len(before)
        content = message["content"].strip()
        ends = list(self._special.finditer(text, start, len(through)))
        if message.get("tool_calls"):  # their text is the template's own, so only the turn's last token can tell
            ends = ends[-1:] if text.startswith(through) else []
        end = next((end for end in ends if content in text[start : end.start()]), None)
        if not text.startswith(before):
            problem = "the prompt for it is not how the whole conversation begins"
        elif content not in text[start : len(through)]:
            problem = "its text is changed or left out"
        elif end is None:
            problem = "no end token follows it, so the model would not learn to stop"
        else:
            return start, end.end()
        raise InputError(
            f"{example.where}: with this chat template, the assistant's turn (message {number + 1}) cannot be "
            f"trained on: {problem}. Set data.chat_template to one that writes each message in turn, and ends "
            "the assistant's with {{ eos_token }}."
        )
