"""Starts the process that talks to MLflow, beside training and when a run ends."""

import contextlib
import importlib.util
import json
import os
import re
import subprocess
from collections.abc import Iterator, Mapping

from trainlane import console, host
from trainlane.errors import InputError, Interrupted, TrainlaneError
from trainlane.launch.kubernetes import here
from trainlane.redaction import redact_url
from trainlane.settings import Settings
from trainlane.tracking import state
from trainlane.tracking.state import URI, Tracked
from trainlane.workspace import RunFolder
from trainlane.workspace.models import ModelFolder

# By default the client would wait a quarter of an hour for a server that is away.
_DEFAULTS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "15",
    "MLFLOW_ARTIFACT_UPLOAD_DOWNLOAD_TIMEOUT": "60",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}


def _is_installed() -> bool:
    return importlib.util.find_spec("mlflow") is not None


def check(settings: Settings) -> None:
    """Refuse what can never work. The server is not asked, as it may be away for a while."""
    if not state.is_asked_for(settings):
        return
    if not _is_installed():
        raise InputError("The mlflow settings need MLflow's client. Install it with: pip install 'trainlane[mlflow]'")
    uri = state.variables(settings).get(URI, "")
    if not uri.startswith(("http://", "https://")):
        raise InputError(f"No MLflow server is known. Set mlflow.uri, or {URI}, to its http:// or https:// URL.")
    if redact_url(uri) != uri:
        raise InputError(f"{URI} holds a password. Give that in MLFLOW_TRACKING_PASSWORD.")
    here.variables_of(settings, settings.mlflow.secret)


def _environment(settings: Settings, variables: Mapping[str, str]) -> dict[str, str]:
    ours = {name: value for name, value in os.environ.items() if name not in state.VARIABLES}
    return _DEFAULTS | ours | here.variables_of(settings, settings.mlflow.secret) | dict(variables)


def _begin(run: RunFolder, settings: Settings) -> Tracked | None:
    """A run keeps its MLflow run for as long as it is sent to the same place."""
    provided, variables = state.provided_run(settings), state.variables(settings)
    if not ((provided or state.is_asked_for(settings)) and _is_installed() and URI in variables):
        return None
    tracked, experiment = Tracked.peek(state.path_of(run)), settings.mlflow.experiment
    if tracked is None or (tracked.variables, tracked.experiment) != (variables, experiment):
        place = os.environ.get("MLFLOW_EXPERIMENT_ID", "") if provided else ""
        tracked = Tracked(
            variables=variables, experiment=experiment, experiment_id=place, run_id=provided, is_joined=bool(provided)
        )
    tracked.is_behind = True
    tracked.save(state.path_of(run))
    return tracked


@contextlib.contextmanager
def following(run: RunFolder, settings: Settings) -> Iterator[None]:
    process = None
    with contextlib.suppress(TrainlaneError, OSError):  # the run's end tells of it
        if tracked := _begin(run, settings):
            process = subprocess.Popen(
                host.quick_python("trainlane.tracking", "follow", run.path),
                env=_environment(settings, tracked.variables),
                stdin=subprocess.PIPE,  # it closes when we die, however that happens
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
    try:
        yield
    finally:
        if process:
            process.kill()
            process.communicate()


def _ask(settings: Settings, variables: Mapping[str, str], *arguments: object) -> dict[str, str]:
    command, environment = host.quick_python("trainlane.tracking", *arguments), _environment(settings, variables)
    done = subprocess.run(
        command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False
    )
    if done.returncode:
        return {"error": done.stderr.strip().rpartition("\n")[2] or f"its client ended with {done.returncode}"}
    reply: dict[str, str] = json.loads(done.stdout.splitlines()[-1])
    if found := re.search(
        r"Errno -?\d+\] ([^'\"]+)|(Read timed out|timed out|certificate verify failed)", reply.get("error", "")
    ):
        reply["error"] = found[1] or found[2]
    return reply


def finish(run: RunFolder, settings: Settings, published: ModelFolder | None = None) -> None:
    """Send all that is left, and register the model. No fault of MLflow's changes how the run ends."""
    try:
        if (tracked := _begin(run, settings)) is None:
            return
        uri, reply = (
            tracked.variables[URI],
            _ask(settings, tracked.variables, "finish", run.path, *filter(None, [published and published.name])),
        )
    except Interrupted:
        raise
    except (TrainlaneError, OSError) as error:
        uri, reply = "its server", {"error": str(error)}
    if "run" in reply:
        console.note(f"tracked in MLflow at {uri}, as the run {reply['run']}")
    if published and "version" in reply:
        console.note(f"registered in MLflow: {published.name}@current is its version {reply['version']}")
    if "error" in reply:
        what = "this run and its model" if published and "version" not in reply else "all of this run"
        console.warn(
            f"MLflow at {uri} does not yet have {what} ({reply['error']:.200}). "
            "It catches up when the next run here ends, or when you repeat this one"
        )


def register(models: ModelFolder, settings: Settings, variables: Mapping[str, str]) -> None:
    reply = _ask(settings, variables, "register", models.path)
    if "version" not in reply:
        raise TrainlaneError(f"MLflow at {variables[URI]} failed: {reply['error']:.200}.")
    console.note(f"registered in MLflow: {models.name}@current is its version {reply['version']}")
