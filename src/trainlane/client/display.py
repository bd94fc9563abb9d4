"""Shows a run as steps, notes and progress bars, or as plain lines where there is no terminal."""

import contextlib
import io
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO, cast

from rich.console import Console
from rich.padding import Padding
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    ProgressColumn,
    SpinnerColumn,
    TextColumn,
    TimeRemainingColumn,
)
from rich.text import Text

from trainlane import console
from trainlane.console import Event

_PLAIN_SECONDS = 5


class Display:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._terminal = Console(file=stream, highlight=False, force_jupyter=False) if stream.isatty() else None
        self._bar: Progress | None = None
        self._last_plain = 0.0

    def show(self, event: Event) -> None:
        with contextlib.suppress(OSError):  # a reader that has gone is no reason to abandon the work
            self._show(event)

    def _show(self, event: Event) -> None:
        if event.kind == "progress":
            self._progress(event)
        elif event.kind == "step":
            self.close()
            self._line(event.text, "bold", 0)
        elif event.kind == "warning":
            self._line(f"warning: {event.text}", "yellow", 2)
        elif event.kind == "note":
            self._line(event.text, "", 2)
        if self._terminal and self._bar is None:
            self._bar = self._new_bar(TextColumn(" "), SpinnerColumn())
            self._bar.add_task("", total=None)
            self._bar.start()

    def _new_bar(self, *columns: ProgressColumn) -> Progress:
        # Standard output may be JSON or a stage's log, so a bar leaves it alone.
        return Progress(*columns, console=self._terminal, transient=True, refresh_per_second=4, redirect_stdout=False)

    def _line(self, text: str, style: str, indent: int) -> None:
        text = "".join(character if character.isprintable() else " " for character in text)
        if self._terminal:
            self._terminal.print(Padding(Text(text, style), (0, 0, 0, indent), expand=False))
        else:
            print(" " * indent + text, file=self._stream, flush=True)

    def _progress(self, event: Event) -> None:
        is_bytes = event.text in ("downloading", "copying")
        amount = "" if is_bytes else f" {event.done:,}/{event.total:,}"
        is_done = event.done == event.total
        if is_done or (not self._terminal and time.monotonic() - self._last_plain >= _PLAIN_SECONDS):
            self._last_plain = time.monotonic()
            self.close()
            self._line(f"{event.text}{amount} {event.detail}".rstrip(), "dim", 2)
        elif self._terminal:
            if self._bar is None or self._bar.tasks[0].description != event.text:
                self.close()
                self._bar = self._new_bar(
                    TextColumn("  {task.description}"),
                    BarColumn(16),
                    *([] if is_bytes else [MofNCompleteColumn()]),
                    TimeRemainingColumn(compact=True),
                    TextColumn("{task.fields[detail]}", markup=False),
                )
                self._bar.add_task(event.text, total=event.total or None, completed=event.done, detail="")
                self._bar.start()
            self._bar.update(self._bar.task_ids[0], completed=event.done, detail=event.detail)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None


@contextlib.contextmanager
def shown_on_stderr() -> Iterator[None]:
    """Display what a stage reports while it runs in this process."""
    with contextlib.closing(Display(sys.stderr)) as display, console.sent_to(display.show):
        yield


class _Output(io.TextIOBase):
    def __init__(self, display: Display, log: Path) -> None:
        self._display, self._log, self._rest = display, log, ""

    def write(self, text: str) -> int:
        with contextlib.suppress(OSError), self._log.open("a", encoding="utf-8") as file:
            file.write(text)
        *lines, self._rest = (self._rest + text).split("\n")
        for event in filter(None, map(console.parse, lines)):
            self._display.show(event)
        return len(text)


@contextlib.contextmanager
def output_shown_on_stderr(log: Path) -> Iterator[None]:
    """For a stage that also passes on its nodes' output. All of that goes to the log, and none to standard output."""
    with (
        contextlib.closing(Display(sys.stderr)) as display,
        contextlib.redirect_stdout(cast(TextIO, _Output(display, log))),
    ):
        yield
