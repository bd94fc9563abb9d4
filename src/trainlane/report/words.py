"""Figures and foreign text as the report shows them."""

import re
import time
from dataclasses import dataclass

from trainlane.redaction import redact
from trainlane.workspace.observations import Level

_UNPRINTABLE = re.compile(r"\x1b\[[\d;]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_SHARES = {  # beside those that end in `accuracy`
    "macro_f1": "macro F1",
    "min_class_recall": "lowest class recall",
    "exact_match": "exact match",
    "last_number": "last-number match",
    "json_match": "JSON match",
    "tool_call_match": "tool-call match",
}


@dataclass(frozen=True)
class Statement:
    """One part of the verdict."""

    topic: str
    headline: str
    text: str
    advice: str = ""
    level: Level | None = None  # None where it is neither good nor bad

    def __str__(self) -> str:
        return f"{self.text} {self.advice}".strip()


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]
    note: str = ""

    def trimmed(self) -> "Table":
        """Without the columns that are empty throughout."""
        kept = [index for index in range(len(self.header)) if any(row[index] for row in self.rows)]
        return Table([self.header[i] for i in kept], [[row[i] for i in kept] for row in self.rows], self.note)


def printable(text: str) -> str:
    return _UNPRINTABLE.sub("", text)


def number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def shortened(value: object, limit: int) -> str:
    """Without its middle, if it is long. Secrets go first, as half of one would no longer be found."""
    text = redact(str(value))
    return text if len(text) <= limit else f"{text[: limit // 2]} ... {text[5 - limit // 2 :]}"


def capitalized(text: str) -> str:
    return text[:1].upper() + text[1:]


def _parts(name: str) -> tuple[str, str]:
    """Whose figure it is, and of which metric."""
    return (name[:5], name[5:]) if name.startswith(("base_", "eval_")) else ("", name)


def is_share(name: str, *values: float) -> bool:
    return (name.endswith("accuracy") or _parts(name)[1] in _SHARES) and all(0 <= value <= 1 for value in values)


def score(name: str, value: float) -> str:
    return f"{value:.2%}" if is_share(name, value) else number(value)


def label(name: str) -> str:
    before, metric = _parts(name)
    return (before + _SHARES.get(metric, metric)).replace("top5", "top-5").replace("_", " ")


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.{1 if seconds < 0.01 else 0}f} ms"
    if seconds < 100:
        return f"{seconds:.{1 if seconds < 10 else 0}f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(seconds))


def setting_text(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key}: {setting_text(item)}" for key, item in value.items())
    if isinstance(value, list):
        return ", ".join(map(setting_text, value))
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
