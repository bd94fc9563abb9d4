"""How long a job may stand still, and how ranks other than the first say that it waits for them."""

import contextlib
from datetime import timedelta
from pathlib import Path

from trainlane.workspace.layout import AttemptFolder
from trainlane.workspace.records import Heartbeat, JobSpec

FOR_EVER = timedelta(days=20)  # in milliseconds, it still fits 32 bits
_SLOW_SECONDS = 900
_COMPILING_SECONDS = 3600
_PROGRESS = "rank-{}.progress.json"


def slow_seconds(spec: JobSpec | None) -> float:
    """The timeout of starting, saving, exporting and a new shape, whose pace no earlier step foretells."""
    if spec is None:
        return _SLOW_SECONDS
    compiles, cluster = spec.settings["train"]["compile"], spec.settings["cluster"]
    may_compile = compiles is True or (compiles == "auto" and cluster["accelerator"] != "cpu")
    usual = _COMPILING_SECONDS if may_compile else _SLOW_SECONDS
    return float(max(usual, cluster["hang_seconds"] or 0) * 2**spec.hangs)


def collective_timeout(spec: JobSpec) -> timedelta:
    """The watchdog can tell a long phase from a hang, and a collective cannot. So it gives up only where none looks."""
    has_pace = not spec.settings["train"]["script"] or spec.settings["cluster"]["hang_seconds"]
    if spec.is_followed and has_pace:
        return FOR_EVER
    return timedelta(seconds=min(2 * slow_seconds(spec), FOR_EVER.total_seconds()))


def progress_file(attempt: AttemptFolder, rank: int) -> Path:
    """A rank's heartbeat as it was during its last long piece of work."""
    return attempt.path / _PROGRESS.format(rank)


def progress_of_others(attempt: AttemptFolder) -> list[Heartbeat]:
    return [found for path in sorted(attempt.path.glob(_PROGRESS.format("*"))) if (found := Heartbeat.peek(path))]


def remove_progress(attempt: AttemptFolder) -> None:
    for path in attempt.path.glob(_PROGRESS.format("*")):
        with contextlib.suppress(OSError):
            path.unlink()
