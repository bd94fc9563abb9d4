"""What steps, nodes and ranks tell one another through a run's folder. Each record is typed once, here."""

import contextlib
import json
import re
from collections.abc import Mapping
from enum import StrEnum
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from trainlane.errors import InputError
from trainlane.redaction import redact
from trainlane.workspace.files import write_text

STOPPED_EARLY = 75  # a node's exit code (EX_TEMPFAIL): no scheduler may take a stopped job for a finished one
_MATRIX = b'\n    "confusion_matrix": [\n'

Stage = Literal["train", "evaluate", "doctor"]
Cause = Literal[
    "error",  # a Python exception that we did not foresee
    "input",
    "fatal",  # an error of ours that a restart would only repeat
    "peer",  # a collective broke because of some other rank
    "gpu-memory",
    "host-memory",
    "killed",
    "lost",
    "hang",
    "unstarted",  # the operator stopped waiting for a slow start sooner than we would
    "preempted",
    "stopped",
]
# How torch's allocator, the runtimes, NCCL and the libraries that allocate for themselves say that a GPU is full.
GPU_IS_FULL = re.compile(
    r"\bOutOfMemoryError:|(?i:\b(cuda|hip)\b.{0,24}out of memory)|Error out of memory at line"
    r"|cudaErrorMemoryAllocation|CUDA_ERROR_OUT_OF_MEMORY|hipErrorOutOfMemory|Failed to (CUDA|HIP) (calloc|malloc)"
    r"|\b(CU|HIP)[A-Z_]+_(ALLOC|DEVICE_ALLOCATION)_FAILED|miopenStatusAllocFailed|rocblas_status_memory_error"
)


class Record(BaseModel):
    """A JSON file with a format version. Unknown keys are ignored, so adding one needs no new version."""

    # A process uses few of them, and starts sooner for the deferral. An alias is a field's stored name.
    model_config = ConfigDict(defer_build=True, populate_by_name=True)

    version: int = 1

    def save(self, path: Path, *, durable: bool = True) -> None:
        text = json.dumps(self.model_dump(by_alias=True), indent=2)
        text = re.sub(r"\[\n[\d,\s]+\]", lambda row: "".join(row[0].split()), text)  # a matrix's row on one line
        write_text(path, text + "\n", durable=durable)

    @classmethod
    def find(cls, path: Path) -> Self | None:
        """The record, or None when there is no such file."""
        try:
            return cls._parse(path.read_bytes(), path)
        except (FileNotFoundError, NotADirectoryError):
            return None

    @classmethod
    def _parse(cls, content: bytes, path: Path) -> Self:
        try:
            values = json.loads(content)
            if values.get("version", 1) > cls.model_fields["version"].default:
                raise InputError(f"{path} was written by a newer Trainlane. Upgrade to open it.")
            return cls.model_validate(values)
        except (ValueError, ValidationError, AttributeError, TypeError, RecursionError) as error:
            raise DamagedRecord(f"{path} is damaged: {str(error).splitlines()[0]}") from None

    @classmethod
    def load(cls, path: Path) -> Self:
        record = cls.find(path)
        if record is None:
            raise DamagedRecord(f"{path} is missing.")
        return record

    @classmethod
    def peek(cls, path: Path) -> Self | None:
        """Like `find`, for records that can be done without: one that cannot be read counts as absent."""
        try:
            return cls.find(path)
        except (DamagedRecord, OSError):
            return None


class DamagedRecord(InputError):
    """A record is missing or cannot be read."""


class Plan(Record):
    """Which pipeline run may write this folder, and the settings that its steps share."""

    owner: str
    settings: dict[str, Any]


