"""From examples to token ids and labels."""

import itertools
from collections.abc import Sequence

import numpy as np

from trainlane.data.text.chat import Span, Turns, render
from trainlane.data.text.sample import IGNORED, Document, ShapeName, TextDetails
from trainlane.data.text.shapes import Example
from trainlane.data.text.tokenizer import Tokenizer
from trainlane.errors import InputError


def _ids(tokenizer: Tokenizer, texts: list[str]) -> list[list[int]]:
    if not texts:
        return []
    ids: list[list[int]] = tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)[
        "input_ids"
    ]
    return ids


def _start_ids(tokenizer: Tokenizer) -> list[int]:
    """What the tokenizer itself puts before a text."""
    whole: list[int] = tokenizer.encode("a")
    return whole[: whole.index(_ids(tokenizer, ["a"])[0][0])]


def encode_prompt(tokenizer: Tokenizer, prompt: str, details: TextDetails) -> list[int]:
    """The ids that a training row had before its response. Plain text is simply continued."""
    if details.chat:
        return _ids(tokenizer, [render(tokenizer, [{"role": "user", "content": prompt}], prompt=True)])[0]
    return _start_ids(tokenizer) + _ids(tokenizer, [prompt + "\n" * (details.shape == "prompt-response")])[0]


def _document(ids: Sequence[int], spans: Sequence[Sequence[int]]) -> Document:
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

    def __call__(self, examples: Sequence[Example]) -> list[Document]:
        """One document of any length for each example. The tokenizer works on the batch in parallel."""
        if self._shape == "tokens":
            return [self._checked(example) for example in examples]
        if self._shape == "text":
            texts = _ids(self._tokenizer, [example.text for example in examples])
            return [self._framed(_document(ids, [(0, len(ids))])) for ids in texts]
        if self._turns:
            return self._marked([self._turns.find(example) for example in examples])
        return [self._framed(document) for document in self._marked([self._plain(example) for example in examples])]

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

    def _framed(self, document: Document) -> Document:
        if not document.size:
            return document
        ended = document[0, -1] == self._end  # people often append the end token themselves
        started = document[0, : len(self._start)].tolist() == self._start and self._shape == "text"
        start, end = _document([] if started else self._start, []), _document([] if ended else [self._end], [(0, 1)])
        return np.hstack([start, document, end])

    @staticmethod
    def _plain(example: Example) -> tuple[str, list[Span]]:
        if not example.messages:
            return "", []
        if [message["role"] for message in example.messages if message["role"] != "system"] != ["user", "assistant"]:
            raise InputError(f"{example.where} is a conversation, which needs a template. Set data.chat_template.")
        *before, response = (message["content"] for message in example.messages)
        prompt = "\n\n".join(before) + "\n"
        return prompt + response, [(len(prompt), len(prompt + response))]

    def _marked(self, marked: Sequence[tuple[str, list[Span]]]) -> list[Document]:
        """Tokenise texts, and label the tokens of their spans."""
        if not self._tokenizer.is_fast:  # it gives no offsets
            return [self._piecewise(text, spans) for text, spans in marked]
        texts = [text[: spans[-1][1]] if spans else "" for text, spans in marked]
        whole = self._tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        prompts = _ids(self._tokenizer, [text[: spans[0][0]] if spans else "" for text, spans in marked])
        documents = []
        for (text, spans), ids, offsets, prompt in zip(
            marked, whole["input_ids"], whole["offset_mapping"], prompts, strict=True
        ):
            # A token that straddles the prompt's end could never follow that prompt in generation.
            if not spans or ids[: len(prompt)] != prompt:
                documents.append(self._piecewise(text, spans))
                continue
            ends = np.fromiter((end for _, end in offsets), np.int64, len(ids))
            places = np.searchsorted(ends, spans, side="right")
            places[0, 0] = len(prompt)
            for place, (_, end) in zip(places, spans, strict=True):
                # An end token may swallow the space after it, and so reach beyond its span.
                place[1] += place[1] < len(ids) and offsets[place[1]][0] < end
            documents.append(_document(ids, places.tolist()))
        return documents

    def _piecewise(self, text: str, spans: list[Span]) -> Document:
        cuts = itertools.pairwise([0, *itertools.chain(*spans)])
        pieces = _ids(self._tokenizer, [text[start:end] for start, end in cuts])
        ends = list(itertools.accumulate(map(len, pieces)))
        return _document(list(itertools.chain(*pieces)), list(zip(ends[::2], ends[1::2], strict=True)))
