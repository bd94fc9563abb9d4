"""Reads tool calls in the forms that chat templates write."""

import ast
import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

from trainlane.evaluation import json_values

Call = tuple[str, Any]  # the tool's name, and its arguments

_NAME_KEYS, _ARGUMENT_KEYS = ("name", "tool_name"), ("arguments", "parameters", "args")
_NAME_BEFORE_JSON = re.compile(
    r"\[TOOL_CALLS\]([\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]\s*"  # Mistral
    r"|to=functions\.([\w.-]+)[^{]*?<\|message\|>\s*"  # gpt-oss
    r"|<function=([\w.-]+)>\s*(?=\{)"  # Llama
    r"|tool\u2581sep\uff5c>([\w.-]+)\s*```json\s*|([\w.-]+)<\uff5ctool\u2581sep\uff5c>(?=\{)"  # DeepSeek V3 and V3.1
)
_NAME_TAG = re.compile(r'<function=([\w.-]+)>|invoke name="([\w.-]+)">|<tool_call>([\w.-]+)\s*(?=<|$)')
_ARGUMENT_TAG = re.compile(
    r"<parameter=([^>]+)>(.*?)</parameter>"  # Qwen3-Coder
    r'|parameter name="([^"]+)"[^>]*>(.*?)</[^<>]*parameter>'  # DeepSeek V4
    r"|<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>",  # GLM
    re.DOTALL,
)
_GEMMA_CALL = re.compile(r"<\|tool_call>call:([\w.-]+)(\{.*?\})<tool_call\|>", re.DOTALL)
_GEMMA_STRING = re.compile(r'<\|"\|>(.*?)<\|"\|>|(?<=[{,])([^{}\[\],:<]+)(?=:)', re.DOTALL)  # or a bare key
_PYTHON_CALLS = re.compile(
    r"<\|tool_call_start\|>(.*?)(?:<\|tool_call_end\|>|$)|<function_calls>(.*?)(?:</function_calls>|$)"
    r"|^(?:<\|python_start\|>)?(\[.*\])(?:<\|python_end\|>)?$",
    re.DOTALL,
)
_JSON_WORDS = {"true": True, "false": False, "null": None}


def _groups(match: re.Match[str]) -> list[str]:
    return [group for group in match.groups() if group is not None]


def _value(text: str) -> Any:
    """Between tags, strings have no quotes."""
    for parse in (json_values.parse, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError):
            return parse(text.strip())
    return text.strip()


def _named_json(text: str) -> Iterator[Call]:
    for match in _NAME_BEFORE_JSON.finditer(text):
        try:
            yield _groups(match)[0], json_values.at(text, match.end())
        except ValueError:
            yield _groups(match)[0], text[match.end() :]  # a call all the same, and a wrong one


def _tagged(text: str) -> Iterator[Call]:
    names = list(_NAME_TAG.finditer(text))
    for match, end in zip(names, [*(name.start() for name in names[1:]), len(text)], strict=False):
        pairs = map(_groups, _ARGUMENT_TAG.finditer(text, match.end(), end))
        yield _groups(match)[0], {key: _value(value) for key, value in pairs}


def _gemma(text: str) -> Iterator[Call]:
    for name, arguments in _GEMMA_CALL.findall(text):
        yield name, _value(_GEMMA_STRING.sub(lambda match: json.dumps(_groups(match)[0]), arguments))


class _AsPython(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node


def _python(text: str) -> Iterator[Call]:
    for match in _PYTHON_CALLS.finditer(text):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError):
            for node in ast.walk(_AsPython().visit(ast.parse(_groups(match)[0].strip()))):
                if isinstance(node, ast.Call):
                    given = [*enumerate(node.args), *((keyword.arg, keyword.value) for keyword in node.keywords)]
                    yield ast.unparse(node.func), {key: ast.literal_eval(value) for key, value in given}


def _of_object(value: Any, *, is_marked: bool) -> Iterator[Call]:
    if not isinstance(value, dict):
        return
    if isinstance(value.get("tool_calls"), list):
        for item in value["tool_calls"]:
            yield from _of_object(item, is_marked=True)
    elif isinstance(value.get("function"), dict):
        yield from _of_object(value["function"], is_marked=True)
    elif isinstance(name := next((value[key] for key in _NAME_KEYS if key in value), None), str):
        arguments = [value[key] for key in _ARGUMENT_KEYS if key in value]
        if arguments or (is_marked and len(value) == 1):  # else it is a record that has a name
            given = arguments[0] if arguments else None
            yield name, (_value(given) if isinstance(given, str) else given) or {}


def _json(text: str) -> Iterator[Call]:
    for value in json_values.objects(text):
        yield from _of_object(value, is_marked="tool_call" in text.lower())


def read(text: str) -> list[Call]:
    """The calls in the first form that the text has any of. Plain JSON is last, as arguments may look like it."""
    forms = (_named_json, _tagged, _gemma, _python, _json)
    return next((calls for form in forms if (calls := list(form(text.strip())))), [])
