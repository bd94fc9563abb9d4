"""Runs checks within a budget, each in a process of its own, and keeps what is known so far on the disk.

It runs before the kit's wheels are installed, so it imports nothing of Trainlane.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from benchmarks.kit import DETAILS, DEVICE, PATIENCE, PYTHON_FILE

ROOT = Path(__file__).parents[2]
BUDGET = 510 * PATIENCE  # seconds. The rest of nine minutes is for ending processes and clearing up

_MARK = "TRAINLANE_KIT_CHECK"  # finds a check's processes, some of which leave its session or lose their parent
_KEPT_SUFFIXES, _KEPT_BYTES = (".log", ".json", ".jsonl", ".txt", ".html", ".csv"), 1 << 20
_OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
}


@dataclass(frozen=True)
class Check:
    name: str
    arguments: list[str]  # of Python
    seconds: float


class Results:
    """TITLE.json has each check's state, TITLE.log all output, and TITLE.zip the logs of the runs that were made."""

    def __init__(self, folder: Path, title: str, checks: Sequence[Check]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._summary, self._log, self._archive = (folder / f"{title}.{kind}" for kind in ("json", "log", "zip"))
        self._log.write_text("")
        self._archive.unlink(missing_ok=True)
        self.checks: dict[str, dict[str, Any]] = {check.name: {"status": "not run"} for check in checks}
        self._save()

    def _save(self) -> None:
        partial = self._summary.with_suffix(".partial")
        partial.write_text(json.dumps({"device": DEVICE, "checks": self.checks}, indent=2) + "\n")
        partial.replace(self._summary)

    def note(self, name: str, **fields: Any) -> None:
        if not fields.items() <= self.checks[name].items():
            self.checks[name] |= fields
            self._save()

    def say(self, line: str) -> None:
        with self._log.open("a", encoding="utf-8") as file:
            print(line, file=file)
        print(line, flush=True)

    def keep_logs(self, name: str, folder: Path) -> None:
        for path in folder.glob("**/runs/*/**/*"):
            if path.suffix in _KEPT_SUFFIXES and "model" not in path.parts[-2:] and path.stat().st_size < _KEPT_BYTES:
                with zipfile.ZipFile(self._archive, "a", zipfile.ZIP_DEFLATED) as archive:
                    archive.write(path, name / path.relative_to(folder))


class _Running:
    def __init__(self, check: Check, scratch: Path, variables: dict[str, str], results: Results) -> None:
        self.check, self._results, self._began = check, results, time.monotonic()
        self._folder = Path(tempfile.mkdtemp(dir=scratch, prefix=""))  # short, as sockets' paths are limited
        self._details, self._output, self._shown = self._folder / "details.json", self._folder / "output", 0
        own = {_MARK: str(self._folder), "TMPDIR": str(self._folder), DETAILS: str(self._details)}
        with self._output.open("wb") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-u", *check.arguments],
                cwd=ROOT,
                env=variables | own,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        results.note(check.name, status="running")

    def status(self) -> str:
        self._pass_on(whole_lines=True)
        if (code := self._process.poll()) is not None:
            return "failed" if code else "passed"
        return "timed out" if time.monotonic() - self._began > self.check.seconds * PATIENCE else "running"

    def _pass_on(self, *, whole_lines: bool) -> None:
        with self._output.open("rb") as file:
            file.seek(self._shown)
            new = file.read(_KEPT_BYTES)
        if whole_lines and len(new) < _KEPT_BYTES:
            new = new[: new.rfind(b"\n") + 1]
        self._shown += len(new)
        if lines := [f"[{self.check.name}] {line}" for line in new.decode(errors="replace").splitlines() if line]:
            self._results.say("\n".join(lines))
        with contextlib.suppress(OSError, ValueError):  # there may be none, or half of one
            self._results.note(self.check.name, details=json.loads(self._details.read_bytes()))

    def _kill(self) -> bool:
        """Tells whether there was anything left."""
        found = False
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if process.environ().get(_MARK) == str(self._folder):
                    process.kill()
                    found = True
        return found

    def end(self, status: str) -> None:
        self._process.kill()
        # One may have been starting another. One that is stuck in the driver must not hold us up.
        deadline = time.monotonic() + 2
        while self._kill() and time.monotonic() < deadline:
            time.sleep(0.05)
        self._process.poll()
        self._pass_on(whole_lines=False)
        self._results.note(self.check.name, status=status, seconds=round(time.monotonic() - self._began, 1))
        with contextlib.suppress(OSError):
            self._results.keep_logs(self.check.name, self._folder)


def run(
    checks: Sequence[Check], results: Results, scratch: Path, variables: dict[str, str], at_once: int, deadline: float
) -> None:
    """Start the checks in their order, and go on after a failure."""
    waiting, running, why = list(checks), [], "interrupted"
    try:
        while (waiting or running) and time.monotonic() < deadline:
            while waiting and len(running) < at_once:
                running.append(_Running(waiting.pop(0), scratch, variables, results))
            time.sleep(0.1)
            for one in list(running):
                if (status := one.status()) != "running":
                    one.end(status)
                    running.remove(one)
        why = "out of time"
    finally:
        for one in running:
            one.end(why)


def _install(kit: Path, site: Path, results: Results) -> None:
    if not (kit / PYTHON_FILE).exists():
        results.say(f"There is no kit in {kit}, so {sys.executable} must have every package itself.")
        return
    wanted, found = (kit / PYTHON_FILE).read_text().strip(), sysconfig.get_python_version()
    if wanted != found:
        raise RuntimeError(f"The kit is for Python {wanted}, and this is {found}. Run make gpu-kit KIT_PYTHON={found}.")
    pip = [sys.executable, "-m", "pip", "--isolated", "install", "--disable-pip-version-check", "-q"]
    options = ["--no-index", "--no-deps", "--no-compile", "--no-cache-dir", "--target", site]
    done = subprocess.run([*pip, *options, *kit.glob("*.whl")], capture_output=True, text=True, timeout=120)
    if done.returncode:
        raise RuntimeError(f"The kit could not be installed:\n{done.stderr}")


def _variables(scratch: Path) -> dict[str, str]:
    paths = [ROOT / "src", scratch / "site", os.environ.get("PYTHONPATH")]
    variables = os.environ | _OFFLINE | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, paths)))}
    # Dozens of processes import torch. Without bytecode, each would take several times as long.
    variables.pop("PYTHONDONTWRITEBYTECODE", None)
    torch = importlib.util.find_spec("torch")
    if torch and torch.cached and not Path(torch.cached).exists():
        variables["PYTHONPYCACHEPREFIX"] = str(scratch / "bytecode")  # its own folder may be read-only
    return variables


