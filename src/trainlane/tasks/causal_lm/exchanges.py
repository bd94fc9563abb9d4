"""A held-out sample as a prompt, and the answer that it should get. None of it needs torch."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trainlane.data.parallel import chunks
from trainlane.data.shards.format import Manifest
from trainlane.data.shards.reader import SplitReader
from trainlane.data.text import sample
from trainlane.data.text.sample import IGNORED, TextDetails
from trainlane.data.text.tokenizer import Tokenizer, load_tokenizer
from trainlane.errors import InputError
from trainlane.evaluation.answers import BUILT_IN
from trainlane.settings import Settings
from trainlane.settings.sections.evaluation import Eval

_AT_ONCE = 256
_OPENING = 32  # tokens of running text that serve as a prompt


@dataclass(frozen=True)
class Exchange:
    prompt: list[int]
    reference: list[int]  # with its stop token
    is_whole: bool  # false for running text, and for an answer that data.max_seq_length has cut


class Exchanges:
    def __init__(self, reader: SplitReader, tokenizer: Tokenizer, details: TextDetails, settings: Eval) -> None:
        self._reader, self._tokenizer, self._details = reader, tokenizer, details
        self._prefers_calls = "tool_call_match" in settings.metrics
        self._stops = {*details.stop_ids, tokenizer.eos_token_id}

    def __len__(self) -> int:
        return self._reader.split.samples

    def __iter__(self) -> Iterator[Exchange]:
        for indices in chunks(range(len(self)), _AT_ONCE):
            yield from self.at(indices)

    def at(self, indices: list[int]) -> list[Exchange]:
        samples = self._reader.read(np.array(indices))
        return [self._chosen(self._turns(samples.content(row))) for row in range(len(samples))]

    def text(self, ids: list[int]) -> str:
        """Special tokens stay, since tool calls are marked with them."""
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def reference(self, exchange: Exchange) -> str:
        ids = exchange.reference
        return self.text(ids[:-1] if ids[-1] in self._stops else ids)

    def _turns(self, content: memoryview) -> list[Exchange]:
        """One for each run of targets. The turns before it are part of its prompt."""
        tokens, details = sample.documents(content)[0], self._details  # of a preference pair, the chosen side
        ids = tokens[0].tolist()
        spans = np.flatnonzero(np.diff(tokens[1] != IGNORED, prepend=False, append=False)).reshape(-1, 2).tolist()
        start, end = spans[0]
        has_no_prompt = start == 1 or (start == 2 and ids[0] == self._tokenizer.bos_token_id)  # a long row's later part
        if details.shape == "text" or (has_no_prompt and (details.shape == "tokens" or details.is_mixed)):
            start = max(start, min(_OPENING, end // 2))
            return [Exchange(ids[:start], ids[start:end], is_whole=False)]
        return [
            Exchange(ids[:start], ids[start:end], end < details.max_seq_length or ids[-1] in self._stops)
            for start, end in spans
        ]

    def _chosen(self, turns: list[Exchange]) -> Exchange:
        """The last whole answer. A conversation that calls a tool mostly ends with words about its result."""
        whole = [turn for turn in turns if turn.is_whole] or turns
        if self._prefers_calls and len(whole) > 1:
            whole = [turn for turn in whole if BUILT_IN["tool_call_match"].applies_to(self.reference(turn))] or whole
        return whole[-1]


def check(dataset: Path, manifest: Manifest, settings: Settings, model: Path) -> None:
    """Refuse a metric that would score no sample of the evaluation split."""
    details = TextDetails.model_validate(manifest.details)
    tokenizer = load_tokenizer(model, trusted=settings.model.trust_remote_code, new_tokens=settings.model.new_tokens)
    exchanges = Exchanges(SplitReader(dataset, "eval"), tokenizer, details, settings.eval)

    def references() -> Iterator[str]:
        return (exchanges.reference(exchange) for exchange in exchanges if exchange.is_whole)

    if (first := next(references(), None)) is None:
        if details.shape in ("text", "tokens"):
            raise InputError(
                "eval.metrics compares answers with references, and the evaluation rows are running text without any. "
                "Remove it, or give prompts with responses, or conversations."
            )
        raise InputError(
            "eval.metrics has no reference to compare with, as every evaluation answer is cut at "
            f"data.max_seq_length ({details.max_seq_length} tokens). Raise it."
        )
    for name in settings.eval.metrics:
        if name in BUILT_IN and not any(map(BUILT_IN[name].applies_to, references())):
            raise InputError(
                f"eval.metrics has {name}, but no evaluation answer holds {BUILT_IN[name].needs}. "
                f"The first is {first[:200]!r}. Choose another metric, or give your own as module:function."
            )
