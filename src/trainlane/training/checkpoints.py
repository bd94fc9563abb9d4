"""Checkpoints in torch.distributed.checkpoint's format, which any number of ranks can read.

Where the nodes have room for a copy of the state, training waits only while that is made, and a thread writes it.
Otherwise training waits while the state itself is written. Either goes under a temporary name, and rank 0 gives it its
final name once every file is on the disk and listed with its checksum.
"""

import os
import shutil
import time
import warnings
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from pydantic import Field
from torch import Tensor
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

from trainlane import console, host
from trainlane.errors import InputError
from trainlane.settings.sections.cluster import Cluster
from trainlane.tasks import host_memory
from trainlane.training import checkpoint_io, metadata
from trainlane.training.averaging import Average
from trainlane.training.host_group import new_host_group
from trainlane.training.parallel import Parallel, local
from trainlane.training.world import World, broadcast_object
from trainlane.workspace import AttemptFolder, RunFolder
from trainlane.workspace.files import carry_over, files_in, flush, remove, xxh128_of
from trainlane.workspace.layout import SHARED_HOST, is_of_checkpoint
from trainlane.workspace.records import Record

_COMPLETE = "complete.json"


class Complete(Record):
    step: int
    files: dict[str, tuple[int, str]]  # size and XXH3-128
    scaler: dict[str, Any]
    layout: dict[str, Any] = Field(default_factory=dict)  # see `SupportsLayout`
    evaluations: list[dict[str, Any]] = Field(default_factory=list)  # of earlier steps, in case metrics.jsonl loses one


def stored_layout(run: RunFolder, world: World) -> dict[str, Any] | None:
    """That of the run's checkpoints, if it has any, as rank 0 sees them."""
    found = None
    if world.rank == 0:
        records = (Complete.peek(run.checkpoint(step) / _COMPLETE) for step in reversed(run.checkpoint_steps()))
        found = next((record.layout for record in records if record), None)
    layout: dict[str, Any] | None = broadcast_object(found)
    return layout


def _node_memory(cluster: Cluster) -> int:
    found = host.memory_limit() // (cluster.nodes if SHARED_HOST in os.environ else 1)
    return min(found, cluster.node_memory) if cluster.memory or cluster.on_kubernetes else found


def _reader(folder: Path) -> dcp.FileSystemReader:
    metadata.check(folder / ".metadata")
    return dcp.FileSystemReader(folder)


