"""Reading YAML and overrides without guessing types.

YAML 1.1 turns `off` into a boolean, `007` into 7 and leaves `2e-5` as text. Here every scalar stays
text until the schema, which knows each field's type, converts it.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

import yaml

from trainlane.errors import InputError

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000

_OVERRIDE_GROWTH = 20  # times its length, through aliases. A fixed limit would add up over many overrides
_SPACES = {"\t": "tabs", "\xa0": "no-break spaces"}
_KEY = re.compile(r"[A-Za-z_][^\s=\"'\[\]{}]*(?<![<>])=")  # and not a condition, such as loss<=1
_QUOTED = re.compile(r'(?<!\\)"(?:[^"\\]|\\.)*"' r"|'(?:[^']|'')*'", re.DOTALL)


class Plain(str):
    """A scalar that was written without quotes, and so may stand for a number or a boolean."""


def typed(value: Any) -> Any:
    """Give plain scalars their JSON types, for values that are passed on without a schema."""
    if isinstance(value, dict):
        return {str(key): typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [typed(item) for item in value]
    if not isinstance(value, Plain):
        return value
    if value.lower() in ("true", "false") or re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?", value):
        return json.loads(value.lower())
    if re.fullmatch(r"0[0-7]{3}", value):  # a file mode, as Kubernetes reads it
        return int(value, 8)
    return str(value)


class _Loader(yaml.SafeLoader):
    """Stops at the limit, where composing all of a long text would take many seconds."""

    nodes = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.nodes += 1
        if self.nodes > MAX_VALUES:
            raise RecursionError
        return super().compose_node(parent, index)


def _check_length(text: str | bytes, origin: str) -> None:
    if len(text) > MAX_BYTES:
        raise InputError(f"{origin} is larger than 1 MiB. Keep long text in a file of its own, and name that file.")


def parse_yaml(text: str | bytes, origin: str, max_expanded: int = MAX_BYTES) -> Any:
    """Turn YAML into dicts, lists, None and text."""
    documents = _parse(text, origin, max_expanded, several=False)
    return documents[0] if documents else None


def parse_documents(text: str, origin: str) -> list[Any]:
    """The same for a stream of documents, which share the limits."""
    return _parse(text, origin, MAX_BYTES, several=True)


def _parse(text: str | bytes, origin: str, max_expanded: int, *, several: bool) -> list[Any]:
    _check_length(text, origin)
    budget = iter(range(MAX_VALUES))  # aliases can multiply a short text without limit
    expanded = 0

    def count(node: yaml.Node) -> None:
        nonlocal expanded
        expanded += max(len(node.value), 1) if isinstance(node, yaml.ScalarNode) else 1
        if expanded > max_expanded:
            raise InputError(
                f"{origin}, line {node.start_mark.line + 1}: aliases repeat this until the whole has over "
                f"{max_expanded:,} characters, which is the limit. Use fewer aliases, or a shorter value."
            )

    def convert(node: yaml.Node, depth: int) -> Any:
        if depth > MAX_DEPTH or next(budget, None) is None:
            raise RecursionError
        count(node)
        if not node.tag.startswith("tag:yaml.org,2002:") or "python/" in node.tag:
            raise InputError(f"{origin}, line {node.start_mark.line + 1}: YAML tags are not supported.")
        if isinstance(node, yaml.SequenceNode):
            return [convert(item, depth + 1) for item in node.value]
        if isinstance(node, yaml.ScalarNode):
            if node.style:  # JSON escapes a character beyond the basic plane as a pair
                return node.value.encode("utf-16", "surrogatepass").decode("utf-16")
            return None if node.tag.endswith(":null") else Plain(node.value)
        own: dict[str, Any] = {}
        bases: list[dict[str, Any]] = []
        for key, item in node.value:
            where = f"{origin}, line {key.start_mark.line + 1}"
            value = convert(item, depth + 1)
            if not isinstance(key, yaml.ScalarNode):
                raise InputError(f"{where}: a key must be a name.")
            count(key)
            if key.value in own:
                raise InputError(f"{where}: '{key.value}' is given twice. Keep one.")
            if key.tag.endswith(":merge"):
                for base in value if isinstance(value, list) else [value]:
                    if not isinstance(base, dict):
                        raise InputError(f"{where}: '<<' takes a mapping.")
                    bases.append(base)
            else:
                own[key.value] = value
        return {name: value for base in reversed(bases) for name, value in base.items()} | own

    try:
        roots = yaml.compose_all(text, _Loader) if several else [yaml.compose(text, _Loader)]
        return [convert(root, 0) for root in roots if root is not None]
    except RecursionError:
        raise InputError(
            f"{origin} nests deeper than {MAX_DEPTH} or has over {MAX_VALUES:,} values, counting those that aliases "
            "repeat. Remove some."
        ) from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        seen = (error.problem_mark and error.problem_mark.buffer) or ""
        hint = next((f" Replace its {name} with spaces." for space, name in _SPACES.items() if space in seen), "")
        raise InputError(f"{origin}{line} is not valid YAML: {error.problem}.{hint}") from None
    except (yaml.YAMLError, ValueError):
        raise InputError(f"{origin} is not YAML text. Save it as UTF-8.") from None


def split_overrides(text: str) -> Iterator[str]:
    """Cut a form's text into `key=value` items, at white space that a key follows."""
    _check_length(text, "The text of the overrides")
    text = re.sub(r"(?m)^[ \t]*#.*$", "", text).strip()
    start = position = depth = 0
    while position < len(text):
        character = text[position]
        opens_value = depth > 0 or text[position - 1] == "="
        if opens_value and (quoted := _QUOTED.match(text, position)):
            position = quoted.end()
            continue
        if character in "[{" and opens_value:
            depth += 1
        elif character in "]}" and depth:
            depth -= 1
        elif not depth and (character == "\n" or (character.isspace() and _KEY.match(text, position + 1))):
            if item := text[start:position].strip():
                yield item
            start = position
        position += 1
    if item := text[start:].strip():
        yield item


def parse_override(item: str) -> tuple[str, Any]:
    """Read one `key=value`. Only lists, mappings and quoted values go through YAML."""
    key, equals, value = item.partition("=")
    key = key.strip()
    if not equals or not key:
        raise InputError(f"'{item}' is not an override. Write key=value, such as train.epochs=3.")
    _check_length(item, f"The value of {key[:100]}")
    is_template = value.startswith(("{{", "{%"))
    if _QUOTED.fullmatch(value) or (value[:1] + value[-1:] in ("[]", "{}") and not is_template):
        return key, parse_yaml(value, f"The value of {key}", min(_OVERRIDE_GROWTH * len(value), MAX_BYTES))
    return key, None if value in ("", "null") else Plain(value)
