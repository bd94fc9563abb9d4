"""From examples to token ids and labels."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from trainlane.data.text.chat import Turns
from trainlane.data.text.sample import IGNORED, Document, ShapeName, TextDetails
from trainlane.data.text.shapes import Example, Span
from trainlane.data.text.template import render_prompt
from trainlane.data.text.tokenizer import Tokenizer
from trainlane.data.text.windows import Ids, Text, token_ids, token_spans
from trainlane.errors import InputError


def _start_ids(tokenizer: Tokenizer) -> list[int]:
    """What the tokenizer itself puts before a text."""
    whole: list[int] = tokenizer.encode("a")
    return whole[: whole.index(tokenizer.encode("a", add_special_tokens=False)[0])]


def encode_prompt(tokenizer: Tokenizer, prompt: str, details: TextDetails) -> list[int]:
    """The ids that a training row had before its response. Plain text is simply continued."""
    if details.chat:
        start, text = [], render_prompt(tokenizer, prompt)
    else:
        start, text = _start_ids(tokenizer), f"{prompt}\n" if details.shape == "prompt-response" else prompt
    ids: list[int] = token_ids(tokenizer, [Text("The prompt", text)])[0].tolist()
    return start + ids


def _document(ids: Ids | Sequence[int], spans: Sequence[Sequence[int]]) -> Document:
    document = np.full((2, len(ids)), IGNORED, np.int32)
    document[0] = ids
    for start, end in spans:
        document[1, start:end] = document[0, start:end]
    return document


class Encoder:
    def __init__(self, tokenizer: Tokenizer, shape: ShapeName) -> None:
        self._tokenizer, self._shape = tokenizer, shape
        self.chat = shape == "chat" or (shape == "prompt-response" and bool(tokenizer.chat_template))
        self._turns = Turns(tokenizer) if self.chat else None
        self._vocabulary = len(tokenizer)
        self._start, self._end = _start_ids(tokenizer), tokenizer.eos_token_id
        if self._end is None and not self.chat and shape != "tokens":
            raise InputError("The model's tokenizer has no end token. Set eos_token in its tokenizer_config.json.")

    def rendered(self, batches: Iterable[list[Example]]) -> Iterator[Example]:
        """The examples, with any messages written out as the text that is tokenised."""
        if self._turns:
            return self._turns.rendered(batches)
        return map(self._plain, itertools.chain.from_iterable(batches))

    def __call__(self, examples: Sequence[Example]) -> list[Document]:
        """One document of any length for each rendered example. The tokenizer works on the batch in parallel."""
        if self._shape == "tokens":
            return [self._checked(example) for example in examples]
        if self._shape == "text":
            texts = token_ids(self._tokenizer, [Text(example.where, example.text) for example in examples])
            return [self._framed(ids, [(0, len(ids))]) for ids in texts]
        return list(itertools.starmap(_document if self._turns else self._framed, self._marked(examples)))

    def _checked(self, example: Example) -> Document:
        if example.tokens is None:
            return _document([], [])
        ids, labels = example.tokens
        values = np.concatenate([ids, labels[labels != IGNORED]])
        if len(wrong := values[(values < 0) | (values >= self._vocabulary)]):
            raise InputError(
                f"{example.where} has the token id {wrong[0]}, but the model's run from 0 to {self._vocabulary - 1}. "
                "Tokenise the data with this model's tokenizer."
            )
        return example.tokens

    def _framed(self, ids: Ids, spans: list[Span]) -> Document:
        if not len(ids):
            return _document([], [])
        ended = ids[-1] == self._end  # people often append the end token themselves
        started = ids[: len(self._start)].tolist() == self._start and self._shape == "text"
        start, end = [] if started else self._start, [] if ended else [self._end]
        ids = np.concatenate([np.array(start, np.int32), ids, np.array(end, np.int32)])
        moved = [(first + len(start), last + len(start)) for first, last in spans]
        return _document(ids, [*moved, (len(ids) - len(end), len(ids))])

    @staticmethod
    def _plain(example: Example) -> Example:
        if not example.messages:
            return example
        if [message["role"] for message in example.messages if message["role"] != "system"] != ["user", "assistant"]:
            raise InputError(f"{example.where} is a conversation, which needs a template. Set data.chat_template.")
        *before, response = (message["content"] for message in example.messages)
        prompt = "\n\n".join(before) + "\n"
        return dataclasses.replace(example, text=prompt + response, spans=[(len(prompt), len(prompt) + len(response))])

    def _marked(self, examples: Sequence[Example]) -> list[tuple[Ids, list[Span]]]:
        """Each text's ids, and its spans counted in tokens."""
        if not self._tokenizer.is_fast:  # it gives no offsets
            return [self._piecewise(example) for example in examples]
        texts = [Text(e.where, e.text[: e.spans[-1][1]] if e.spans else "", e.spans) for e in examples]
        prompts = [Text(e.where, e.text[: e.spans[0][0]] if e.spans else "") for e in examples]
        marked = []
        for example, (ids, spans), prompt in zip(
            examples, token_spans(self._tokenizer, texts), token_ids(self._tokenizer, prompts), strict=True
        ):
            # A token that straddles the prompt's end could never follow that prompt in generation.
            if spans and np.array_equal(ids[: len(prompt)], prompt):
                marked.append((ids, [(len(prompt), spans[0][1]), *spans[1:]]))
            else:
                marked.append(self._piecewise(example))
        return marked

    def _piecewise(self, example: Example) -> tuple[Ids, list[Span]]:
        cuts = itertools.pairwise([0, *itertools.chain(*example.spans)])
        pieces = token_ids(self._tokenizer, [Text(example.where, example.text[start:end]) for start, end in cuts])
        ends = list(itertools.accumulate(map(len, pieces)))
        return np.concatenate([np.empty(0, np.int32), *pieces]), list(zip(ends[::2], ends[1::2], strict=True))
