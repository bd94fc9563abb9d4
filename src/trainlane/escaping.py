"""Keeps users' text from acting as anything but text, in a terminal or in KFP."""

import json
import re
from typing import Any

# Control characters, line separators, overrides of the writing direction, and bytes that were not UTF-8.
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

# The character that completes something which is replaced in a step's parameters: {{...}} by KFP and Argo,
# [[ScheduledTime]] and the like by KFP's scheduler, $(NAME) by Kubernetes, and a mount path by kfp.local.
KFP_SYNTAX = re.compile(r"(?<=\{)\{|(?<=\[)\[|(?<=\$)[($]|(?<=/)k(?=fp-workspace)")


def _spelt(character: str) -> str:
    if "\udc80" <= character <= "\udcff":
        return f"\\x{ord(character) & 0xFF:x}"
    return ascii(character)[1:-1]


def printable(text: object, keep: str = "") -> str:
    """The text with its control characters spelt out, as in `\\x1b`, except those in `keep`."""
    return _CONTROL.sub(lambda found: found[0] if found[0] in keep else _spelt(found[0]), str(text))


def escape_kfp_syntax(quoted: str) -> str:
    """For text in which such syntax occurs only within JSON's or YAML's double quotes. It still reads the same."""
    return KFP_SYNTAX.sub(lambda found: f"\\u{ord(found[0]):04x}", quoted)


def json_for_kfp(values: dict[str, Any]) -> str:
    """The values must be scalars."""
    return escape_kfp_syntax(json.dumps(values))
