"""Lines meant for the user, marked so that a terminal can pick them out of a step's log.

The same lines read well as they are, so a pod's log needs no second format.
"""

import contextlib
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from trainlane.errors import TrainlaneError
from trainlane.escaping import printable
from trainlane.redaction import safe_line

_LINE = re.compile(r"\[trainlane (step|note|warning|progress|error)(?: (\d+))?\] ?(.*)", re.DOTALL)
_PROGRESS = re.compile(r"(.+?) (\d+)/(\d+) ?(.*)", re.DOTALL)

Kind = Literal["step", "note", "warning", "progress", "error"]


@dataclass(frozen=True)
class Event:
    """One marked line."""

    kind: Kind
    text: str
    exit_code: int = 0
    done: int = 0
    total: int = 0
    detail: str = ""


def parse(line: str) -> Event | None:
    """Read a marked line back. Any other line gives None."""
    match = _LINE.fullmatch(line.rstrip("\r\n"))
    if not match:
        return None
    kind, code, text = match.groups()
    if kind == "progress" and (parts := _PROGRESS.fullmatch(text)):
        return Event("progress", parts[1], done=int(parts[2]), total=int(parts[3]), detail=parts[4])
    return Event(kind, text, exit_code=int(code or 0))  # type: ignore[arg-type]


def write(text: str) -> None:
    """Pass text to standard output at once. A reader that has gone must not prevent cleaning up."""
    try:
        sys.stdout.write(text.encode(errors="backslashreplace").decode())
        sys.stdout.flush()
    except OSError:
        pass


_listeners: list[Callable[[Event], None]] = []


@contextlib.contextmanager
def sent_to(listener: Callable[[Event], None]) -> Iterator[None]:
    """Hand events to a function instead of printing them."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def _emit(kind: str, *lines: str) -> None:
    for line in (f"[trainlane {kind}] {safe_line(line)}\n" for line in lines):
        if _listeners and (event := parse(line)):
            _listeners[-1](event)
        else:
            write(line)


def step(name: str) -> None:
    _emit("step", name)


def note(*lines: str) -> None:
    _emit("note", *lines)


def warn(*lines: str) -> None:
    _emit("warning", *lines)


def error(failure: TrainlaneError) -> None:
    _emit(f"error {failure.exit_code}", *failure.args)


class Progress:
    """Reports often at first and then more rarely, so that a run of days leaves a short log."""

    def __init__(self, label: str, total: int) -> None:
        self.label, self.total = label, total
        self._started = self._shown = time.monotonic()

    def update(self, done: int, detail: str = "") -> None:
        now = time.monotonic()
        if done == self.total or now - self._shown >= min(max((now - self._started) / 50, 0.5), 30):
            self._shown = now
            _emit("progress", f"{self.label} {done}/{self.total} {detail}".rstrip())


def headline(evaluation: Mapping[str, Any]) -> str:
    """An evaluation's main figures in a few words."""
    forms = {
        "accuracy": "accuracy {:.4f}",
        "reward_accuracy": "reward accuracy {:.4f}",
        "macro_f1": "macro F1 {:.4f}",
        "top5_accuracy": "top-5 {:.4f}",
        "perplexity": "perplexity {:.3f}",
        "loss": "loss {:.4f}",
    }
    is_language = "perplexity" in evaluation

    def text(name: str) -> str:
        value, base = evaluation[name], evaluation.get(f"base_{name}")
        figure = forms[name].format(value) if name in forms else f"{printable(name)} {value:.4g}"
        return f"{figure} (base {base:.4g})" if is_language and name != "loss" and isinstance(base, float) else figure

    others = [
        name
        for name, value in evaluation.items()
        if isinstance(value, float)
        and name not in (*forms, "min_class_recall")
        and not name.startswith(("base_", "adapter_"))
    ]
    known = [name for name in forms if name in evaluation]
    has_few_classes = isinstance(classes := evaluation.get("per_class"), list) and len(classes) <= 5
    if has_few_classes or evaluation.get("top5_accuracy") == 1:  # most callers have only the plain numbers
        known = [name for name in known if name != "top5_accuracy"]
    # A language model's answers say more than its perplexity.
    return ", ".join(map(text, others[:3] + known if is_language else known + others[:3]))


def size(count: float) -> str:
    """Bytes, as people read them."""
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.0f} {unit}" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"


def memory(count: float) -> str:
    """Bytes in the units that memory is sold and requested in."""
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.0f} MiB"


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def some(names: Sequence[str], limit: int = 5) -> str:
    """The first of them, and how many more there are."""
    return ", ".join(names[:limit]) + (f" and {len(names) - limit:,} more" if len(names) > limit else "")
