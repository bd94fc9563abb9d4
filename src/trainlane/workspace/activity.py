"""Whether a run is alive, judged from its folder alone, so that any machine that mounts it can tell."""

import contextlib
import time
from pathlib import Path

from filelock import Timeout

from trainlane.workspace.files import lock
from trainlane.workspace.layout import RunFolder
from trainlane.workspace.records import Result

_BETWEEN_STEPS = 1800  # a step's pod may wait this long for a machine, and no lock is held meanwhile


def _is_held(path: Path) -> bool:
    if not path.exists():
        return False
    try:
        with lock(path).acquire(timeout=0):
            return False
    except Timeout:
        return True
    except OSError:  # on a read-only mount, the run's age has to tell
        return False


def is_followed(run: RunFolder) -> bool:
    """Whether a step, or `trainlane run`, is at work on it right now."""
    return _is_held(run.step_lock) or _is_held(run.pipeline_lock)


def open_launcher(run: RunFolder) -> str:
    """The launcher of a job that no step has seen end. Such a job may outlive the step, unless it was a local one."""
    if run.submission.exists():
        return "slurm"
    last = run.state().attempts[-1:]
    return last[0].launcher if last and last[0].cause == "running" and last[0].launcher != "local" else ""


def last_change(run: RunFolder) -> float:
    times = [0.0]
    for path in (run.plan, run.result, run.metrics, run.lease, run.logs):
        with contextlib.suppress(OSError):
            times.append(path.stat().st_mtime)
    return max(times)


def status(run: RunFolder) -> str:
    """`running`, a result's status, `unattended` (a job without its step), `waiting` (for a step), or `unfinished`."""
    if is_followed(run):
        return "running"
    result = Result.peek(run.result)
    if result and run.result.stat().st_mtime >= run.plan.stat().st_mtime:
        return result.status
    if open_launcher(run):
        return "unattended"
    is_on_cluster = not run.pipeline_log.exists()
    if is_on_cluster and time.time() - last_change(run) < _BETWEEN_STEPS and not run.stop_request.exists():
        return "waiting"
    return result.status if result else "unfinished"


def is_live(run: RunFolder) -> bool:
    return status(run) in ("running", "unattended", "waiting")
