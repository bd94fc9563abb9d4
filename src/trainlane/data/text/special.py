"""Keeps users' text from becoming the tokens that start and end turns, as HTML's `</s>` would.

Such text is broken by a mark, so that the tokenizer does not find its token there. A copy of the tokenizer then removes
the mark, and so gives the ids of the plain characters.
"""

import copy
import dataclasses
import functools
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

from trainlane.data.text.example import Example
from trainlane.data.text.tokenizer import Tokenizer, pattern_of

MARK = "\u2e2c\u2e2d\u2e2c"  # printable, so that a template's JSON keeps it

_ESCAPED_MARK = json.dumps(MARK)[1:-1]
# Data spells these out on purpose.
_MARKUP = re.compile(r"</?(think|tools?(_call|_response)?)>")

_ROLE = re.compile(r"\W+(system|user|assistant)\W+", re.IGNORECASE)  # DeepSeek does not call these special


def with_marks_restored(text: str) -> str:
    """A template may write its JSON in ASCII."""
    return text.replace(_ESCAPED_MARK, MARK)


class SpecialTokens:
    def __init__(self, tokenizer: Tokenizer, mode: str, stops: Collection[str] = ()) -> None:
        """`mode` is `data.special_tokens`, and `stops` are the tokens at which the model's answers end."""
        self._tokenizer, self._mode, self._stops = tokenizer, mode, tuple(stops)
        template = str(tokenizer.chat_template)
        added = [
            token.content
            for token in tokenizer.added_tokens_decoder.values()
            if token.special or (_ROLE.fullmatch(token.content) and token.content in template)
        ]
        special = {token for token in (*added, *tokenizer.all_special_tokens) if not _MARKUP.fullmatch(token)}
        structural = {tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token, *stops}
        self._control = {token for token in special if mode == "text" or token in structural or token in template}
        # Only BPE is sure to build no special token from its characters.
        self.can_spell = tokenizer.is_fast and type(tokenizer.backend_tokenizer.model).__name__ == "BPE"
        self._pattern = pattern_of(token for token in special if len(token) > 1 and token.strip())
        control = pattern_of(self._control).pattern
        self._formatted = re.compile(rf"\A\s*(?:{control})|^(?:{control})$", re.MULTILINE)
        self.as_text: Counter[str] = Counter()  # rows, by token
        self.as_tokens: Counter[str] = Counter()
        self.own_ends = 0  # texts that came with their end token

    def protect(self, example: Example, *, is_templated: bool) -> Example:
        if self._mode == "tokens" or not self._spelt_in([example.text, *example.messages, example.arguments]):
            return example
        text, messages = self._without_end(example.text), list(example.messages)
        for number, message in enumerate(messages):
            if message["role"] == "assistant":
                messages[number] = message | {"content": self._without_end(message["content"])}
        opening = text or (messages[0]["content"] if messages else "")
        is_formatted = self._mode == "auto" and not is_templated and bool(self._formatted.search(opening))
        found: dict[str, bool] = {}

        def replace(match: re.Match[str]) -> str:
            token = match[0]
            found[token] = self.can_spell and token in self._control and not is_formatted
            return token[0] + MARK + token[1:] if found[token] else token

        def walk(value: Any) -> Any:
            if isinstance(value, dict):
                return {walk(key): walk(item) for key, item in value.items()}
            if isinstance(value, list):
                return list(map(walk, value))
            return self._pattern.sub(replace, value) if isinstance(value, str) else value

        # A template's own arguments may be meant as tokens.
        content = {key: walk(example.arguments[key]) for key in ("tools", "documents") if key in example.arguments}
        example = dataclasses.replace(
            example, text=walk(text), messages=walk(messages), arguments=example.arguments | content
        )
        for token, is_text in found.items():
            (self.as_text if is_text else self.as_tokens)[token] += 1
        return example

    def _spelt_in(self, values: Iterable[Any]) -> bool:
        for value in values:
            if isinstance(value, str):
                if self._pattern.search(value):
                    return True
            elif isinstance(value, dict):
                if self._spelt_in([*value, *value.values()]):
                    return True
            elif isinstance(value, list) and self._spelt_in(value):
                return True
        return False

    def _without_end(self, text: str) -> str:
        """People often append the end token themselves. One that follows another token is likelier a closing tag."""
        first = self._pattern.search(text) if self._mode == "auto" else None
        is_end = first and first[0] in (self._tokenizer.eos_token, *self._stops) and not text[first.end() :].strip()
        self.own_ends += bool(is_end)
        return text[: first.start()] if first and is_end else text

    def tokenizer_for(self, text: str) -> Tokenizer:
        return self._spelling if self.can_spell and MARK in text else self._tokenizer

    @functools.cached_property
    def _spelling(self) -> Tokenizer:
        from tokenizers import AddedToken, normalizers

        tokenizer = copy.deepcopy(self._tokenizer)
        backend = tokenizer.backend_tokenizer
        steps = [normalizers.Replace(MARK, ""), backend.normalizer]
        backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        # A token that is looked for in the normalised text would be found there again.
        backend.add_special_tokens(
            [
                AddedToken(token.content, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False, special=True)
                for token in backend.get_added_tokens_decoder().values()
                if token.normalized and token.content in self._control
            ]
        )
        return tokenizer
