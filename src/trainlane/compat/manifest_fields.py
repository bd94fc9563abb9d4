"""Reads a manifest while keeping track, so that no field can be dropped without a word."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from trainlane.errors import InputError
from trainlane.settings.text import MAX_BYTES

_KINDS = {dict: "a mapping", list: "a list", int: "a whole number", bool: "true or false"}


def as_text(value: Any) -> str:
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


@dataclass
class Draft:
    """The recipe so far, under dotted keys."""

    origin: str
    values: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    pvc_mount: tuple[str, str] | None = None  # where the job saw the workspace's PVC, and which folder of it
    repeated: int = 0  # characters

    def repeat(self, text: str, what: str) -> str:
        """Count a text that the manifest refers to. Like aliases, references can multiply it without limit."""
        self.repeated += len(text)
        if self.repeated > MAX_BYTES:
            raise InputError(
                f"{self.origin}: with {what[:100]}, references to variables and volumes add over {MAX_BYTES:,} "
                "characters, which is the limit. Use fewer of them, or shorter values."
            )
        return text

    def put(self, key: str, value: Any) -> None:
        if value not in (None, "", [], {}):
            self.values[key] = value

    def note(self, text: str) -> None:
        self.notes.append(text)


class Fields:
    def __init__(self, values: Any, path: str, origin: str) -> None:
        if not isinstance(values, dict):
            raise InputError(f"{origin}: {path} should be a mapping.")
        self.values, self.path, self.origin = values, path, origin
        self._read: set[str] = set()
        self._inner: dict[str, list[Fields]] = {}

    def __contains__(self, name: str) -> bool:
        return self.values.get(name) is not None

    def _place(self, name: str) -> str:
        return f"{self.path}.{name}".lstrip(".")

    def skip(self, *names: str) -> None:
        self._read.update(names)

    def take(self, name: str, kind: type, default: Any) -> Any:
        self.skip(name)
        if name in self and not isinstance(self.values[name], kind):
            raise InputError(f"{self.origin}: {self._place(name)} should be {_KINDS[kind]}.")
        return self.values[name] if name in self else default

    def text(self, name: str) -> str:
        self.skip(name)
        return as_text(self.values.get(name))

    def texts(self, name: str) -> dict[str, str]:
        return {key: as_text(value) for key, value in self.take(name, dict, {}).items()}

    def words(self, name: str) -> list[str]:
        return [as_text(value) for value in self.take(name, list, [])]

    def section(self, name: str) -> "Fields":
        if name not in self._inner:
            self._inner[name] = [Fields(self.take(name, dict, {}), self._place(name), self.origin)]
        return self._inner[name][0]

    def items(self, name: str) -> list["Fields"]:
        listed = enumerate(self.take(name, list, []))
        self._inner[name] = [Fields(item, f"{self._place(name)}[{index}]", self.origin) for index, item in listed]
        return self._inner[name]

    def unread(self) -> Iterator[str]:
        for name in self.values:
            if name not in self._read and self.values[name] not in (None, "", [], {}):
                yield self._place(name)
            for inner in self._inner.get(name, []):
                yield from inner.unread()
