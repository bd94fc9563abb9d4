"""From examples to token ids and labels."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from trainlane.data.text.answers import Answers, Tokenised
from trainlane.data.text.chat import Chat
from trainlane.data.text.example import Example, Marked, Span
from trainlane.data.text.sample import IGNORED, Document, ShapeName, TextDetails
from trainlane.data.text.special import SpecialTokens
from trainlane.data.text.tokenizer import Tokenizer
from trainlane.data.text.windows import Ids, Text, token_ids
from trainlane.errors import InputError
from trainlane.settings.sections.data import Data

Result = TypeVar("Result")


def start_ids(tokenizer: Tokenizer) -> list[int]:
    """What the tokenizer itself puts before a text."""
    whole: list[int] = tokenizer.encode("a")
    return whole[: whole.index(tokenizer.encode("a", add_special_tokens=False)[0])]


def encode_prompt(tokenizer: Tokenizer, prompt: str, details: TextDetails) -> list[int]:
    """The ids that a training row had before its response. Plain text is simply continued."""
    special = SpecialTokens(tokenizer, details.special_tokens, tokenizer.convert_ids_to_tokens(details.stop_ids))
    asked = Example("The prompt", messages=[{"role": "user", "content": prompt}])
    asked = special.protect(asked, is_templated=details.chat)
    if details.chat:
        start, text = [], Chat(tokenizer, Data(chat_template_kwargs=details.chat_template_kwargs)).prompt(asked)
    else:
        start, text = start_ids(tokenizer), asked.messages[0]["content"] + "\n" * (details.shape == "prompt-response")
    ids: list[int] = token_ids(special.tokenizer_for(text), [Text(asked.where, text)])[0].tolist()
    return ids if ids[: len(start)] == start else start + ids


def _document(ids: Ids | Sequence[int], spans: Sequence[Sequence[int]]) -> Document:
    document = np.full((2, len(ids)), IGNORED, np.int32)
    document[0] = ids
    for start, end in spans:
        document[1, start:end] = document[0, start:end]
    return document


class Encoder:
    def __init__(self, tokenizer: Tokenizer, shape: ShapeName, data: Data, stops: Collection[str]) -> None:
        """`stops` are the tokens at which the base model ends its answers."""
        self._shape, self._length = shape, data.max_seq_length
        is_chat = shape == "chat" or (shape == "prompt-response" and bool(tokenizer.chat_template))
        self.chat = Chat(tokenizer, data, stops) if is_chat else None
        self.special = SpecialTokens(tokenizer, data.special_tokens, stops)
        self._answers: dict[int, Answers] = {}
        self._vocabulary = len(tokenizer)
        self.start, self._end = start_ids(tokenizer), tokenizer.eos_token_id
        if self._end is None and not is_chat and shape != "tokens":
            raise InputError("The model's tokenizer has no end token. Set eos_token in its tokenizer_config.json.")
        if data.chat_template_kwargs and not is_chat:
            raise InputError("data.chat_template_kwargs does not apply, as no chat template is used. Remove it.")

    def rendered(self, batches: Iterable[list[Example]]) -> Iterator[Example]:
        """The examples, with any messages written out as the sequences that are tokenised."""
        is_templated = self.chat is not None
        protected = ([self.special.protect(row, is_templated=is_templated) for row in batch] for batch in batches)
        if self.chat:
            return self.chat.rendered(protected)
        return map(self._plain, itertools.chain.from_iterable(protected))

    def __call__(self, examples: Sequence[Example]) -> list[list[Document]]:
        """Each rendered example's documents, of any length. The tokenizer works on the batch in parallel."""
        if self._shape == "tokens":
            return [self._checked(example) for example in examples]
        if self._shape == "text":
            texts = self._each(token_ids, [Text(example.where, example.text) for example in examples])
            return [[self._framed(ids, [(0, len(ids))])] if len(ids) else [] for ids in texts]
        marked = [Text(example.where, *sequence) for example in examples for sequence in example.sequences]
        found, frame = self._each(self._tokenised, marked), _document if self.chat else self._framed
        return [
            [frame(*sequence) for group in itertools.islice(found, len(example.sequences)) for sequence in group]
            for example in examples
        ]

    def _each(self, tokenise: Callable[[Tokenizer, list[Text]], list[Result]], texts: list[Text]) -> Iterator[Result]:
        """Texts that spell a special token go through a tokenizer of their own."""
        chosen = [self.special.tokenizer_for(text.text) for text in texts]
        results = {
            key: iter(tokenise(tokenizer, list(itertools.compress(texts, (one is tokenizer for one in chosen)))))
            for key, tokenizer in {id(tokenizer): tokenizer for tokenizer in chosen}.items()
        }
        return (next(results[id(tokenizer)]) for tokenizer in chosen)

    def _tokenised(self, tokenizer: Tokenizer, texts: list[Text]) -> list[list[Tokenised]]:
        if id(tokenizer) not in self._answers:
            self._answers[id(tokenizer)] = Answers(tokenizer, self._length)
        return self._answers[id(tokenizer)](texts)

    def _checked(self, example: Example) -> list[Document]:
        if example.tokens is None:
            return []
        ids, labels = example.tokens
        values = np.concatenate([ids, labels[labels != IGNORED]])
        if len(wrong := values[(values < 0) | (values >= self._vocabulary)]):
            raise InputError(
                f"{example.where} has the token id {wrong[0]}, but the model's run from 0 to {self._vocabulary - 1}. "
                "Tokenise the data with this model's tokenizer."
            )
        return [example.tokens]

    def _framed(self, ids: Ids, spans: list[Span]) -> Document:
        start = [] if ids[: len(self.start)].tolist() == self.start else self.start
        end = [] if ids[-1] == self._end else [self._end]
        ids = np.concatenate([np.array(start, np.int32), ids, np.array(end, np.int32)])
        moved = [(first + len(start), last + len(start)) for first, last in spans]
        return _document(ids, [*moved, (len(ids) - len(end), len(ids))])

    @staticmethod
    def _plain(example: Example) -> Example:
        if not example.messages:
            return example
        turns = [message for message in example.messages if message["role"] != "system"]
        has_more = example.arguments or any(message.keys() & {"tool_calls", "reasoning_content"} for message in turns)
        if has_more or [message["role"] for message in turns] != ["user", "assistant"]:
            raise InputError(
                f"{example.where} holds more than a prompt and a response, such as earlier turns, reasoning or tools. "
                "That needs a template, and the model has none. Set data.chat_template."
            )
        *before, response = (message["content"] for message in example.messages)
        prompt = "\n\n".join(before) + "\n"
        is_trained = response and turns[-1].get("weight") != 0
        sequence = Marked(prompt + response, [(len(prompt), len(prompt) + len(response))])
        return dataclasses.replace(example, sequences=[sequence] if is_trained else [])
