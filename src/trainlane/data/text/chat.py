"""Renders conversations in a worker, which holds their chat template to its limits."""

import dataclasses
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from trainlane.data.text import omissions, template
from trainlane.data.text.conventions import Conventions
from trainlane.data.text.conversation import Conversation, trained_turns
from trainlane.data.text.example import Example, Marked
from trainlane.data.text.fields import is_broken
from trainlane.data.text.tokenizer import Tokenizer, added_tokens
from trainlane.data.text.turn import Renderer
from trainlane.data.worker import Worker
from trainlane.errors import InputError
from trainlane.settings.sections.data import Data

_CHARACTERS_PER_TOKEN = 16  # four times what prose has, so a prompt beyond this fits no sample
_OUTLINES = 100_000  # that are remembered as checked
# These are apply_chat_template's own, and would never reach the template.
_RESERVED = ("messages", "conversation", "chat_template", "add_generation_prompt", "continue_final_message", "tokenize")


class _Rendered(NamedTuple):
    sequences: list[Marked]
    is_cut: bool = False
    warnings: Collection[str] = ()


class Chat:
    def __init__(self, tokenizer: Tokenizer, data: Data, stops: Collection[str] = ()) -> None:
        if not tokenizer.chat_template:
            raise InputError(
                "The data holds conversations, but the model's tokenizer has no chat template. "
                "Set data.chat_template, or choose the model's instruction-tuned variant."
            )
        self._tokenizer, self._data, self._tokens = tokenizer, data, added_tokens(tokenizer)
        self._stops = {tokenizer.eos_token, *stops}
        self._name = "the template in data.chat_template" if data.chat_template else "the model's chat template"
        self._conventions: dict[bool, Conventions] = {}
        self._checked: set[int] = set()
        self.warnings: set[str] = set()
        for key in data.chat_template_kwargs:
            if not template.reads(str(tokenizer.chat_template), key):
                raise InputError(f"data.chat_template_kwargs has '{key}', which {self._name} does not read. Remove it.")

    def _renderer(self, where: str, own: dict[str, Any]) -> Renderer:
        arguments = self._data.chat_template_kwargs | own
        for key in arguments.keys() & _RESERVED:
            raise InputError(f"{where}: '{key}' cannot be set in chat_template_kwargs. Remove it.")
        has_tools = bool(arguments.get("tools"))  # a tokenizer may have a second template for these
        if has_tools not in self._conventions:
            self._conventions[has_tools] = Conventions(
                self._source(arguments.get("tools")),
                lambda messages, prompt: template.render(self._tokenizer, where, messages, arguments, prompt=prompt),
                self._tokens,
                self._stops,
            )
        return Renderer(self._tokenizer, self._conventions[has_tools], self._name, where, arguments)

    def _source(self, tools: Any) -> str:
        try:
            return str(self._tokenizer.get_chat_template(None, tools))
        except ValueError as error:
            raise InputError(f"The model's chat template cannot be chosen ({error}). Set data.chat_template.") from None

    def _render(self, example: Example) -> _Rendered:
        turns = trained_turns(example.messages)
        if not turns:
            return _Rendered([])
        renderer = self._renderer(example.where, example.arguments)
        messages = list(map(renderer.conventions.with_reasoning_apart, example.messages))
        longest = _CHARACTERS_PER_TOKEN * self._data.max_seq_length
        sequences, kept = Conversation(renderer, messages, turns, longest).sequences()
        if any(is_broken(sequence.text) for sequence in sequences):
            raise InputError(f"{example.where} holds half of a Unicode surrogate pair. Fix or remove that row.")
        outline = omissions.outline(messages, renderer.arguments) + len(kept)
        if not kept or outline in self._checked:
            return _Rendered(sequences, kept != turns)
        if len(self._checked) < _OUTLINES:
            self._checked.add(outline)
        return _Rendered(sequences, kept != turns, omissions.check(renderer, messages, kept))

    def rendered(self, batches: Iterable[list[Example]]) -> Iterator[Example]:
        """Each example with its sequences."""
        with Worker(self._render, template.MAX_MEMORY) as worker:
            for batch in batches:
                results = worker.map(batch)
                for example in batch:
                    with template.limits_explained(example.where):
                        result = next(results)
                    self.warnings.update(result.warnings)
                    yield dataclasses.replace(example, sequences=result.sequences, is_cut=result.is_cut)

    def prompt(self, example: Example) -> str:
        """The messages, up to where the assistant's answer starts."""

        def render(example: Example) -> str:
            return self._renderer(example.where, example.arguments).render(example.messages, prompt=True)

        with Worker(render, template.MAX_MEMORY) as worker, template.limits_explained(example.where):
            return next(worker.map([example]))
