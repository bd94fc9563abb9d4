"""Has the registries show a published model as the workspace has it."""

import contextlib

from trainlane import console
from trainlane.errors import Interrupted, TrainlaneError, from_exit_code
from trainlane.launch.base import Unreachable
from trainlane.launch.kubernetes import here
from trainlane.launch.kubernetes.api import Api
from trainlane.publishing.entries import Registries, entry
from trainlane.publishing.model_registry import ModelRegistry
from trainlane.settings import Settings
from trainlane.stages import tracking
from trainlane.stages.download import secrets_of
from trainlane.tracking import state
from trainlane.workspace.models import ModelFolder


def note(models: ModelFolder, version: str, settings: Settings) -> None:
    """Record where this run registers. The caller holds the model's lock."""
    earlier = Registries.peek(models.registries)
    if not (settings.registry.url or settings.mlflow.register):
        if earlier:
            console.warn(f"{version} is not registered as earlier versions are: set registry.url or mlflow.register")
        return
    record = Registries(settings=settings.model_dump(mode="json"))
    if settings.mlflow.register:
        record.mlflow_variables = state.variables(settings)
        record.mlflow_lacks = sorted({version, *(earlier.mlflow_lacks if earlier else [])})
    record.save(models.registries)


def _pipeline_run(run: str) -> dict[str, str]:
    """By these OpenShift AI's dashboard links a version to its run."""
    with contextlib.suppress(TrainlaneError, Unreachable):
        pod = here.own_pod(Api()) if here.is_step() else None
        if pod and (run_id := pod["metadata"].get("labels", {}).get("pipeline/runid")):
            source = {
                "Kind": "kfp",
                "Class": "pipelinerun",
                "Group": pod["metadata"]["namespace"],
                "Id": run_id,
                "Name": run,
            }
            return {f"modelSource{name}": value for name, value in source.items()}
    return {}


def _in_model_registry(models: ModelFolder, version: str, settings: Settings, *, by_its_run: bool) -> None:
    with secrets_of(settings, settings.gate.secret), models.held():
        registry, current = ModelRegistry(settings.registry.url), models.current_version() or version
        for name in dict.fromkeys([version, current]):
            one = entry(models, name, settings)
            registry.register(one, current, _pipeline_run(one.run) if by_its_run and name == version else {})
    console.note(f"registered {models.name} {version} at {settings.registry.url}")


def _failure(error: TrainlaneError, done: str, repeat: str) -> TrainlaneError:
    if isinstance(error, Interrupted):
        return error
    return from_exit_code(error.exit_code, f"{done}, but it is not registered. {error}\nWhen that is fixed, {repeat}.")


def after_gate(models: ModelFolder, version: str, settings: Settings) -> None:
    """MLflow's registry is seen to with the run's other records."""
    if settings.registry.url:
        try:
            _in_model_registry(models, version, settings, by_its_run=True)
        except TrainlaneError as error:
            raise _failure(error, f"{models.name} {version} is published", "repeat the run") from None


def after_rollback(models: ModelFolder, version: str) -> None:
    with models.held():
        if (record := Registries.find(models.registries)) is None:
            return
        settings = Settings.model_validate(record.settings)
        if settings.mlflow.register:
            record.mlflow_lacks = sorted({version, *record.mlflow_lacks})
            record.save(models.registries)
    try:
        try:
            if settings.registry.url:
                _in_model_registry(models, version, settings, by_its_run=False)
        finally:
            if settings.mlflow.register:
                tracking.register(models, settings, record.mlflow_variables)
    except TrainlaneError as error:
        raise _failure(
            error, f"{models.name} is now {version}", f"run `trainlane rollback {models.name} {version}`"
        ) from None
