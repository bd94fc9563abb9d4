"""The variables from which a user's script learns its folders. They may also stand in its arguments."""

import re
from collections.abc import Iterable, Mapping

from trainlane.errors import InputError
from trainlane.redaction import signed_forms

DATASET = "TRAINLANE_DATASET"
BASE_MODEL = "TRAINLANE_BASE_MODEL"
OUTPUT = "TRAINLANE_OUTPUT"
CHECKPOINTS = "TRAINLANE_CHECKPOINTS"
METRICS = "TRAINLANE_METRICS"

_ALL = (DATASET, BASE_MODEL, OUTPUT, CHECKPOINTS, METRICS)
_USE = re.compile(r"\$(\{)?(?P<name>TRAINLANE_\w+)(?(1)\})")


def check(arguments: Iterable[str]) -> None:
    for name in (use["name"] for word in arguments for use in _USE.finditer(word)):
        if name not in _ALL:
            raise InputError(f"train.script uses ${name}, which is not set. There are {', '.join(_ALL)}.")


def _signed(word: str) -> str:
    return re.sub(r"https?://.*", lambda url: next(iter(signed_forms(url[0])), url[0]), word)


def expand(arguments: Iterable[str], values: Mapping[str, str]) -> list[str]:
    """Also gives a URL its signature back, which the settings do not hold."""
    return [_USE.sub(lambda use: values[use["name"]], _signed(word)) for word in arguments]
