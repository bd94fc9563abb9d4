"""Holds a server's greedy answers to a language model's, and looks for the cause of a difference.

Rounding changes a greedy answer where two tokens are nearly level, and all that follows differs. So texts are not
compared. The model is led through the server's answer, and each token of that must be its own choice, or nearly.
"""

import functools
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainlane.data.shards.reader import SplitReader
from trainlane.data.text.encode import start_ids
from trainlane.data.text.tokenizer import Tokenizer, load_tokenizer
from trainlane.errors import InputError
from trainlane.evaluation.endpoints import Completion, OpenAi, Verification
from trainlane.settings.sections.evaluation import Eval
from trainlane.tasks.causal_lm import exported, generation, models
from trainlane.tasks.causal_lm.exchanges import Exchanges
from trainlane.tasks.causal_lm.exported import CARD, Card
from trainlane.tasks.causal_lm.models import Model
from trainlane.tasks.causal_lm.serving import MERGED

_PROMPTS, _CHATS, _TOKENS = 8, 4, 32
_NEAR = 0.5  # between two logits. bf16 has steps of 0.125 from 16 on
_MOST_NEAR = 0.1  # of all tokens. Rounding decides a few in a hundred
_MARK = "Zq0qZ"


@dataclass(frozen=True)
class _Asked:
    prompt: list[int]  # as the export's own tokenizer and template give it
    reply: Completion


@dataclass
class _Fit:
    """Of a model to some answers."""

    answers: int = 0
    exact: int = 0
    tokens: int = 0
    near: int = 0  # tokens that were not its first choice
    far: int = 0  # answers with a token that rounding does not explain
    overruns: int = 0  # those of them in which it would have stopped there
    example: str = ""

    @property
    def holds(self) -> bool:
        return not self.far and self.near <= max(_MOST_NEAR * self.tokens, 1)


class _Leader:
    """A logits processor that chooses the likeliest token which goes on with a reply."""

    def __init__(self, tokenizer: Tokenizer, stops: list[int], reply: Completion) -> None:
        self._tokenizer, self._stops, self._reply = tokenizer, stops, reply
        self._text = (reply.text or "").strip()  # servers trim it
        self.ids: list[int] = []
        self.near, self.wanted, self.is_done = 0, -1, False  # `wanted` is the choice that the reply is far from

    def said(self, *more: int) -> str:
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return str(self._tokenizer.decode([*self.ids, *more], **options)).strip()

    def _fits(self, token: int) -> bool:
        if token in self._stops:
            return self.said() == self._text
        return self._text.startswith(self.said(token).rstrip("\ufffd"))  # a character may take several tokens

    def __call__(self, _: Tensor, scores: Tensor) -> Tensor:
        values, tokens = scores[0].topk(min(100, scores.shape[1]))
        close = tokens[values >= values[0] - _NEAR].tolist()
        chosen = next(filter(self._fits, close), None)
        if not self._reply.has_stopped and self.said() == self._text:
            self.is_done = True
        elif chosen is None:
            self.wanted, self.is_done = close[0], True
        else:
            self.near += chosen != close[0]
            self.ids.append(chosen)
        return torch.where(torch.arange(scores.shape[1], device=scores.device) == (chosen or 0), 0.0, -torch.inf)[None]


def _fit(model: Model, tokenizer: Tokenizer, stops: list[int], asked: list[_Asked]) -> _Fit:
    fit = _Fit()
    for one in (one for one in asked if one.reply.text is not None):
        leader = _Leader(tokenizer, stops, one.reply)
        generation.lead(model, one.prompt, _TOKENS, stops, leader, functools.partial(getattr, leader, "is_done"))
        fit.answers, fit.tokens, fit.near = fit.answers + 1, fit.tokens + len(leader.ids), fit.near + leader.near
        fit.exact += leader.wanted < 0 and not leader.near
        if leader.wanted >= 0:
            fit.far, fit.overruns = fit.far + 1, fit.overruns + (leader.wanted in stops)
            ours = tokenizer.decode([*leader.ids, leader.wanted]).strip()
            theirs = (one.reply.text or "").strip()[: len(ours) + 20]
            fit.example = fit.example or f" One answer starts {theirs!r}, and the model's {ours!r}."
    return fit


def _conversations(tokenizer: Tokenizer, options: dict[str, Any], texts: list[tuple[str, str]]) -> list[list[Any]]:
    """Samples are stored as tokens, so each prompt's last message is cut out of it. The last has two turns."""

    def turns(*contents: str) -> list[dict[str, str]]:
        return [{"role": ("user", "assistant")[n % 2], "content": content} for n, content in enumerate(contents)]

    (first, _, end), (later, _, _) = (
        tokenizer.apply_chat_template(
            turns(*before, _MARK), add_generation_prompt=True, tokenize=False, **options
        ).partition(_MARK)
        for before in ((), ("a", "b"))
    )
    start = os.path.commonprefix([first[::-1], later[::-1]])[::-1] or first or _MARK  # noqa: RUF071 (these are texts)
    questions = [prompt.removesuffix(end).rpartition(start)[2] for prompt, _ in texts]
    return [*map(turns, questions[: _CHATS - 1]), turns(questions[0], texts[0][1], questions[-1])]


