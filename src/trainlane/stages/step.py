"""What every step shares: the claim on the run's folder, and the way that it fails."""

import contextlib
import os
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Iterator
from dataclasses import dataclass

from filelock import Timeout

from trainlane import console, host
from trainlane.errors import Detached, Interrupted, RunConflict, TrainlaneError, explain
from trainlane.escaping import printable
from trainlane.launch.kubernetes import here
from trainlane.redaction import redact
from trainlane.settings import Settings
from trainlane.stages import results, tracking
from trainlane.stages.pointers import Ticket
from trainlane.workspace import RunFolder, Workspace
from trainlane.workspace.files import lock, refresh
from trainlane.workspace.records import Plan


@dataclass(frozen=True)
class Step:
    workspace: Workspace
    run: RunFolder
    settings: Settings


@contextlib.contextmanager
def reporting(name: str) -> Iterator[None]:
    """End the step's process with one message and the right exit code, whatever goes wrong."""
    os.umask(0o002)  # pods of other UIDs in our group write here too
    if here.is_step() and not os.access(os.environ.get("HOME", "/"), os.W_OK):  # as under an arbitrary UID
        os.environ["HOME"] = tempfile.gettempdir()
    console.step(name)
    try:
        with host.interruptible():
            yield
    except Exception as error:
        known = explain(error)
        if known is None:
            print(printable(redact(traceback.format_exc()), keep="\n"), file=sys.stderr)
            known = TrainlaneError(f"The {name} step failed with {error!r}. Its log has the traceback.")
        console.error(known)
        sys.exit(known.exit_code)


def already_running(run: RunFolder) -> RunConflict:
    return RunConflict(
        f"The run {run.name} is already running. Wait for it, end it with `trainlane stop`, or use another name."
    )


@contextlib.contextmanager
def claim(run: RunFolder, wait: float) -> Iterator[None]:
    guard = lock(run.step_lock)
    try:
        guard.acquire(timeout=wait)
    except Timeout:
        raise already_running(run) from None
    try:
        yield
    finally:
        guard.release()


@contextlib.contextmanager
def stoppable(run: RunFolder, *, at_any_time: bool) -> Iterator[None]:
    """Obey `trainlane stop`. Where a step has a job, its follower sees to that."""
    stopped, done = Interrupted("Stopped by `trainlane stop`."), threading.Event()

    def watch() -> None:
        while at_any_time and not done.wait(0.5):
            if run.stop_request.exists():
                os.kill(os.getpid(), signal.SIGTERM)
                return

    if run.stop_request.exists():
        raise stopped
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    except Interrupted as error:
        raise (stopped if at_any_time and run.stop_request.exists() else error) from None
    finally:
        done.set()


def _note_stop(run: RunFolder) -> None:
    """A request is obeyed once, so that KFP's Retry can continue the run."""
    with contextlib.suppress(OSError):
        run.stopped.touch()
        run.stop_request.unlink(missing_ok=True)


@contextlib.contextmanager
def step(name: str, ticket_text: str) -> Iterator[Step]:
    """Run a step after `plan`, as the only writer of its run."""
    with reporting(name):
        ticket, workspace = Ticket.model_validate_json(ticket_text), Workspace.of_step()
        run = workspace.run(ticket.name)
        refresh(run.plan.parent, 3)  # the step before may have run on another machine
        if not run.plan.exists():
            raise run.vanished()
        with claim(run, wait=10):
            # No lock is held between steps, which may be pods on different machines.
            plan = Plan.load(run.plan)
            if plan.owner != ticket.owner:
                raise RunConflict(f"A later pipeline run has taken over the name {run.name}, so this one ends.")
            run.stopped.unlink(missing_ok=True)
            settings = Settings.model_validate(plan.settings)
            try:
                with stoppable(run, at_any_time=name in ("download", "shard")):
                    yield Step(workspace, run, settings)
            except Exception as error:
                if not run.plan.exists():
                    raise run.vanished() from None
                if not isinstance(error, RunConflict | Detached):
                    if isinstance(error, Interrupted):
                        _note_stop(run)
                    results.write_failure(run, str(explain(error) or redact(repr(error))))
                    tracking.finish(run, settings)
                raise
