"""One run of the real command on two nodes, with faults in it."""

import contextlib
import dataclasses
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.faults.actions import Fault, Injector
from benchmarks.faults.watch import processes, wait_for
from trainlane import host
from trainlane.workspace import Workspace
from trainlane.workspace.files import sha256_of

STAGES = ("download", "shard", "train", "save", "export")
SETTINGS = [
    *("cluster.nodes=2", "cluster.accelerator=cpu", "data.augment=crop-flip", "data.shard_size=100kB"),
    *("train.batch_size=8", "train.epochs=3", "train.save_steps=3", "train.log_steps=1"),
]
_PATIENCE = 400  # seconds, after which a run counts as hung


@dataclass
class Ending:
    codes: list[int] = field(default_factory=list)  # of the command: once, and again after each error
    error: str = ""
    weights: str = ""
    attempts: list[dict[str, Any]] = field(default_factory=list)
    injected: list[Fault] = field(default_factory=list)
    moments: dict[str, int] = field(default_factory=dict)
    seconds: float = 0


class Trial:
    def __init__(self, folder: Path, source: str, *faults: Fault) -> None:
        self.space, self._faults, self._source = Workspace.at(folder / "workspace"), faults, source
        self._run, self._signals = self.space.run("run"), folder / "signals"
        self._output, self._errors = folder / "output", folder / "errors"
        self._injector = Injector(self.space, self._signals)
        self._due: dict[str, Fault] = {}

    def run(self) -> Ending:
        """Raises if the run hangs, leaves a process behind, or fails without a fault or without one clear message."""
        ending, began = Ending(), time.monotonic()
        self._signals.mkdir(parents=True)
        for fault in self._faults:
            self._schedule(fault)
        with self._own_disk():
            while self._try_once(ending):
                assert len(ending.codes) <= len(ending.injected), ending.error
                self._injector.repair()
            ending.seconds = time.monotonic() - began
            ending.weights = sha256_of(self._run.model / "model.safetensors")
            ending.attempts = json.loads(self._run.result.read_text())["attempts"]
        ending.moments = {stage: (self._signals / stage).stat().st_size for stage in STAGES}
        return ending

    def _schedule(self, fault: Fault) -> None:
        if (moment := f"{fault.stage}-{fault.moment}") in self._due:
            return self._schedule(dataclasses.replace(fault, moment=fault.moment + 1))
        self._due[moment] = fault
        return (self._signals / f"due-{moment}").touch()

    def _try_once(self, ending: Ending) -> int:
        command = self._start()

        def has_ended() -> bool:
            for held in self._signals.glob("held-*"):
                fault = self._due[held.name.removeprefix("held-")]
                if command.poll() is None and self._injector.inject(fault, command.pid):
                    ending.injected.append(fault)
                else:
                    self._schedule(dataclasses.replace(fault, moment=(self._signals / fault.stage).stat().st_size + 1))
                held.unlink()
            return command.poll() is not None

        try:
            wait_for(has_ended, _PATIENCE)
            wait_for(lambda: has_ended() and not (self._signals / "stall").exists())
            wait_for(lambda: has_ended() and not processes(self.space), 60)
        finally:
            host.send([*(host.family(command.pid) if command.poll() is None else []), *processes(self.space)])
        output, error = self._output.read_text(), self._errors.read_text()
        ending.codes.append(command.returncode)
        ending.error = error.strip() or ending.error
        assert "Traceback" not in output + error, output + error
        assert command.returncode <= 0 or error.startswith("error: "), error
        return command.returncode

    @contextlib.contextmanager
    def _own_disk(self) -> Iterator[None]:
        if not any("fill the disk" in fault.action for fault in self._faults):
            yield
            return
        self.space.root.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=400m", "faults", self.space.root], check=True)
        try:
            yield
        finally:
            subprocess.run(["umount", "--lazy", self.space.root], check=True)

    def _start(self) -> subprocess.Popen[bytes]:
        variables = {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).parent / "site"), os.getenv("PYTHONPATH")])),
            "FAULT_FOLDER": str(self._signals),
            "FAULT_WORKSPACE": str(self.space.root),
        }
        arguments = ["run", "quickstart", f"data.source={self._source}", *SETTINGS, "--name", "run"]
        with self._output.open("w") as output, self._errors.open("w") as errors:
            return subprocess.Popen(
                [sys.executable, "-m", "trainlane", *arguments, "--workspace", self.space.root],
                env=os.environ | variables,
                stdout=output,
                stderr=errors,
            )
