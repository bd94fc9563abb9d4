"""What can be done to a run."""

import contextlib
import os
import shutil
import signal
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.faults.watch import processes
from trainlane import host
from trainlane.workspace import Workspace

_SWITCHES = {"stall the volume": "stall", "API outage": "outage"}


@dataclass(frozen=True)
class Fault:
    stage: str
    moment: int  # which of the stage's file operations
    action: str  # or two, joined by " + "
    node: int = 0
    seconds: int = 0  # of a stall or an outage

    def __str__(self) -> str:
        lasting = f" for {self.seconds} s" if any(name in self.action for name in _SWITCHES) else ""
        return f"{self.stage} {self.moment}: {self.action}{lasting}"


class Injector:
    def __init__(self, space: Workspace, signals: Path) -> None:
        self._space, self._signals, self._run = space, signals, space.run("run")
        self._ballast = space.root / "ballast"
        self._timers: list[threading.Timer] = []

    def inject(self, fault: Fault, command: int) -> bool:
        """False, with nothing done, where an earlier fault has left nothing to hit."""
        actions = fault.action.split(" + ")
        targets = [self._target(action, (fault.node + index) % 2, command) for index, action in enumerate(actions)]
        if any(target and not target[0] for target in targets):
            return False
        for action, target in zip(actions, targets, strict=True):
            if action in _SWITCHES:
                (switch := self._signals / _SWITCHES[action]).touch()
                self._timers.append(threading.Timer(fault.seconds, switch.unlink, [True]))
                self._timers[-1].start()
            elif action == "fill the disk":
                with contextlib.suppress(OSError), self._ballast.open("ab") as file:
                    file.write(bytes(shutil.disk_usage(self._space.root).free))
            elif target:
                host.send(*target)
        if any(target and target[1] != signal.SIGKILL for target in targets):
            time.sleep(1)  # the held run would otherwise be over before it has heard
        if "cut a checkpoint" in actions:
            time.sleep(0.2)
            file = self._run.checkpoint(self._run.checkpoint_steps()[-1]) / f"__{fault.node}_0.distcp"
            os.truncate(file, file.stat().st_size // 2)
        return True

    def repair(self) -> None:
        """As a person would before running the command again."""
        self._ballast.unlink(missing_ok=True)
        for timer in self._timers:
            timer.join()

    def _target(self, action: str, node: int, command: int) -> tuple[list[psutil.Process], int] | None:
        if action == "fill the disk" or action in _SWITCHES:
            return None
        rank = processes(self._space, "trainlane.training", RANK=node)
        supervisor = processes(self._space, "trainlane.node", PET_NODE_RANK=node)
        everything = host.family(command)
        return {
            "kill a rank": (rank, signal.SIGKILL),
            "freeze a rank": (rank, signal.SIGSTOP),
            "kill a node": ([p for root in supervisor for p in host.family(root.pid)], signal.SIGKILL),
            "kill the node command": (supervisor, signal.SIGKILL),
            "SIGTERM to a node": (supervisor, signal.SIGTERM),
            "SIGUSR1 to a node": (supervisor, signal.SIGUSR1),
            "kill the step": (processes(self._space, "kfp.dsl.executor_main"), signal.SIGKILL),
            "kill everything": (everything, signal.SIGKILL),
            "cut a checkpoint": (everything if self._run.checkpoint_steps() else [], signal.SIGKILL),
            "Ctrl-C": (everything[:1], signal.SIGINT),
        }[action]
