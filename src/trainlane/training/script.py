"""Runs a user's script as a rank, after pre-flight and in this very process.

So its exceptions, its stacks and its lease are dealt with as those of our own loop are.
"""

import atexit
import contextlib
import gc
import io
import json
import math
import os
import runpy
import signal
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any, ClassVar

import torch.distributed as dist

from trainlane import console
from trainlane.errors import InputError, TrainlaneError
from trainlane.settings import Settings
from trainlane.training import probe
from trainlane.training.monitor import RankMonitor
from trainlane.workspace import AttemptFolder, heartbeats, script_variables
from trainlane.workspace.layout import SHARED_HOST
from trainlane.workspace.records import JobSpec, Outcome, Phase

_OUTCOME_KEY = "script/outcome"


class ScriptError(Exception):
    """The script chose to exit with a failure."""


class ScriptRunner:
    current: ClassVar["ScriptRunner | None"] = None  # how `trainlane.api.join` finds its job

    def __init__(self, attempt: AttemptFolder, monitor: RankMonitor) -> None:
        self.attempt, self.monitor = attempt, monitor
        self.spec = spec = JobSpec.load(attempt.spec)
        self.settings = Settings.model_validate(spec.settings)
        run = attempt.run
        self.variables = {
            script_variables.DATASET: spec.dataset and str(run.workspace.root / spec.dataset),
            script_variables.BASE_MODEL: spec.base_model and str(run.workspace.root / spec.base_model),
            script_variables.OUTPUT: str(run.model),
            script_variables.CHECKPOINTS: str(run.checkpoints),
            script_variables.METRICS: str(attempt.path / "metrics.json"),  # an earlier attempt's must not count
        }
        self.asks_when_to_stop = self.was_told_to_stop = False
        self._has_ended = False
        self._our_handler = signal.getsignal(signal.SIGTERM)
        self._store = next(dist.rendezvous("env://", timeout=heartbeats.collective_timeout(spec)))[0]
        self.world = probe.join(attempt, self.settings, strict=True)
        dist.barrier()
        dist.destroy_process_group()  # the script makes its own

    def run(self) -> None:
        ScriptRunner.current = self
        self._set_the_scene()
        self.show_life()
        threading.Thread(target=self._watch, name="script", daemon=True).start()
        try:
            self._execute(*script_variables.expand(self.settings.train.script, self.variables))
        except SystemExit as exit:
            if exit.code not in (0, None) and not self._was_cut_short():
                raise _exit_error(exit) from exit
        self._has_ended = True
        was_cut_short = self._was_cut_short()
        _wind_up()
        self._conclude(was_cut_short)

    def show_life(self) -> None:
        """Nothing tells us a script's pace, so only `cluster.hang_seconds` can call it hung."""
        heartbeat = self.monitor.heartbeat
        heartbeat.phase = Phase.RUNNING_SCRIPT
        heartbeat.timeout = self.settings.cluster.hang_seconds or math.inf
        heartbeat.counter += 1

    def _set_the_scene(self) -> None:
        os.environ.update(self.variables)
        if SHARED_HOST in os.environ and self.world.device.type == "cuda":  # or each local node would take GPU 0
            os.environ.update(LOCAL_RANK=str(self.world.rank), LOCAL_WORLD_SIZE=str(self.world.size))
        os.register_at_fork(after_in_child=self._obey_sigterm)
        if self.settings.train.code:
            os.chdir(self.attempt.run.code)
            sys.path.insert(0, str(self.attempt.run.code))
        if self.world.rank == 0:
            console.note(f"the script's output goes to {self.attempt.log(0)}")

    def _obey_sigterm(self) -> None:
        """A pool ends its workers with it."""
        if signal.getsignal(signal.SIGTERM) is self._our_handler:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _execute(self, program: str, *arguments: str) -> None:
        if program == "-m":
            sys.argv = list(arguments)
            self._globals = runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
            return
        file = Path(program).absolute()
        if not file.is_file():
            raise InputError(f"train.script: this node has no file {file}. Check the path, and the image.")
        sys.argv = [str(file), *arguments]
        sys.path.insert(0, str(file.parent))
        self._globals = runpy.run_path(str(file), run_name="__main__")

    def _was_cut_short(self) -> bool:
        """A script that saves on SIGTERM often exits with 0, which must not pass for the end of training."""
        is_requested = self.monitor.stop_requested or self.attempt.save_request.exists()
        return self.was_told_to_stop or (is_requested and not self.asks_when_to_stop)

    def _watch(self) -> None:
        written = 0
        while not self.monitor.stop_requested:
            with contextlib.suppress(OSError):
                if self.world.rank == 0 and written != (written := self.attempt.log(0).stat().st_size):
                    self.show_life()
            time.sleep(0.2)
        if self._has_ended:
            return
        if signal.getsignal(signal.SIGTERM) is not self._our_handler:
            self.was_told_to_stop = True
            os.kill(os.getpid(), signal.SIGTERM)
        elif not self.asks_when_to_stop:  # it will save nothing, so the grace period would be wasted
            if self.world.rank == 0:
                self._leave(Outcome(finished=False, step=self.monitor.heartbeat.step))
            self._await_outcome()
            os._exit(0)

    def _conclude(self, was_cut_short: bool) -> None:
        """A rank that ends before the outcome exists counts as lost, so all wait for it."""
        self._store.set(f"script/ended/{self.world.rank}", "early" if was_cut_short else "")
        if self.world.rank == 0:
            keys = [f"script/ended/{rank}" for rank in range(self.world.size)]
            self._store.wait(keys, heartbeats.FOR_EVER)
            finished = not any(self._store.multi_get(keys))
            evaluation = read_metrics(Path(self.variables[script_variables.METRICS])) if finished else {}
            self._leave(Outcome(finished=finished, step=self.monitor.heartbeat.step, evaluation=evaluation))
        else:  # rank 0 may go on for long, and meanwhile the others must not poll the shared volume
            with contextlib.suppress(dist.DistError):  # the store may end with rank 0
                self._store.wait([_OUTCOME_KEY], heartbeats.FOR_EVER)
        self._await_outcome()

    def _leave(self, outcome: Outcome) -> None:
        self.monitor.publish()
        outcome.save(self.attempt.outcome)
        with contextlib.suppress(dist.DistError):  # the store's end wakes the others too
            self._store.set(_OUTCOME_KEY, "")

    def _await_outcome(self) -> None:
        while self.attempt.outcome not in self.attempt.path.iterdir():  # NFS remembers that a name was missing
            time.sleep(0.1)