def _ask(
    server: OpenAi, tokenizer: Tokenizer, card: Card, dataset: Path, room: int
) -> tuple[list[_Asked], list[_Asked]]:
    """The replies to evaluated prompts as they are, and to their questions under the server's chat template."""
    exchanges = Exchanges(SplitReader(dataset, "eval"), tokenizer, card.data, Eval())
    spread = exchanges.at(np.unique(np.linspace(0, len(exchanges) - 1, 4 * _PROMPTS).astype(int)).tolist())
    start, options = start_ids(tokenizer), card.data.chat_template_kwargs
    texts = [  # a server adds the start token itself
        (exchanges.text(one.prompt[len(start) * (one.prompt[: len(start)] == start) :]), exchanges.reference(one))
        for one in spread
    ]
    texts = sorted(dict(texts).items(), key=lambda pair: len(pair[0]))[:_PROMPTS]
    requests: list[tuple[dict[str, Any], list[int]]] = [({"prompt": text}, tokenizer.encode(text)) for text, _ in texts]
    for messages in _conversations(tokenizer, options, texts) if card.data.chat else ():
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **options)
        requests.append(({"messages": messages} | ({"chat_template_kwargs": options} if options else {}), ids))
    plain, chats = list[_Asked](), list[_Asked]()
    for request, ids in requests:
        if len(ids) < room and (reply := server.complete(request, min(_TOKENS, room - len(ids)))):
            (chats if "messages" in request else plain).append(_Asked(ids, reply))
    return plain, chats


def _miscounted(asked: list[_Asked]) -> str:
    wrong = [one for one in asked if one.reply.prompt_tokens not in (None, 0, len(one.prompt))]
    return f"a prompt of {len(wrong[0].prompt)} tokens has {wrong[0].reply.prompt_tokens} there" if wrong else ""


def _fit_of_base(folder: Path, card: Card, tokenizer: Tokenizer, stops: list[int], asked: list[_Asked]) -> _Fit | None:
    try:
        base = exported.base_of(card, card.find_base(folder))
    except InputError:  # only an adapter needs it kept
        return None
    return _fit(models.for_inference(base), tokenizer, stops, asked)


@torch.no_grad()
def verify(folder: str, dataset: str, others: dict[str, str], url: str, name: str, usual_name: str) -> Verification:
    """Other versions are not tried, as each may take minutes to load."""
    server, path = OpenAi(url, name, usual_name), Path(folder)
    card = Card.load(path / CARD)
    tokenizer = load_tokenizer(path, trusted=card.trust_remote_code)
    if (path / MERGED).is_dir():
        model = models.load(path / MERGED, trusted=card.trust_remote_code)
    else:
        model = exported.read(path, models.inference_device()[0], torch.float32)
    model = models.unwrapped(models.for_inference(model))
    stops = exported.stop_ids(model, tokenizer, card.data)
    plain, chats = _ask(server, tokenizer, card, Path(dataset), generation.context_of(model))
    of_plain, of_chats = (_fit(model, tokenizer, stops, asked) for asked in (plain, chats))
    del model
    if not (count := of_plain.answers + of_chats.answers):
        raise InputError(f"{url} gives no text at /v1/completions. Check that it is OpenAI-compatible.")
    weights, of_weights = (plain, of_plain) if plain else (chats, of_chats)
    exact = of_plain.exact + of_chats.exact
    figures = f"{exact} of {count} answers to evaluated prompts are the model's own, token for token."

    def failed(cause: Any, message: str, fit: _Fit) -> Verification:
        return Verification(False, cause, f"{message} {figures}{fit.example}", count, exact / count)

    if problem := _miscounted(plain):
        return failed(
            "tokenizer", f"The server has another tokenizer, or adds other start tokens: {problem}.", of_plain
        )
    template = f"The server's chat template is not the model's. Give it the one in {path}"
    if not plain and (problem := _miscounted(chats)):
        return failed("template", f"{template}: {problem}.", of_chats)
    of_base = _fit_of_base(path, card, tokenizer, stops, weights)
    if of_base and of_base.holds and (not of_weights.holds or of_base.near < of_weights.near):
        return failed("model", "The server answers as the base model does, without what was trained.", of_weights)
    if of_weights.far and of_weights.overruns == of_weights.far:
        message = f"The server does not stop at {tokenizer.decode(stops[:1])}. Give it the generation_config.json in"
        return failed("stop", f"{message} {path}.", of_weights)
    if not of_weights.holds:
        message = "The server has another model, a quantised one, or a default such as a repetition penalty."
        return failed("model", message, of_weights)
    if (problem := _miscounted(chats)) or not of_chats.holds:
        return failed("template", f"{template}: {problem or 'only its answers to chats differ'}.", of_chats)
    message = "The server answers as the model does" + ("." if exact == count else ", but for rounding.")
    if near := of_plain.near + of_chats.near:
        tokens = of_plain.tokens + of_chats.tokens
        figures += f" In the others, {near} of all {tokens} tokens were nearly level with its first choice."
    if of_base and of_base.holds:
        figures += " The base model's are nearly the same, so these prompts cannot tell the two apart."
    if card.data.chat and not chats:
        figures += " It has no /v1/chat/completions, so its clients must apply the chat template themselves."
    return Verification(True, "same" if exact == count else "rounding", f"{message} {figures}", count, exact / count)
