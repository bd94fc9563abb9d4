"""What a row of preferences means: a prompt, or a start that its two sides share, and two ways to go on."""

import dataclasses
import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from trainlane.data.io.streams import Row
from trainlane.data.order import mix
from trainlane.data.text.example import Example
from trainlane.data.text.fields import Fields, listed, plain
from trainlane.data.text.shapes import MEDIA, Shape, as_messages
from trainlane.errors import InputError
from trainlane.settings import unsupported
from trainlane.settings.sections.data import Data

_SIDES = (("chosen", "rejected"), ("chosen_response", "rejected_response"))
_PROMPTS = ("prompt", "question", "instruction", "input", "conversations")


@dataclass(frozen=True)
class Pair(Example):
    sides: tuple[Example, ...] = ()  # the chosen and the rejected

    def ids(self) -> tuple[int, int]:
        """All pairs of one prompt are held out together."""
        (chosen, prompt), (rejected, _) = (side.ids() for side in self.sides)
        if not (chosen and rejected):
            return 0, 0
        if self.sides[0].text:  # running text has no prompt but its shared lines
            shared = os.path.commonprefix([side.text for side in self.sides])  # noqa: RUF071 (no paths)
            prompt = Example(self.where, text=shared.rpartition("\n")[0] or shared).ids()[0] or chosen
        return int(mix(chosen >> 1, rejected >> 1)[0]), prompt


def _after_the_prompt(chosen: Example, rejected: Example) -> tuple[Example, Example]:
    """The turns that both have are the prompt, whoever speaks in them."""
    one, other = chosen.messages, rejected.messages
    if not (one and other) or one == other:
        return chosen, rejected
    shared = next((number for number, turn in enumerate(one[: len(other)]) if turn != other[number]), None)
    if not shared or one[shared]["role"] != "assistant" or other[shared]["role"] != "assistant":
        raise InputError(
            f"{chosen.where}: the chosen and the rejected conversation should be the same up to an assistant's answer, "
            "and differ in that. Give both the same prompt."
        )
    prompt = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in one[:shared]]
    return (
        dataclasses.replace(chosen, messages=prompt + one[shared:]),
        dataclasses.replace(rejected, messages=prompt + other[shared:]),
    )


@dataclass(frozen=True)
class PairShape(Shape):
    """Its fields are the prompt's, if there is one, and those of the two sides."""

    def _sides(self, fields: Fields | None = None) -> list[Shape]:
        prompt, sides = self.fields[:-2], self.fields[-2:]
        if prompt and fields and not fields.filled([plain(prompt[0])]) and as_messages(fields.get(sides[0])):
            return [Shape("chat", (side,), is_named=True) for side in sides]
        return [Shape(self.name, (*prompt, side), is_named=True) for side in sides]

    def unused(self, names: Iterable[str]) -> list[str]:
        chosen, rejected = self._sides()
        return rejected.unused(chosen.unused(names))

    def example(self, row: Row) -> Pair:
        fields = Fields(row)
        for name in fields.filled(MEDIA):
            unsupported.refuse(f"multimodal data, with the field {name}")
        return Pair(row.where, sides=_after_the_prompt(*(shape.example(row) for shape in self._sides(fields))))


def match(names: Collection[str], data: Data) -> PairShape | None:
    present = set(map(plain, names))
    sides = next((pair for pair in _SIDES if present.issuperset(pair)), None)
    prompts = [name for name in ([data.prompt_field] if data.prompt_field else _PROMPTS) if plain(name) in present]
    if sides is None or (data.prompt_field and not prompts):
        return None
    return PairShape("prompt-response", (prompts[0], *sides)) if prompts else PairShape("text", sides)


def detect(row: Row, data: Data) -> PairShape:
    if (shape := match(row.fields, data)) is None:
        prompt = f"'{data.prompt_field}', which data.prompt_field names" if data.prompt_field else "usually prompt"
        raise InputError(
            f"{row.where} is not a preference pair, which has the fields chosen and rejected, and {prompt}. "
            f"Its fields are: {listed(row.fields)}. For single answers, set task=causal-lm."
        )
    is_chat = shape.name == "text" and as_messages(Fields(row).get(shape.fields[0]))
    return PairShape("chat", shape.fields) if is_chat else shape