def _exit_error(exit: SystemExit) -> Exception:
    frame = [frame for frame, _ in traceback.walk_tb(exit.__traceback__)][-1]
    if frame.f_globals["__name__"] == "argparse":
        reason = str(frame.f_locals.get("message")).partition("error: ")[2].strip()
        return InputError(f"The script refused its arguments: {reason}. Fix train.script.")
    return ScriptError(f"it exited with code {exit.code}" if isinstance(exit.code, int) else exit.code)


def _wind_up() -> None:
    """What Python does at exit. It must be done before the outcome says that the script's files are complete."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    for item in gc.get_objects():
        if type(item) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with contextlib.suppress(ValueError):  # it is closed
                item.flush()


def read_metrics(path: Path) -> dict[str, Any]:
    """The numbers in the file that a script may leave."""
    if path not in path.parent.iterdir():
        return {}
    advice = 'Have one rank write a JSON object such as {"accuracy": 0.93}.'
    try:
        values = json.loads(path.read_bytes())
    except ValueError as error:
        raise TrainlaneError(f"The script's metrics file {path} is not JSON: {error}. {advice}") from None
    if not isinstance(values, dict):
        raise TrainlaneError(f"The script's metrics file {path} holds no object. {advice}")
    numbers = {name: value for name, value in values.items() if type(value) in (int, float)}
    if broken := [name for name, value in numbers.items() if not math.isfinite(value)]:
        raise TrainlaneError(f"The script reports that {broken[0]} is {numbers[broken[0]]}, in {path}.")
    if others := [name for name in values if name not in numbers]:
        console.warn(f"left out of the script's metrics, as they are not numbers: {', '.join(others)}")
    return numbers
