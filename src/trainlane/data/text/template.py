"""Runs a chat template within limits. A template is a program, and may come from anyone."""

import contextlib
import datetime
import re
from collections.abc import Iterator
from typing import Any

from trainlane.data.text.messages import Message
from trainlane.data.text.special import with_marks_restored
from trainlane.data.text.tokenizer import Tokenizer
from trainlane.data.worker import cpu_limit
from trainlane.errors import InputError

MAX_MEMORY = 512 << 20
MAX_SECONDS = 2  # for one rendering, and one more for each thousand messages
MAX_ADDED = 1 << 20  # characters, beyond `_GROWTH` times the conversation's own
_GROWTH = 8  # markers and indented JSON

# Some templates print today's date, which would give other shards each day. This is Llama 3's own default.
_TODAY = datetime.date(2024, 7, 26)
_DIRECTIVES = [f"%{code}" for code in (*"aAbBcdDeFHIjmMpRSTuwxXyYzZ", "-d", "-m", "-H", "-I")]
# transformers passes no function to a template, so a macro takes the place of its own.
_FIXED_DATE = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f".replace('{directive}', '{_TODAY.strftime(directive)}')" for directive in _DIRECTIVES)
    + " }}{% endmacro %}\n"
)
_FIX = "Fix the template, or set data.chat_template to another."


class TemplateError(InputError):
    """The template raised an error, or cannot write a turn so that it can be trained on."""


def reads(source: str, argument: str) -> bool:
    return bool(re.search(rf"\b{re.escape(argument)}\b", source))


def render(
    tokenizer: Tokenizer, where: str, messages: list[Message], arguments: dict[str, Any], *, prompt: bool
) -> str:
    """Call it in a `Worker` only, since running out of time ends the process."""
    options = {**arguments, "add_generation_prompt": prompt, "tokenize": False}
    source = tokenizer.get_chat_template(None, arguments.get("tools"))
    if "strftime_now" in source:
        options["chat_template"] = _FIXED_DATE + source
    try:
        with cpu_limit(MAX_SECONDS + len(messages) / 1000):
            text: str = tokenizer.apply_chat_template(messages, **options)
    except MemoryError:
        raise
    except Exception as error:  # a template can raise anything
        raise TemplateError(
            f"{where}: the chat template fails ({error!s:.500}). Fix the row, or data.chat_template."
        ) from None
    if len(text) > MAX_ADDED and len(text) > MAX_ADDED + _GROWTH * len(str([messages, arguments])):
        raise InputError(
            f"{where}: the chat template writes {len(text):,} characters. The limit is {MAX_ADDED:,} more than "
            f"{_GROWTH} times the conversation's own. {_FIX}"
        )
    return with_marks_restored(text)


@contextlib.contextmanager
def limits_explained(where: str) -> Iterator[None]:
    """Around the wait for a worker that renders."""
    try:
        yield
    except TimeoutError:
        raise InputError(
            f"{where}: the chat template does not finish within its limit of {MAX_SECONDS} seconds, and one more for "
            f"each 1,000 messages. Look for a loop in it. {_FIX}"
        ) from None
    except MemoryError:
        raise InputError(
            f"{where}: the chat template needs more than its limit of {MAX_MEMORY >> 20} MiB of memory. {_FIX}"
        ) from None
