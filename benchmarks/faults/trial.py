"""One run of the real command on two nodes, with one fault in it."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from benchmarks.faults.watch import processes, wait_for
from trainlane import host
from trainlane.workspace import Workspace
from trainlane.workspace.files import sha256_of

STAGES = ("download", "shard", "train", "save", "export")
SETTINGS = [
    *("cluster.nodes=2", "cluster.accelerator=cpu", "data.augment=crop-flip", "data.shard_size=100kB"),
    *("train.batch_size=8", "train.epochs=3", "train.save_steps=3", "train.log_steps=1"),
]
_PATIENCE = 600  # seconds, after which a run counts as hung


@dataclass(frozen=True)
class Fault:
    stage: str = ""
    moment: int = 0  # which of the stage's file operations
    action: str = ""
    node: int = 0


@dataclass
class Ending:
    codes: list[int] = field(default_factory=list)  # of the command: once, or again after an error
    error: str = ""
    output: str = ""
    weights: str = ""
    attempts: list[dict[str, Any]] = field(default_factory=list)
    injected: float = 0
    moments: dict[str, int] = field(default_factory=dict)


class Trial:
    def __init__(self, folder: Path, source: str, fault: Fault) -> None:
        self.space, self._fault, self._source = Workspace.at(folder / "workspace"), fault, source
        self._run, self._signals = self.space.run("run"), folder / "signals"
        self._ballast = self.space.root / "ballast"

    def run(self) -> Ending:
        """Raises if the run hangs, leaves a process behind, or fails without one clear message."""
        ending = Ending()
        self._signals.mkdir(parents=True)
        with self._own_disk():
            command = self._start()
            try:
                if self._fault.action:
                    wait_for(lambda: (self._signals / "held").exists() or command.poll() is not None, _PATIENCE)
                    assert command.poll() is None, f"the moment never came: {command.communicate()}"
                    ending.injected = time.time()
                    self._inject(command)
                    (self._signals / "held").rmdir()
                self._finish(command, ending)
                if command.returncode:
                    self._ballast.unlink(missing_ok=True)
                    self._finish(command := self._start(), ending)
                assert command.returncode == 0, ending.error
                wait_for(lambda: not processes(self.space), 30)
            finally:
                host.send([*host.family(command.pid) * (command.poll() is None), *processes(self.space)])
            ending.weights = sha256_of(self._run.model / "model.safetensors")
            ending.attempts = json.loads(self._run.result.read_text())["attempts"]
        ending.moments = {stage: (self._signals / stage).stat().st_size for stage in STAGES}
        return ending

    @contextlib.contextmanager
    def _own_disk(self) -> Iterator[None]:
        if self._fault.action != "fill the disk":
            yield
            return
        self.space.root.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=400m", "faults", self.space.root], check=True)
        try:
            yield
        finally:
            subprocess.run(["umount", "--lazy", self.space.root], check=True)

    def _start(self) -> subprocess.Popen[str]:
        variables = {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).parent / "site"), os.getenv("PYTHONPATH")])),
            "FAULT_FOLDER": str(self._signals),
            "FAULT_MOMENT": f"{self._fault.stage} {self._fault.moment}",
            "FAULT_WORKSPACE": str(self.space.root),
        }
        arguments = ["run", "quickstart", f"data.source={self._source}", *SETTINGS, "--name", "run"]
        return subprocess.Popen(
            [sys.executable, "-m", "trainlane", *arguments, "--workspace", self.space.root],
            env=os.environ | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def _finish(self, command: subprocess.Popen[str], ending: Ending) -> None:
        output, error = command.communicate(timeout=_PATIENCE)
        ending.codes.append(command.returncode)
        ending.output, ending.error = ending.output + output, error.strip() or ending.error
        assert "Traceback" not in output + error, output + error
        assert command.returncode <= 0 or error.startswith("error: "), error

    def _inject(self, command: subprocess.Popen[str]) -> None:
        action, node = self._fault.action, self._fault.node
        rank = processes(self.space, "trainlane.training", RANK=node)
        supervisor = processes(self.space, "trainlane.node", PET_NODE_RANK=node)
        targets: dict[str, tuple[list[psutil.Process], int]] = {
            "kill a rank": (rank, signal.SIGKILL),
            "freeze a rank": (rank, signal.SIGSTOP),
            "kill a node": ([p for root in supervisor for p in host.family(root.pid)], signal.SIGKILL),
            "kill the node command": (supervisor, signal.SIGKILL),
            "SIGTERM to a node": (supervisor, signal.SIGTERM),
            "SIGUSR1 to a node": (supervisor, signal.SIGUSR1),
            "kill the step": (processes(self.space, "kfp.dsl.executor_main"), signal.SIGKILL),
            "kill everything": (host.family(command.pid), signal.SIGKILL),
            "cut a checkpoint": (host.family(command.pid), signal.SIGKILL),
            "Ctrl-C": (host.family(command.pid)[:1], signal.SIGINT),
        }
        if action == "fill the disk":
            with contextlib.suppress(OSError), self._ballast.open("wb") as file:
                file.write(bytes(shutil.disk_usage(self.space.root).free))
            return
        victims, number = targets[action]
        assert victims, f"there is nothing to {action}"
        host.send(victims, number)
        if number != signal.SIGKILL:
            time.sleep(1)  # the held run would otherwise be over before it has heard
        if action == "cut a checkpoint":
            time.sleep(0.2)
            file = self._run.checkpoint(self._run.checkpoint_steps()[-1]) / f"__{node}_0.distcp"
            os.truncate(file, file.stat().st_size // 2)
