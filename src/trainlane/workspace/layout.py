"""Where everything lies in a workspace."""

import json
import os
import re
import secrets
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from trainlane.errors import InputError, TrainlaneError
from trainlane.workspace.files import files_in, refresh
from trainlane.workspace.records import Lease, RunState

VARIABLE = "TRAINLANE_WORKSPACE"
SHARED_HOST = "TRAINLANE_LOCAL_JOB"  # set for nodes that all run on one machine; it also marks their processes
MOUNT = "/workspace"  # where pods see the PVC
ON_PVC = re.compile("pvc://?")  # `Path` makes one slash of two
DEFAULT_VOLUME = "trainlane"
DEFAULT_IMAGE = "trainlane"
EVALUATIONS = "evaluations"
CHECKPOINT_FILES = r"\.metadata.*|__\d+_\d+\.distcp|complete\.json"


@dataclass(frozen=True)
class Workspace:
    root: Path

    @classmethod
    def at(cls, path: str | Path) -> Self:
        if ON_PVC.match(str(path)):
            raise InputError(
                "This command works where its workspace is mounted, and takes no pvc:// path. "
                "Start a run with `trainlane submit`, or fetch a model with `trainlane cp`."
            )
        root = Path(path).expanduser().resolve()
        if any(part.is_file() for part in (root, *root.parents)):
            raise InputError(f"The workspace {root} is a file, or lies under one. Name a folder.")
        return cls(root)

    @classmethod
    def of_step(cls) -> Self:
        return cls.at(os.environ.get(VARIABLE, MOUNT))

    @property
    def downloads(self) -> Path:
        return self.root / "downloads"

    @property
    def lm_eval_data(self) -> Path:
        """The cache of the library `datasets`, for lm-eval's tasks."""
        return self.downloads / ".lm-eval"

    @property
    def datasets(self) -> Path:
        return self.root / "datasets"

    @property
    def models(self) -> Path:
        return self.root / "models"

    @property
    def planning_lock(self) -> Path:
        """Held while a run's plan is written, and while `clean` takes away what no plan needs."""
        return self.root / "runs/.locks/planning"

    def run(self, name: str) -> "RunFolder":
        if not name or name.startswith(".") or "/" in name or not name.isprintable() or len(name.encode()) > 200:
            raise InputError(
                f"{name!r} cannot name a run. Use up to 200 printable characters, no '/', and no leading '.'."
            )
        return RunFolder(self.root / "runs" / name)

    def runs(self) -> list["RunFolder"]:
        return [RunFolder(path.parent.parent) for path in sorted(self.root.glob("runs/[!.]*/.state/plan.json"))]

    def evaluations(self) -> list["RunFolder"]:
        """What `trainlane evaluate` has kept. Each is laid out as a run that has no model."""
        plans = self.root.glob(f"{EVALUATIONS}/[!.]*/.state/plan.json")
        return [RunFolder(path.parent.parent) for path in sorted(plans)]

    def portable(self, path: Path) -> str:
        """A path that stays right wherever the workspace is mounted. `root / it` gives it back."""
        return str(path.relative_to(self.root) if path.is_relative_to(self.root) else path)


def new_name(prefix: str) -> str:
    return f"{prefix}{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(2)}"


def is_of_checkpoint(name: str) -> bool:
    return bool(re.fullmatch(CHECKPOINT_FILES, name))


def _is_checkpoint(folder: Path) -> bool:
    """A folder in which only a user's own files are left is none."""
    if (folder / "complete.json").is_file():  # which spares listing a file for each rank
        return True
    names = list(files_in(folder))
    return not names or any(map(is_of_checkpoint, names))


