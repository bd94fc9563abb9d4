"""What a registry is told of a published version."""

import math
import pkgutil
from pathlib import Path, PurePosixPath

from pydantic import BaseModel, Field

from trainlane.settings import Settings
from trainlane.tasks.spec import Served
from trainlane.workspace import Workspace
from trainlane.workspace.files import key_of
from trainlane.workspace.models import ModelFolder
from trainlane.workspace.records import Record


class Registries(Record):
    """Beside a model's versions: where they are registered, so that a rollback finds that."""

    settings: dict[str, object]  # of the last run that registered one
    mlflow_variables: dict[str, str] = Field(default_factory=dict)
    mlflow_lacks: list[str] = Field(default_factory=list)  # versions that it has yet to hear of


class Entry(BaseModel):
    name: str
    version: str
    folder: Path
    uri: str  # of the folder, for a server. Empty where it lies only on this machine
    format: str
    subfolder: str  # that a server takes
    run: str
    description: str
    metrics: dict[str, float]
    facts: dict[str, str]

    @property
    def digest(self) -> str:
        return self.facts["model_digest"]


def served(settings: Settings, folder: Path) -> Served:
    if not settings.spec.served:
        return Served("custom", obstacle="your own code made it, and only that knows its files")
    found: Served = pkgutil.resolve_name(settings.spec.served)(folder)
    return found


def in_volume(settings: Settings, workspace: Workspace, path: Path) -> str:
    return str(PurePosixPath(settings.cluster.volume_path, workspace.portable(path)))


def copy_of(trained: Settings, version: str) -> str:
    """Empty without one, and where only a secret knows its bucket."""
    place = trained.gate.copy_to
    return f"{place.rstrip('/')}/{version}" if place and not place.startswith("s3:///") else ""


def entry(models: ModelFolder, version: str, settings: Settings) -> Entry:
    """`settings` say where the workspace is."""
    made, folder = models.provenance(version), models.path / version
    trained = Settings.model_validate(made.settings)
    if not (uri := copy_of(trained, version)) and settings.cluster.volume and settings.cluster.on_kubernetes:
        uri = f"pvc://{settings.cluster.volume}/{in_volume(settings, models.workspace, folder)}"
    facts = {
        "model_digest": key_of(made.files),
        "data": ", ".join(trained.data.sources),
        "data_digest": made.dataset_digest,
        "run": made.run,
        "task": trained.task,
        "base_model": trained.model.name,
    }
    form = served(trained, folder)
    return Entry(
        name=models.name,
        version=version,
        folder=folder,
        uri=uri,
        format=form.format,
        subfolder=form.subfolder,
        run=made.run,
        description=f"From the run {made.run}: {made.verdict.reason}.",
        metrics={name: value for name, value in made.evaluation.items() if math.isfinite(value)},
        facts={name: value for name, value in facts.items() if value},
    )
