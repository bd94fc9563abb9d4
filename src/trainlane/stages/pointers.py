"""What steps hand each other. Bulk data stays in the workspace, and paths are relative to that.

KFP uploads whatever lies at an artifact's path, and fails on a URI that it does not know. So an
artifact holds only a pointer, which is repeated in its metadata for the run's page.
"""

from pathlib import Path
from typing import Any, Protocol, Self

from pydantic import BaseModel

from trainlane.escaping import KFP_SYNTAX, json_for_kfp


class Artifact(Protocol):
    path: str
    metadata: dict[str, Any]


class Pointer(BaseModel):
    def publish(self, artifact: Artifact) -> None:
        Path(artifact.path).parent.mkdir(parents=True, exist_ok=True)
        Path(artifact.path).write_text(self.model_dump_json(), encoding="utf-8")
        for name, value in self.model_dump().items():  # only people read these, and KFP would expand them
            is_text = isinstance(value, str)
            artifact.metadata[name] = KFP_SYNTAX.sub(lambda found: f"%{ord(found[0]):X}", value) if is_text else value

    @classmethod
    def read(cls, artifact: Artifact) -> Self:
        return cls.model_validate_json(Path(artifact.path).read_bytes())


class Parameter(BaseModel):
    def as_parameter(self) -> str:
        return json_for_kfp(self.model_dump())


class Ticket(Parameter):
    """From `plan`: which run the steps work on, and the proof that it is still theirs."""

    name: str
    owner: str


class Downloads(Parameter):
    data: str
    data_digest: str
    base_model: str = ""
    base_model_digest: str = ""
    adapter: str = ""
    mix: list["Downloads"] = []  # the data of each source
    eval_data: str = ""
    eval_data_digest: str = ""


class DatasetPointer(Pointer):
    path: str
    digest: str
    reused: bool
    train_samples: int
    eval_samples: int


class ModelPointer(Pointer):
    path: str
    base_model: str
    steps: int  # that the exported weights were trained for
