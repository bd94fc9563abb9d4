"""Makes MLflow's model registry hold a published model's current version, under the alias `current`."""

from typing import Any

from mlflow import MlflowClient, MlflowException

from trainlane.publishing.entries import Entry, Registries, entry
from trainlane.settings import Settings
from trainlane.tracking.mlflow_run import MISSING, experiment_id, legal
from trainlane.tracking.state import URI, Tracked, path_of
from trainlane.workspace.models import ModelFolder


def _create(client: MlflowClient, one: Entry, run_id: str | None, experiment: str) -> Any:
    if not (source := one.uri):  # MLflow refuses a local path, so it gets a copy
        if run_id is None:
            run_id = client.create_run(experiment_id(client, experiment), run_name=one.run).info.run_id
            client.set_terminated(run_id)
        client.log_artifacts(run_id, str(one.folder), f"models/{one.version}")
        source = f"{client.get_run(run_id).info.artifact_uri}/models/{one.version}"
    tags = {legal(name): f"{value:.6g}" for name, value in one.metrics.items()} | one.facts
    tags |= {"version": one.version, "format": one.format}
    return client.create_model_version(
        one.name, source, run_id, tags, description=one.description, await_creation_for=0
    )


def _version(client: MlflowClient, models: ModelFolder, one: Entry, settings: Settings, uri: str) -> str:
    wanted = f"name = '{one.name}' and tags.model_digest = '{one.digest}' and tags.version = '{one.version}'"
    if found := client.search_model_versions(wanted, max_results=1):
        return str(found[0].version)
    tracked = Tracked.peek(path_of(models.workspace.run(one.run)))
    run_id = tracked.run_id if tracked and tracked.variables.get(URI) == uri else ""
    return str(_create(client, one, run_id or None, settings.mlflow.experiment).version)


def register(client: MlflowClient, models: ModelFolder) -> str:
    """Gives the current version's number there. Versions that were published while the server was away come first."""
    with models.held():
        record = Registries.load(models.registries)
        settings, current = Settings.model_validate(record.settings), models.current_version()
        try:
            client.get_registered_model(models.name)
        except MlflowException as error:
            if error.error_code != MISSING:
                raise
            client.create_registered_model(models.name)
        numbers = {
            version: _version(client, models, entry(models, version, settings), settings, record.mlflow_variables[URI])
            for version in models.versions()
            if version == current or (version in record.mlflow_lacks and models.readable(version))
        }
        client.set_registered_model_alias(models.name, "current", numbers[str(current)])
        record.mlflow_lacks = []
        record.save(models.registries)
    return numbers[str(current)]
