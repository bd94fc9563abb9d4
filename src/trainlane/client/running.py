"""The runs in a workspace, wherever they were started: listing, reading and stopping them."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainlane.client.remotely import also_on_pvc
from trainlane.client.request import explained, in_workspace
from trainlane.errors import InputError, TrainlaneError
from trainlane.launch.registry import launcher_for
from trainlane.launch.restarts import stop_unattended
from trainlane.redaction import redact
from trainlane.settings import Settings
from trainlane.stages.finding import find_run
from trainlane.workspace import RunFolder, Workspace, activity
from trainlane.workspace.records import Plan, Result, scalars


@dataclass(frozen=True)
class RunSummary:
    """`status` is running, waiting, unattended, stopped, unfinished, damaged, or that of the run's result."""

    name: str
    status: str
    step: int
    changed: float
    evaluation: dict[str, Any]


def _summary(run: RunFolder) -> RunSummary:
    try:
        result = Result.peek_brief(run.result)
        status = activity.status(run, result)
    except (InputError, OSError):
        result, status = None, "damaged"
    if result and status == result.status:
        return RunSummary(run.name, status, result.steps, activity.last_change(run), scalars(result.evaluation))
    step = max([*run.checkpoint_steps(), run.last_logged_step()])
    return RunSummary(run.name, status, step, activity.last_change(run), {})


@also_on_pvc
@explained()
def runs(*, workspace: str | Path = "workspace") -> list[RunSummary]:
    """List the workspace's runs, and the evaluations that have not ended.

    Args:
        workspace: The folder for downloads, datasets, runs and published models, or `pvc://CLAIM`.

    Returns:
        Their summaries, the latest last.
    """
    space = Workspace.at(workspace)
    folders = [*space.runs(), *filter(activity.may_be_live, space.evaluations())]
    return sorted(map(_summary, folders), key=lambda run: run.changed)


@also_on_pvc
def logs(run: str | Path, *, node: int = 0, follow: bool = False, workspace: str | Path = "workspace") -> Iterator[str]:
    """Read a node's log from each of a run's attempts in turn.

    Args:
        run: A run's name, or its folder.
        node: Whose log to read. Nodes count from 0.
        follow: Whether to go on until the run ends.
        workspace: The folder for downloads, datasets, runs and published models, or `pvc://CLAIM`.

    Returns:
        An iterator over the lines.

    Raises:
        InputError: There is no such run or node.
    """
    folder = find_run(run, workspace)
    positions: dict[Path, int] = {}
    while True:
        goes_on = follow and activity.is_live(folder)  # asked first, so that the last lines are not missed
        for attempt in folder.state().attempts:
            path = folder.attempt(attempt.name).log(node)
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                if path not in positions:
                    yield f"--- {attempt.name}, node {node} ---"
                file.seek(positions.setdefault(path, 0))
                for line in file:
                    if line.endswith(b"\n") or not goes_on:
                        positions[path] += len(line)
                        yield redact(line.decode(errors="replace").rstrip("\n"))
        if not goes_on:
            break
        time.sleep(0.5)
    if node and not positions:
        raise InputError(f"The run {folder.name} has no log of a node {node}. Nodes count from 0.")
    status = activity.status(folder)
    if (result := Result.peek(folder.result)) and result.error and status in (result.status, "stopped"):
        yield from (f"--- {status} ---", *redact(result.error).splitlines())
    elif not positions:
        yield "--- no node has started ---"


@also_on_pvc
@in_workspace()
def stop(run: str | Path, *, workspace: str | Path = "workspace") -> int:
    """Have a run save and end, and wait for that.

    Args:
        run: A run's name, or its folder.
        workspace: The folder for downloads, datasets, runs and published models, or `pvc://CLAIM`.

    Returns:
        Its last saved step, or 0.

    Raises:
        InputError: The run does not exist, or is not running.
        TrainlaneError: It has not ended within its grace period.
    """
    folder = find_run(run, workspace)
    if not activity.is_live(folder):
        raise InputError(f"The run {folder.name} is not running. Its status is {activity.status(folder)}.")
    settings = Settings.model_validate(Plan.load(folder.plan).settings)
    folder.stop_request.touch()
    seconds = settings.cluster.grace_seconds + 60
    deadline = time.monotonic() + seconds
    while activity.is_followed(folder):
        if time.monotonic() > deadline:
            raise TrainlaneError(f"The run {folder.name} was asked to stop {seconds} s ago, and has not yet.")
        time.sleep(0.2)
    if launcher := activity.open_launcher(folder):
        stop_unattended(launcher_for(settings.replace(cluster={"launcher": launcher})), folder, settings)
        with contextlib.suppress(FileNotFoundError):  # it has been obeyed, so KFP's Retry may continue the run
            folder.stop_request.replace(folder.stopped)
    return max(folder.checkpoint_steps(), default=0)