def _rows(content: bytes) -> list[dict[str, Any]]:
    rows = []
    for line in content.splitlines():
        try:
            row = json.loads(line)
        except ValueError:  # a killed writer may have left half a line
            continue
        if isinstance(row, dict) and isinstance(row.get("step"), int):
            rows.append(row)
    return rows


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = path.name
        self.workspace = Workspace(path.parent.parent)
        self.settings = path / "settings.yaml"
        self.result = path / "result.json"
        self.report = path / "report.html"
        self.metrics = path / "metrics.jsonl"
        self.predictions = path / "predictions.jsonl"
        self.test_predictions = path / "test-predictions.jsonl"
        self.current_predictions = path / "current-predictions.jsonl"  # of the model that the gate compared with
        self.logs = path / "logs"
        self.pipeline_log = path / "logs/pipeline.log"  # of `trainlane run`; on a cluster KFP keeps the steps' logs
        self.submission = path / "logs/slurm/submission.json"  # until somebody has seen that job end
        self.checkpoints = path / "checkpoints"
        self.model = path / "model"
        self.code = path / "code"  # the nodes' copy of a user's script or task
        self.plan = path / ".state/plan.json"
        self.lease = path / ".state/lease.json"
        self.stop_request = path / ".state/stop"
        self.stopped = path / ".state/stopped"  # by a request or a signal, until a step takes the run up again
        self.step_lock = path / ".state/step.lock"
        self.pipeline_lock = path / ".state/pipeline.lock"
        self.history = path / ".state/run.json"

    @property
    def is_evaluation(self) -> bool:
        return self.path.parent.name == EVALUATIONS

    @property
    def how_to_continue(self) -> str:
        if self.is_evaluation:
            return "To continue, repeat the command"
        return f"To continue, repeat the run with the name {self.name}"

    def state(self) -> RunState:
        return RunState.find(self.history) or RunState()

    def save_state(self, state: RunState) -> None:
        state.save(self.history)

    def attempt(self, name: str) -> "AttemptFolder":
        return AttemptFolder(self.logs / name)

    def precomputed(self, split: str) -> Path:
        return self.path / f".state/precomputed-{split}.npz"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:09}"

    def checkpoint_steps(self) -> list[int]:
        folders = filter(_is_checkpoint, self.checkpoints.glob("step-" + "[0-9]" * 9))
        return sorted(int(path.name.removeprefix("step-")) for path in folders)

    def has_progress(self) -> bool:
        return self.model.exists() or bool(self.checkpoint_steps())

    def metric_rows(self) -> list[dict[str, Any]]:
        return _rows(self.metrics.read_bytes() if self.metrics.exists() else b"")

    def last_logged_step(self) -> int:
        if not self.metrics.exists():
            return 0
        with self.metrics.open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - (1 << 16), 0))
            return max((row["step"] for row in _rows(file.read())[-1:]), default=0)

    def vanished(self) -> TrainlaneError:
        return TrainlaneError(
            f"The run's folder {self.path}, or a record in it, has vanished. Check that the workspace is still "
            "mounted, and that nothing else removes files there."
        )


class AttemptFolder:
    """One job's logs and signals. No two attempts share a file, so a late writer harms nothing."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = path.name
        self.run = RunFolder(path.parent.parent)
        self.spec = path / "job.json"
        self.outcome = path / "outcome.json"
        self.exported = path / "exported.json"  # the outcome so far, in a job that goes on to evaluate
        self.evaluated = path / "evaluated.json"  # likewise, in one that goes on to score the published model
        self.predictions = path / "predictions.jsonl"  # of a model that is not the run's own
        self.save_request = path / "save-and-stop"
        self.stack_request = path / "dump-stacks"
        self.successor = path / "next-attempt"  # its name, for a job that its queue has suspended and starts again

    def log(self, node: int) -> Path:
        return self.path / f"node-{node}.log"

    def done(self, node: int) -> Path:
        """Left by a node that succeeded. An operator may remove its pod before we have seen that."""
        return self.path / f"node-{node}.done"

    def node_failure(self, node: int) -> Path:
        return self.path / f"node-{node}.failure.json"

    def rank_failure(self, rank: int) -> Path:
        return self.path / f"rank-{rank}.failure.json"

    def failures(self) -> list[Path]:
        return sorted(self.path.glob("*.failure.json"))

    def heartbeat(self, rank: int) -> Path:
        return self.path / f"rank-{rank}.beat.json"

    def stack(self, rank: int) -> Path:
        return self.path / f"rank-{rank}.stack.txt"

    def check_lease(self) -> None:
        """Refuse to go on once another attempt has taken over. Call it before each write to the run."""
        lease = None
        for pause in (0, 0.05, 0.2, 1):  # on NFS, a file that is being replaced can be missing or stale for an instant
            time.sleep(pause)
            refresh(self.run.lease.parent)  # or the name may still lead to the file that it has replaced
            if lease := Lease.peek(self.run.lease):
                break
        if lease is None or lease.attempt != self.name:
            raise TrainlaneError(f"Attempt {self.name} has been replaced, and may no longer write to the run.")