class Checkpoints:
    def __init__(
        self,
        attempt: AttemptFolder,
        world: World,
        parallel: Parallel,
        optimizer: torch.optim.Optimizer,
        scaler: torch.GradScaler,
        keep: int,
        layout: dict[str, Any],
        average: Average | None = None,
    ) -> None:
        # Not `catch_warnings`, which the thread that saves cannot use safely.
        warnings.filterwarnings("ignore", module=r"torch\.distributed\.checkpoint")
        self._attempt, self._run, self._world, self._keep = attempt, attempt.run, world, keep
        self._parallel, self._optimizer, self._scaler, self._layout = parallel, optimizer, scaler, layout
        self._average = average
        # On the training group, the writer's collectives would be mixed up with the gradients'.
        self._group: Any = new_host_group()
        self._memory = _node_memory(parallel.settings.cluster)
        self._is_blocking: bool | None = None  # decided at the first save, when the optimizer has its state
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[None] | None = None
        self._copies: dict[str, Tensor] = {}
        self.step = 0  # of the last one saved or restored
        self.evaluations: list[dict[str, Any]] = []  # saved and restored with the weights

    def _gather(self, value: Any) -> list[Any]:
        values: list[Any] = [None] * self._world.size
        dist.all_gather_object(values, value, self._group)
        return values

    def _model_state(self) -> dict[str, Tensor]:
        parts = {"model": self._parallel.state(), "ema": self._average.state() if self._average else {}}
        return {f"{part}/{name}": tensor for part, tensors in parts.items() for name, tensor in tensors.items()}

    @torch.no_grad()
    def save(self, step: int, ranking: Sequence[int] = ()) -> None:
        """`ranking` has earlier steps, the best first. The best of them that has a checkpoint keeps it."""
        if step == self.step:
            return
        self.wait()
        state = self._model_state()
        for name, parameter in self._parallel.model.named_parameters():
            for key, value in self._optimizer.state.get(parameter, {}).items():
                state[f"optimizer/{name}/{key}"] = value
        self.step = step
        scaler = self._scaler.state_dict()
        complete = Complete(step=step, files={}, scaler=scaler, layout=self._layout, evaluations=[*self.evaluations])
        if self._is_blocking is None:
            self._is_blocking = self._lacks_room(state)
        if self._is_blocking:
            self._write(complete, ranking, state)
            self._gather(None)  # rank 0 may take long to remove an old one
            return
        for key, value in state.items():  # the copies are kept, as fresh memory costs more than filling it
            if key in self._copies:
                local(self._copies[key]).copy_(local(value))
            else:
                self._copies[key] = value.detach().to("cpu", copy=True)
        self._pending = self._writer.submit(self._write, complete, ranking, self._copies)

    def _lacks_room(self, state: dict[str, Tensor]) -> bool:
        """Whether any node does. A rank that went on alone would wait for the others within a step."""
        settings, size = self._parallel.settings, sum(local(tensor).nbytes for tensor in state.values())
        processes, on_host = settings.cluster.processes, self._world.device.type == "cpu" or settings.train.cpu_offload
        if all(self._gather(host_memory.saves_in_background(size, processes, self._memory, on_host=on_host))):
            return False
        if self._world.rank == 0:
            console.note(
                f"training waits for each save, as a node has too little memory to spare for a copy of its "
                f"{console.size(size * processes)} of state. More cluster.memory lets saves run in the background"
            )
        return True

    def close(self) -> None:
        """Finish the last save, and free what saving takes."""
        self.wait()
        self._writer.shutdown()
        self._copies.clear()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def check(self) -> None:
        """Raise the error of a save that has failed."""
        if self._pending and self._pending.done():
            self.wait()

    def _write(self, complete: Complete, ranking: Sequence[int], state: dict[str, Tensor]) -> None:
        target = self._run.checkpoint(complete.step)
        staging = target.with_name(f".{target.name}.{self._attempt.name}.partial")
        try:
            writer = checkpoint_io.Writer(staging, self._world.rank, self._parallel.report_progress)
            dcp.save(state, storage_writer=writer, process_group=self._group)
            mine = list(staging.glob(f"__{self._world.rank}_*"))
            if self._world.rank == 0:
                mine.append(staging / ".metadata")
            parts = self._gather({path.name: self._fingerprint(path) for path in mine})
            if self._world.rank == 0:
                complete.files = {name: value for part in parts for name, value in part.items()}
                complete.save(staging / _COMPLETE)
                flush(staging)
                self._attempt.check_lease()
                carry_over(target, staging, is_of_checkpoint)
                remove(target)
                staging.rename(target)
                flush(target.parent)
                self._prune(ranking)
        finally:
            if self._world.rank == 0:
                shutil.rmtree(staging, ignore_errors=True)

    def _fingerprint(self, path: Path) -> tuple[int, str]:
        return path.stat().st_size, xxh128_of(path, self._parallel.report_progress)

    def _prune(self, ranking: Sequence[int]) -> None:
        """Called only just after a good one was written, and that one always stays."""
        steps = self._run.checkpoint_steps()
        best = next((step for step in ranking if step in steps), None)
        for step in steps[: -self._keep]:
            if step != best and all(map(is_of_checkpoint, files_in(self._run.checkpoint(step)))):
                remove(self._run.checkpoint(step))
                self._parallel.report_progress()

    def restore(self) -> int:
        """Load the newest sound checkpoint, and give its step. That is 0 where there is none."""
        is_first = self._world.rank == 0
        if is_first:
            for stale in self._run.checkpoints.glob(".step-*"):
                console.warn(f"skipping the unfinished checkpoint {stale.name[1:].partition('.')[0]}")
                shutil.rmtree(stale, ignore_errors=True)
        for step in reversed(self._gather(self._run.checkpoint_steps())[0]):
            folder = self._run.checkpoint(step)
            problem = self._damage(folder)
            if problem is None:
                self._load(folder)
                self.step = step
                break
            if is_first:  # set aside, so that it neither counts as a recent one nor is lost
                aside = folder.rename(folder.with_name(f"damaged-{folder.name}-{int(time.time())}"))
                carry_over(aside, folder, is_of_checkpoint)
                console.warn(f"skipping the damaged checkpoint {folder.name}: {problem}. It is kept as {aside}")
        return self.step

    def load_best(self, step: int) -> None:
        """Give the model this step's weights, to be exported. It cannot be trained any further."""
        folder = self._run.checkpoint(step)
        if problem := self._damage(folder):
            raise InputError(
                f"The checkpoint of the best step, {folder}, is damaged: {problem}. Restore it, or run again with "
                "train.export=last, or remove that folder to export the best of the others."
            )
        self._read(self._model_state(), _reader(folder))

    def _read(self, state: dict[str, Tensor], reader: dcp.FileSystemReader) -> None:
        planner = checkpoint_io.LoadPlanner(self._parallel.report_progress)
        dcp.load(state, storage_reader=reader, planner=planner, process_group=self._group)

    def _damage(self, folder: Path) -> str | None:
        return next(filter(None, self._gather(self._find_damage(folder))), None)

    def _find_damage(self, folder: Path) -> str | None:
        """Check this rank's share of the files."""
        complete = Complete.peek(folder / _COMPLETE)
        if complete is None:
            return "it was never marked complete"
        for name, expected in sorted(complete.files.items())[self._world.rank :: self._world.size]:
            if not (folder / name).exists():
                return f"{name} is missing"
            if self._fingerprint(folder / name) != expected:
                return f"{name} has the wrong size or checksum"
        return None

    def _load(self, folder: Path) -> None:
        reader = _reader(folder)
        parameters = dict(self._parallel.model.named_parameters())
        state = self._model_state()
        # The optimizer's state is laid out from the checkpoint, not by a trial step, so none can be missed.
        for key, stored in reader.read_metadata().state_dict_metadata.items():
            if key.startswith("optimizer/") and isinstance(stored, TensorStorageMetadata):
                _, name, item = key.split("/")
                parameter, dtype = parameters[name], stored.properties.dtype
                if item == "step":
                    state[key] = torch.zeros((), dtype=dtype, device=parameter.device)
                else:
                    state[key] = torch.zeros_like(parameter, dtype=dtype)
                self._optimizer.state[parameter][item] = state[key]
        self._read(state, reader)
        complete = Complete.load(folder / _COMPLETE)
        self.evaluations = complete.evaluations
        if complete.scaler:
            self._scaler.load_state_dict(complete.scaler)
