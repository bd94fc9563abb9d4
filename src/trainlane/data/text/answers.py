"""Tokenises sequences so that each answer follows the very tokens that its prompt has in service.

A prompt's last characters may merge with its answer's first, as two line breaks do. No model could produce that token
after that prompt, so such a turn is tokenised in two parts, and becomes a sequence of its own.
"""

import itertools
import re
from collections.abc import Iterator, Sequence

import numpy as np

from trainlane.data.text.example import Span
from trainlane.data.text.tokenizer import Tokenizer, added_tokens
from trainlane.data.text.windows import Ids, Text, token_ids, token_spans

Tokenised = tuple[Ids, list[Span]]

_NEAR = 256  # characters before a prompt's end, in which a template's last token usually lies
_REMEMBERED = 1024


class Answers:
    def __init__(self, tokenizer: Tokenizer, longest: int) -> None:
        """A turn gets no sequence of its own once its prompt has `longest` tokens."""
        self._tokenizer, self._longest = tokenizer, longest
        self._through_last_token = re.compile(f"(?s:.*)({added_tokens(tokenizer).pattern})")
        self._added = set(tokenizer.added_tokens_decoder)
        self._known: dict[str, Ids] = {}
        line_break, following, alone = token_ids(tokenizer, [Text("", text) for text in ("\n", "\na", "a")])
        adds_a_space = _starts(following, line_break) and not np.array_equal(following[len(line_break) :], alone)
        self._line_break = line_break if adds_a_space else None

    def __call__(self, texts: Sequence[Text]) -> list[list[Tokenised]]:
        """For each text, its sequences with their spans counted in tokens."""
        if not self._tokenizer.is_fast:  # it gives no offsets
            return [self._without_offsets(text) for text in texts]
        endings = [list(self._endings(text)) for text in texts]
        new = {end: text.where for text, ends in zip(texts, endings, strict=True) for end in ends}
        missing = [Text(where, end) for end, where in new.items() if end not in self._known]
        known = self._known | dict(zip((end.text for end in missing), token_ids(self._tokenizer, missing), strict=True))
        if len(self._known) < _REMEMBERED:
            self._known = {end: ids for end, ids in known.items() if len(end) <= _NEAR}
        results = []
        for text, ends, (ids, spans) in zip(texts, endings, token_spans(self._tokenizer, texts), strict=True):
            fits = [
                _ends(ids[: span[0]], known[end]) and not self._missed_end(text, characters, ids[: span[1]])
                for end, characters, span in zip(ends, text.spans, spans, strict=True)
            ]
            results.append(self._divided(text, ids, spans, fits))
        return results

    def _endings(self, text: Text) -> Iterator[str]:
        """Each prompt from its last added token on. The tokenizer splits there, so what precedes has no bearing."""
        floor = 0
        for start, _ in text.spans:
            for limit in (max(floor, start - _NEAR), floor):
                if found := self._through_last_token.match(text.text, limit, start):
                    floor = found.start(1)
                    break
            yield text.text[floor:start]

    def _missed_end(self, text: Text, span: Span, ids: Ids) -> str:
        """The answer's end token, if it came out as characters. Old SentencePiece files want a space before it."""
        if not len(ids) or ids[-1] in self._added:
            return ""
        found = self._through_last_token.fullmatch(text.text, max(span[0], span[1] - _NEAR), span[1])
        return found[1] if found else ""

    def _divided(self, text: Text, ids: Ids, spans: list[Span], fits: list[bool]) -> list[Tokenised]:
        results = []
        for characters, span, fit in zip(text.spans, spans, fits, strict=True):
            if not fit:
                results.append(self._in_two_parts(text, characters))
                if span[0] >= self._longest:  # this one tells that the row is cut
                    break
        if together := list(itertools.compress(spans, fits)):
            ids = ids[: together[-1][1]]
            if results and _starts(results[-1][0], ids):
                ids, last = results.pop()
                together += last
            results.append((ids, together))
        return results

    def _in_two_parts(self, text: Text, span: Span) -> Tokenised:
        (before,) = token_ids(self._tokenizer, [Text(text.where, text.text[: span[0]])])
        answer = text.text[span[0] : span[1]]
        after = self._continuation(text.where, answer)
        if end := self._missed_end(text, span, after):
            words = self._continuation(text.where, answer.removesuffix(end))
            after = np.append(words, np.int32(self._tokenizer.convert_tokens_to_ids(end)))
        return np.concatenate([before, after]), [(len(before), len(before) + len(after))]

    def _continuation(self, where: str, answer: str) -> Ids:
        if self._line_break is not None:  # SentencePiece would start the answer with a space
            (continued,) = token_ids(self._tokenizer, [Text(where, f"\n{answer}")])
            if _starts(continued, self._line_break):
                return continued[len(self._line_break) :]
        return token_ids(self._tokenizer, [Text(where, answer)])[0]

    def _without_offsets(self, text: Text) -> list[Tokenised]:
        results: list[Tokenised] = []
        for span in text.spans:
            ids, spans = self._in_two_parts(text, span)
            earlier = results.pop()[1] if results and _starts(ids, results[-1][0]) else []
            results.append((ids, earlier + spans))
            if spans[0][0] >= self._longest:
                break
        return results


def _starts(ids: Ids, start: Ids) -> bool:
    return ids[: len(start)].tobytes() == start.tobytes()


def _ends(ids: Ids, end: Ids) -> bool:
    return len(ids) >= len(end) and ids[len(ids) - len(end) :].tobytes() == end.tobytes()