class JobSpec(Record):
    """All that the nodes of one attempt need. Paths are relative to the workspace where they lie in it."""

    stage: Stage
    settings: dict[str, Any]
    dataset: str
    base_model: str = ""
    adapter: str = ""  # to continue from
    model: str = ""  # to evaluate, where it is not the run's own
    code: str = ""  # that model's own task, where it has one
    classes: list[str] = Field(default_factory=list)  # that model's, where they are not the dataset's
    trained_details: dict[str, Any] = Field(default_factory=dict)  # of the dataset that that model was trained on
    global_batch: int = 0
    hangs: int = 0
    nodes_asked: int = 0  # the user's cluster.nodes, where the settings have fewer
    is_followed: bool = True  # by a step, and so by a watchdog
    before_halving: dict[str, Any] = Field(default_factory=dict)  # the user's train settings that were replaced
    then_evaluate: bool = False  # the export, in the same job
    then_score: "JobSpec | None" = None  # the published model, last, for the gate to compare with
    model_key: str = ""  # of that model's files, as its folder may be another's by the time the gate looks

    def as_asked(self) -> Self:
        """With the user's own micro-batch and number of nodes."""
        settings = self.settings | {"train": self.settings["train"] | self.before_halving}
        if self.nodes_asked:
            settings["cluster"] = settings["cluster"] | {"nodes": self.nodes_asked}
        return self.model_copy(update={"settings": settings, "before_halving": {}, "nodes_asked": 0})


class Lease(Record):
    """Renewed by whoever follows a job. Only the attempt named here may write to the run."""

    attempt: str
    beat: float  # when it was last renewed
    unattended: bool = False  # its follower was evicted, and it holds without being renewed


class Phase(StrEnum):
    """What a rank is doing. The values are stored, and follow "stalled while" in a message."""

    STARTING = "starting"
    PRECOMPUTING = "precomputing"
    LOADING = "loading"
    SHARING_STATISTICS = "sharing statistics"
    FORWARD = "computing the loss"
    BACKWARD = "computing gradients"
    UPDATING = "updating"
    SAVING = "saving"
    EVALUATING = "evaluating"
    EXPORTING = "exporting"
    CHECKSUMMING = "checksumming the export"
    LOADING_BASE_MODEL = "loading the base model"
    GENERATING = "generating"
    RUNNING_SCRIPT = "running the script"


class Heartbeat(Record):
    """Where a rank is. Rank 0 writes it all the time, and the others when asked."""

    step: int = 0
    first_step: int = 0
    phase: str = Phase.STARTING  # a later release may write one that we do not know
    counter: int = Field(default=0, alias="ticks")  # rises with each phase entered
    progress: int = 0  # rises within a long phase, and not alike on all ranks
    timeout: float = Field(default=0, alias="patience")  # seconds for which both may stand still
    step_seconds: float = 0


class Failure(Record):
    """Why a rank, a node or a job ended before its work was done."""

    cause: Cause
    message: str
    time: float = 0
    node: int | None = None
    host: str = ""
    machine: str = ""  # that is to blame, where the scheduler could be told to avoid it
    rank: int | None = None
    step: int | None = None
    phase: str = ""
    traceback: str = ""
    code: str = ""  # one of those in `errors`

    def leave(self, path: Path) -> None:
        """Save if the disk allows. The failure may well be that it does not."""
        with contextlib.suppress(OSError):
            safe = {"message": redact(self.message), "traceback": redact(self.traceback)}
            self.model_copy(update=safe).save(path, durable=False)


def scalars(evaluation: Mapping[str, Any]) -> dict[str, float]:
    """An evaluation's plain numbers, without its tables and texts."""
    return {name: value for name, value in evaluation.items() if isinstance(value, int | float)}


class Outcome(Record):
    """Written by rank 0 when all ranks have stopped in good order."""

    finished: bool
    step: int = 0
    evaluation: dict[str, Any] = Field(default_factory=dict)
    test: dict[str, Any] | None = None  # like the evaluation, where the dataset has a test split
    exported_step: int | None = None
    model_files: dict[str, str] | None = None  # the SHA-256 of each file that was exported
    published_evaluation: dict[str, Any] | None = None  # what the spec's `then_score` gave


