"""What steps hand each other. Bulk data stays in the workspace, and paths are relative to that.

KFP uploads whatever lies at an artifact's path, and fails on a URI that it does not know. So an
artifact holds only a pointer, which is repeated in its metadata for the run's page.
"""

from pathlib import Path
from typing import Any, Protocol, Self

from pydantic import BaseModel


class Artifact(Protocol):
    path: str
    metadata: dict[str, Any]


class Pointer(BaseModel):
    def publish(self, artifact: Artifact) -> None:
        Path(artifact.path).parent.mkdir(parents=True, exist_ok=True)
        Path(artifact.path).write_text(self.model_dump_json(), encoding="utf-8")
        artifact.metadata.update(self.model_dump())

    @classmethod
    def read(cls, artifact: Artifact) -> Self:
        return cls.model_validate_json(Path(artifact.path).read_bytes())


class Ticket(BaseModel):
    """From `plan`: which run the steps work on, and the proof that it is still theirs."""

    name: str
    owner: str


class Downloads(BaseModel):
    data: str
    data_digest: str
    base_model: str = ""
    base_model_digest: str = ""


class DatasetPointer(Pointer):
    path: str
    digest: str
    reused: bool
    train_samples: int
    eval_samples: int


class ModelPointer(Pointer):
    path: str
    base_model: str
    steps: int
