"""The building blocks of the schema: field declarations and value types."""

import re
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from trainlane.settings.text import typed
from trainlane.tasks.registry import TASK_OF_MODALITY

# Each kind of data goes by the name of its first task, which stored datasets have in their keys.
IMAGE, TEXT = TASK_OF_MODALITY["images"], TASK_OF_MODALITY["text"]


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        validate_default=True,  # else a default of 0 would become 0.0 when stored, and change a dataset's key
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        protected_namespaces=(),
    )


def setting(
    default: Any, help: str, *, only: str = "", free: bool = False, keyed: bool = False, old: str = "", **limits: Any
) -> Any:
    """Declare a setting.

    `only` names the one kind of data that it applies to. `free` lets it change when a run is continued.
    `keyed` says that it shapes the shards, and so is part of a dataset's key.
    `old` lists the flags and variables that stand for it in the drop-in commands.
    """
    marks: dict[str, Any] = {"only": only, "free": free, "keyed": keyed, "old": old}
    return Field(default, description=help, json_schema_extra=marks, **limits)


def parse_size(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"(\d{1,30}(?:\.\d+)?(?:e\d\d?)?) ?(?:([kmgt])(i)?)?b?", value.strip().lower())
    if not match:
        raise ValueError("should be a size, such as 500MB or 1Gi")
    power = " kmgt".index(match[2] or " ")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def parse_list(value: Any) -> Any:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _parse_parts(value: Any) -> Any:
    words = {"true": True, "backbone": True, "false": False, "": False}
    if isinstance(value, str) and value.lower() in words:
        return words[value.lower()]
    if not isinstance(value := parse_list(value), bool | list):
        raise ValueError("should be true, false, or a list of the model's parts")
    return value or False


def _parse_digest(value: Any) -> Any:
    if isinstance(value, dict):
        for name in value:
            if "/" in name or name.startswith("."):
                raise ValueError(f"'{name}' should be a plain file name")
        return {name: _parse_digest(digest or "none") for name, digest in value.items()}
    digest = str(value).lower().removeprefix("sha256:")
    if not re.fullmatch(r"([0-9a-f]{64})?", digest):
        raise ValueError("should be a SHA-256 checksum of 64 hexadecimal digits")
    return digest


Size = Annotated[int, BeforeValidator(parse_size)]
Names = Annotated[list[str], BeforeValidator(parse_list)]
Parts = Annotated[bool | list[str], BeforeValidator(_parse_parts)]
Digests = Annotated[str | dict[str, str], BeforeValidator(_parse_digest)]
Document = Annotated[dict[str, Any], BeforeValidator(typed)]
