"""`follow RUN`, `finish RUN [NAME]` or `register MODEL`, each with a folder. The last line of output says how it went.

It is a process of its own, since MLflow's client takes seconds to import, is set up by environment variables, and
may have to be ended in the middle of a request.
"""

import contextlib
import json
import os
import sys
import time
from pathlib import Path

from mlflow import MlflowClient

from trainlane import host
from trainlane.publishing.entries import Registries
from trainlane.tracking import mlflow_models
from trainlane.tracking.mlflow_run import MlflowRun
from trainlane.tracking.state import URI, Tracked, path_of
from trainlane.workspace import RunFolder, Workspace, activity
from trainlane.workspace.files import lock
from trainlane.workspace.models import ModelFolder

_SECONDS = 5


def _follow(client: MlflowClient, run: RunFolder) -> None:
    host.when_closed(0, lambda: os._exit(0))
    while True:
        with contextlib.suppress(Exception):  # whatever it was, the server is asked afresh what it has
            tracked = MlflowRun(client, run)
            tracked.reopen()
            while True:
                began = time.process_time()
                tracked.send_metrics()
                time.sleep(_SECONDS + 20 * (time.process_time() - began))  # a long history is read less often
        time.sleep(_SECONDS)


def _is_here(variables: dict[str, str]) -> bool:
    return all(variables.get(name) == os.environ.get(name) for name in (URI, "MLFLOW_WORKSPACE"))


def _catch_up_runs(client: MlflowClient, workspace: Workspace) -> None:
    """What ended while the server was away. One that fails again must not keep the others from it."""
    for run in workspace.runs():
        state = Tracked.peek(path_of(run))
        if state and state.is_behind and _is_here(state.variables) and not activity.may_be_live(run):
            with contextlib.suppress(Exception), lock(path_of(run).with_suffix(".lock")).acquire(timeout=0):
                tracked = MlflowRun(client, run)
                tracked.finish()
                tracked.send_files()


def _catch_up_models(client: MlflowClient, workspace: Workspace) -> None:
    for models in ModelFolder.all_in(workspace):
        record = Registries.peek(models.registries)
        if record and record.mlflow_lacks and _is_here(record.mlflow_variables):
            with contextlib.suppress(Exception):
                mlflow_models.register(client, models)


def main() -> None:
    action, folder, *published = sys.argv[1:]
    path, reply = Path(folder), {}
    workspace = Workspace(path.parent.parent)
    try:
        client = MlflowClient(os.environ[URI], os.environ[URI])
        if action == "follow":
            _follow(client, RunFolder(path))
        elif action == "finish":
            tracked = MlflowRun(client, RunFolder(path))
            tracked.finish()
        _catch_up_runs(client, workspace)  # first, as a version names its run
        for name in [path.name] if action == "register" else published:
            reply["version"] = mlflow_models.register(client, ModelFolder(workspace, name))
        if action == "finish":
            tracked.send_files()
            reply["run"] = tracked.id
        _catch_up_models(client, workspace)
    except Exception as error:
        reply["error"] = str(error) or repr(error)
    print("\n" + json.dumps(reply))


if __name__ == "__main__":
    main()