class Attempt(BaseModel):
    stage: Stage
    number: int
    job: str
    launcher: str
    world_size: int
    started: float
    ended: float | None = None
    cause: Cause | Literal["running", "finished"] = "running"
    message: str = ""
    machine: str = ""  # as in the failure
    first_step: int = 0
    last_step: int = 0
    steps_lost: int = 0
    step_seconds: float = 0
    evaluation_seconds: float = 0  # of a training attempt's time, what came after its export
    batch_size: int | None = None  # its train.batch_size, which is halved after running out of GPU memory

    @property
    def name(self) -> str:
        return f"{self.stage}-{self.number}"


class ResumeFingerprint(BaseModel):
    """What the run's checkpoints were trained from. A continued run must have the same."""

    settings: dict[str, Any]
    dataset_digest: str
    base_model_digest: str
    global_batch: int
    batch_per_process: int
    adapter_digest: str = ""


class Comparison(BaseModel):
    """A model beside the current one, on the same samples."""

    finding: Literal["better", "worse", "no clear difference", "too few samples"]
    value: float
    current_value: float
    interval: tuple[float, float] | None  # of value - current_value. None with too few samples
    confidence: float
    samples: int
    trained_on: int = 0  # evaluation samples that were left out, as one of the models was trained on them
    of_new_classes: int = 0  # and those that were left out, as the current model does not know their class


class Condition(BaseModel):
    """One of `gate.require`."""

    text: str
    value: float | None
    passed: bool


class Verdict(BaseModel):
    """What the gate made of a model."""

    passed: bool
    reason: str
    metric: str
    value: float | None  # None where it is not a number
    compared_with: str | None = None  # the version that was current
    compared_value: float | None = None  # on this run's evaluation data
    comparison: Comparison | None = None  # None where the metric has no value for each sample
    conditions: list[Condition] = Field(default_factory=list)
    published: str | None = None  # the new version's folder, in the workspace
    current: str | None = None  # the version that was current when the run ended


class Halved(BaseModel):
    """The micro-batch that a stage has come down to by running out of GPU memory."""

    key: str  # of the settings under which it did
    batch_size: int


class RunState(Record):
    """A run's history, kept by the steps."""

    basis: ResumeFingerprint | None = None
    attempts: list[Attempt] = Field(default_factory=list)
    trained_steps: int | None = None
    exported_step: int | None = None  # version 0.1 exported the last, and did not record it
    evaluated_by: str | None = None  # the attempt whose outcome holds the evaluation
    model_files: dict[str, str] | None = None  # as in the outcome. Version 0.1 did not record them
    halved: dict[Stage, Halved] = Field(default_factory=dict)


class DatasetUse(BaseModel):
    path: str
    reused: bool
    digest: str


class Result(Record):
    """result.json: how a run ended."""

    name: str
    status: Literal["succeeded", "failed", "rejected", "unfinished"]  # the last while the gate has yet to judge
    error: str | None = None
    world_size: int = 0
    global_batch_size: int = 0
    steps: int = 0
    exported_step: int | None = None
    resumed_from_step: int = 0
    dataset: DatasetUse | None = None
    model: str | None = None
    evaluation: dict[str, Any] = Field(default_factory=dict)
    test: dict[str, Any] | None = None
    gate: Verdict | None = None
    attempts: list[Attempt] = Field(default_factory=list)
    useful_time_share: float | None = None

    @classmethod
    def peek_brief(cls, path: Path) -> Self | None:
        """Like `peek`, but without the confusion matrices, each of which may be a million numbers."""
        try:
            head, *rests = path.read_bytes().split(_MATRIX)
            return cls._parse(_MATRIX.join([head, *(rest[rest.find(b"\n    ]") :] for rest in rests)]), path)
        except (DamagedRecord, OSError):
            return None