def main(title: str, checks: Sequence[Check], *, at_once: int) -> None:
    began = time.monotonic()
    parser = argparse.ArgumentParser(title)
    parser.add_argument("--kit", type=Path, required=True)
    parser.add_argument("--results", type=Path, required=True)
    parser.add_argument("names", nargs="*", metavar="CHECK")
    options, known = parser.parse_args(), {check.name: check for check in checks}
    if unknown := [name for name in options.names if name not in known]:
        sys.exit(f"There is no check {', '.join(unknown)}. Choose from {', '.join(known)}.")
    checks = [known[name] for name in dict.fromkeys(options.names or known)]
    results = Results(options.results, title, checks)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="kit-", ignore_cleanup_errors=True) as scratch:
        try:
            _install(options.kit, Path(scratch, "site"), results)
            run(checks, results, Path(scratch), _variables(Path(scratch)), at_once, began + BUDGET)
        except (RuntimeError, subprocess.TimeoutExpired, KeyboardInterrupt) as error:
            results.say(str(error))
        results.say(f"\n{title} on {DEVICE} took {time.monotonic() - began:.0f} s. See {options.results}/{title}.*")
        for name, check in results.checks.items():
            seconds = f"{check['seconds']:4.0f} s" if "seconds" in check else ""
            results.say(f"  {name:14} {check['status']:12}{seconds}".rstrip())
    sys.exit(any(check["status"] != "passed" for check in results.checks.values()))
