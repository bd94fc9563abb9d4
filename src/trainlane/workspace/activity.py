"""Whether a run is alive, judged from its folder alone, so that any machine that mounts it can tell."""

import time
from pathlib import Path

from filelock import Timeout

from trainlane.errors import STOPPED, InputError
from trainlane.workspace.files import lock
from trainlane.workspace.layout import RunFolder
from trainlane.workspace.records import Failure, Plan, Result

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


def changed_at(path: Path) -> float:
    """0 for what is missing."""
    try:
        return path.stat().st_mtime
    except OSError:
        return 0


def last_change(run: RunFolder) -> float:
    return max(map(changed_at, (run.plan, run.result, run.metrics, run.lease, run.logs)))


def _ending(run: RunFolder, result: Result | None) -> str:
    """A run with a gate has not succeeded until that has judged it."""
    if result is None:
        return "unfinished"
    if result.status == "succeeded" and result.gate is None:
        plan = Plan.peek(run.plan)
        return "unfinished" if plan and plan.settings.get("gate", {}).get("metric") else "succeeded"
    return result.status


def _was_terminated(run: RunFolder) -> bool:
    """KFP leaves a step the time to stop its job, but not to record that."""
    if run.submission.exists():
        return False
    request = Failure.peek(run.attempt(run.state().attempts[-1].name).save_request)
    return request is not None and request.code == STOPPED


def status(run: RunFolder, result: Result | None = None) -> str:
    """`running`, a result's status, `stopped`, `unattended` (a job without its step), `waiting`, or `unfinished`."""
    if is_followed(run):
        return "running"
    ending = _ending(run, result or Result.peek_brief(run.result))
    if ending != "unfinished" and changed_at(run.result) >= changed_at(run.plan):
        return "stopped" if run.stopped.exists() and ending == "failed" else ending
    if open_launcher(run):
        return "stopped" if _was_terminated(run) else "unattended"
    if run.stopped.exists() or run.stop_request.exists():
        return "stopped"
    is_on_cluster = not run.pipeline_log.exists()
    if is_on_cluster and time.time() - last_change(run) < _BETWEEN_STEPS:
        return "waiting"
    return ending


def is_live(run: RunFolder) -> bool:
    return status(run) in ("running", "unattended", "waiting")


def may_be_live(run: RunFolder) -> bool:
    """Where its records cannot be read, a run that has lately changed gets the benefit of the doubt."""
    try:
        return is_live(run)
    except (InputError, OSError):
        return run.submission.exists() or time.time() - last_change(run) < _BETWEEN_STEPS
