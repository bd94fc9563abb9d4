"""The metrics of a generated answer beside its reference: the built-in ones, and the user's functions."""

import importlib
import inspect
import math
import re
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

from trainlane.errors import InputError
from trainlane.evaluation import json_values, tool_calls
from trainlane.settings.sections.evaluation import metric_name

Scorer = Callable[[str, str, str], float | None]  # of the output, the reference and the prompt

_REASONING = re.compile(r"^.*(?:</think>|\[/THINK\]|<channel\|>|<\|channel\|>final<\|message\|>)|<think>.*", re.DOTALL)
_NUMBER = re.compile(
    r"(?P<minus>(?<![0-9A-Za-z)%-])[-\u2212][$€£]?)?"  # and not a hyphen, as in 10-12
    r"(?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?:(?P<exponent>[eE][-+]?\d{1,3}(?!\d))|/(?P<denominator>[1-9]\d*)(?![.,]?\d))?"
)
# To the last fence, as the JSON may hold one itself, and then block by block.
_FENCED = [re.compile(rf"```(?:\w*\n|json)?({body})```", re.DOTALL) for body in (".*", ".*?")]


def _last_number(text: str) -> Fraction | None:
    if not (found := list(_NUMBER.finditer(text))):
        return None
    last = found[-1]
    value = Fraction(Decimal(last["digits"].replace(",", "") + (last["exponent"] or "")))
    return (-value if last["minus"] else value) / Fraction(Decimal(last["denominator"] or 1))


def _json(text: str) -> Hashable:
    for candidate in (text, *(block for pattern in _FENCED for block in pattern.findall(text))):
        try:
            return json_values.comparable(json_values.parse(candidate))
        except ValueError:
            continue
    return None


def _calls(text: str) -> Hashable:
    calls = Counter((name, json_values.comparable(arguments)) for name, arguments in tool_calls.read(text))
    return frozenset(calls.items())


@dataclass(frozen=True)
class Match:
    """A metric that is 1 where the same thing is read from both texts. A reference without one has no score."""

    reader: Callable[[str], Hashable]
    needs: str

    def read(self, text: str) -> Hashable:
        try:
            return self.reader(_REASONING.sub("", text).strip())
        except RecursionError:  # a model that repeats a bracket
            return None

    def applies_to(self, reference: str) -> bool:
        return self.read(reference) not in (None, frozenset())

    def __call__(self, output: str, reference: str, prompt: str = "") -> float | None:
        wanted = self.read(reference)
        return None if wanted is None else float(self.read(output) == wanted)


BUILT_IN = {
    "exact_match": Match(str, "any text"),
    "last_number": Match(_last_number, "a number"),
    "json_match": Match(_json, "JSON"),
    "tool_call_match": Match(_calls, "a tool call in a form that is known"),
}


def _own(name: str) -> Scorer:
    module, _, attribute = name.partition(":")
    try:
        function = getattr(importlib.import_module(module), attribute)
        signature = inspect.signature(function)
    except Exception as error:
        raise InputError(
            f"eval.metrics: {name} cannot be loaded on this node ({type(error).__name__}: {error}). "
            "Fix it, and put what it imports in the image or in the folder that train.code names."
        ) from None
    takes_prompt = "prompt" in signature.parameters
    try:
        signature.bind("", "", **({"prompt": ""} if takes_prompt else {}))
    except TypeError:
        raise InputError(f"eval.metrics: {name} should take (output, reference), and may take `prompt` too.") from None

    def score(output: str, reference: str, prompt: str) -> float | None:
        given = f"for the output {output[:200]!r} and the reference {reference[:200]!r}"
        fix = "Fix it and run again under the same name, which trains nothing twice."
        try:
            value = function(output, reference, **({"prompt": prompt} if takes_prompt else {}))
        except Exception as error:
            raise InputError(f"eval.metrics: {name} raised {type(error).__name__}: {error}, {given}.", fix) from None
        try:
            if value is None or math.isfinite(value):
                return None if value is None else float(value)
        except (TypeError, ValueError):
            pass
        raise InputError(f"eval.metrics: {name} gave {value!r:.100} {given}, and should give a finite number.", fix)

    return score


def scorers(names: Sequence[str], code: Path | None) -> dict[str, Scorer]:
    """By the metric's name. A user's module is looked for first in `code`."""
    if code and any(":" in name for name in names):
        sys.path.insert(0, str(code))
    return {metric_name(name): BUILT_IN.get(name) or _own(name) for name in names}
