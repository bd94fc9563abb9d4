"""Prints docs/api.md."""

import dataclasses
import inspect
import re
from collections.abc import Iterator
from typing import Any

from trainlane import api, client

_INTRODUCTION = """\
# Python API

<!-- Generated from the docstrings by `make docs`. -->
"""


def _signature(name: str, function: Any) -> str:
    parameters = inspect.signature(function).parameters.values()
    plain = [item.replace(annotation=item.empty) for item in parameters if item.name != "self"]
    return f"{name}{inspect.Signature(plain)}"


def _docstring(thing: Any) -> str:
    """Args, Returns and Raises become lists."""
    text = re.sub(r"\n {8}", " ", inspect.cleandoc(thing.__doc__ or ""))
    text = re.sub(r"(?m)^ {4}(\w+): ", r"- `\1`: ", text)
    return re.sub(r"(?m)^(Args|Raises):$", r"\1:\n", re.sub(r"\n {4}", " ", text))


def _entries(name: str, thing: Any) -> Iterator[str]:
    if not inspect.isclass(thing):
        yield from (f"### `{_signature(name, thing)}`", _docstring(thing))
        return
    yield from (f"### `{name}`", _docstring(thing))
    is_dataclass = dataclasses.is_dataclass(thing)
    fields = [item.name for item in dataclasses.fields(thing)] if is_dataclass else getattr(thing, "model_fields", [])
    if shown := [f"`{field}`" for field in fields if not field.startswith("_")]:
        yield f"Fields: {', '.join(shown)}."
    for member, value in vars(thing).items():
        is_constructor = member == "__init__" and not is_dataclass and not issubclass(thing, Exception)
        if inspect.isfunction(value) and value.__doc__ and (is_constructor or not member.startswith("_")):
            yield f"#### `{_signature(name if is_constructor else f'{name}.{member}', value)}`"
            yield _docstring(value)


def page() -> str:
    parts = [_INTRODUCTION.rstrip()]
    for module in (client, api):
        parts += [f"## `{module.__name__}`", _docstring(module)]
        for name in sorted(module.__all__, key=lambda name: (name[0].isupper(), name)):
            parts += _entries(name, getattr(module, name))
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    print(page(), end="")
