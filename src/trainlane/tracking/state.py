"""Which MLflow run a run has, and whether that lacks anything."""

import os
from pathlib import Path

from pydantic import Field

from trainlane.settings import Settings
from trainlane.workspace import RunFolder
from trainlane.workspace.records import Record

URI = "MLFLOW_TRACKING_URI"
VARIABLES = (URI, "MLFLOW_WORKSPACE", "MLFLOW_TRACKING_AUTH")  # that say where to, and hold no secret


class Tracked(Record):
    variables: dict[str, str] = Field(default_factory=dict)
    experiment: str = ""
    experiment_id: str = ""  # that the platform has given
    key: str = ""  # a tag, by which we find a run whose creation was not answered
    run_id: str = ""
    is_joined: bool = False  # the platform made the run, and ends it
    is_behind: bool = True


def path_of(run: RunFolder) -> Path:
    return run.history.with_name("mlflow.json")


def is_asked_for(settings: Settings) -> bool:
    return bool(settings.mlflow.model_dump(exclude_defaults=True))


def provided_run(settings: Settings) -> str:
    """The one that OpenShift AI makes for a step, unless the settings name another place."""
    uri, wanted = os.environ.get(URI, "").rstrip("/"), settings.mlflow
    return os.environ.get("MLFLOW_RUN_ID", "") if uri and wanted.uri in ("", uri) and not wanted.experiment else ""


def variables(settings: Settings) -> dict[str, str]:
    """What the environment says of one server must not go to another."""
    found = {name: os.environ[name].rstrip("/") for name in VARIABLES if os.environ.get(name)}
    uri = settings.mlflow.uri
    return found if not uri else {URI: uri} if found.get(URI, uri) != uri else found | {URI: uri}
