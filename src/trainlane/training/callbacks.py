"""What happens around the loop's steps: logging, checkpoints and evaluation."""

import math
import time
from dataclasses import dataclass

import psutil

from trainlane import console
from trainlane.settings.sections.train import Train
from trainlane.tasks.base import LogCallback, SupportsLayout, Trainer
from trainlane.training import optim
from trainlane.training.checkpoints import Checkpoints
from trainlane.training.evaluation import evaluate
from trainlane.training.loader import BatchLoader
from trainlane.training.monitor import RankMonitor
from trainlane.training.parallel import Parallel
from trainlane.training.trackers import Trackers
from trainlane.training.world import World
from trainlane.workspace import AttemptFolder
from trainlane.workspace.records import Phase


@dataclass
class TrainState:
    """What the loop and its callbacks share."""

    train: Train
    task: Trainer
    parallel: Parallel
    loader: BatchLoader
    eval_loader: BatchLoader
    world: World
    attempt: AttemptFolder
    monitor: RankMonitor
    step: int = 0  # steps done
    is_last_step: bool = False  # of this attempt
    save_deadline: float = math.inf  # by this rank's monotonic clock
    save_is_due: bool = False  # some rank's deadline has passed. Clocks differ, so the step tells all ranks
    trackers: Trackers | None = None  # only rank 0 reports

    def __post_init__(self) -> None:
        self.per_epoch = self.loader.order.steps_per_epoch
        self.total = self.train.total_steps(self.per_epoch)
        self.optimizer, self.scaler = optim.create(self.parallel.model, self.train), self.parallel.scaler()

    def is_due(self, steps: int, epochs: int) -> bool:
        return any(interval and self.step % interval == 0 for interval in (steps, epochs * self.per_epoch))


class Callback:
    """Every rank calls the same hooks in the same order, so a hook may use collectives."""

    def on_restore(self, state: TrainState) -> None:
        """May load an earlier attempt's state, and set `state.step`."""

    def on_train_start(self, state: TrainState) -> None:
        """The first step is known."""

    def on_step_end(self, state: TrainState, loss: float, count: float, seconds: float) -> None:
        """Has the loss sum and count of all ranks, and this rank's time for the step."""

    def on_divergence(self, state: TrainState) -> None:
        """The loss is not finite, and the loop is about to raise."""

    def on_train_end(self, state: TrainState) -> None:
        """The last step is done, or the ranks were asked to stop."""


class Logging(Callback):
    def on_train_start(self, state: TrainState) -> None:
        self._progress = console.Progress("training", state.total)
        self._loss = self._count = self._seconds = 0.0  # since the last row
        if state.world.rank == 0:
            state.trackers = Trackers(state.attempt, state.step)
            if state.step:
                console.note(f"continuing from step {state.step:,}")

    def on_step_end(self, state: TrainState, loss: float, count: float, seconds: float) -> None:
        if state.trackers is None:
            return
        self._loss += loss
        self._count += count
        self._seconds += seconds
        mean, rate, epoch = self._loss / max(self._count, 1), self._count / self._seconds, state.step / state.per_epoch
        self._progress.update(state.step, f"epoch {epoch:.1f}, loss {mean:.3f}, {rate:,.0f} {state.task.unit}/s")
        if state.step == state.total or state.is_due(state.train.log_steps, 1):
            row = {
                "step": state.step,
                "epoch": epoch,
                "loss": mean,
                "learning_rate": state.optimizer.param_groups[0]["lr"],
                "throughput": rate,
                "memory_bytes": psutil.Process().memory_info().rss,
            }
            state.trackers.log(**row)
            if isinstance(state.task, LogCallback):
                state.task.on_log(state.parallel.model, row)
            self._loss = self._count = self._seconds = 0.0


class Checkpointing(Callback):
    def on_restore(self, state: TrainState) -> None:
        keep = state.train.keep_checkpoints
        layout = state.task.layout() if isinstance(state.task, SupportsLayout) else {}
        self._checkpoints = Checkpoints(
            state.attempt, state.world, state.parallel, state.optimizer, state.scaler, keep, layout
        )
        self._set_deadline(state)
        state.step = self._checkpoints.restore()

    def on_train_start(self, state: TrainState) -> None:
        if state.trackers:
            self._checkpoints.eval_losses = state.trackers.eval_losses

    def on_step_end(self, state: TrainState, loss: float, count: float, seconds: float) -> None:
        self._checkpoints.check()
        train = state.train
        # An evaluated step is always saved, so that the best one can be kept.
        is_evaluated = state.is_due(train.eval_steps, train.eval_epochs)
        is_due = state.save_is_due or is_evaluated or state.is_due(train.save_steps, train.save_epochs)
        if is_due and not state.is_last_step:
            self._save(state)

    def on_divergence(self, state: TrainState) -> None:
        self._checkpoints.wait()

    def on_train_end(self, state: TrainState) -> None:
        self._save(state)
        self._checkpoints.wait()

    def _save(self, state: TrainState) -> None:
        state.monitor.enter(Phase.SAVING, slow=True)
        self._checkpoints.save(state.step)
        self._set_deadline(state)

    def _set_deadline(self, state: TrainState) -> None:
        if state.train.save_minutes > 0:
            state.save_deadline = time.monotonic() + state.train.save_minutes * 60


class Evaluation(Callback):
    def on_step_end(self, state: TrainState, loss: float, count: float, seconds: float) -> None:
        if not state.is_last_step and state.is_due(state.train.eval_steps, state.train.eval_epochs):
            metrics = evaluate(state.task, state.parallel, state.eval_loader, state.monitor)
            if state.trackers:
                scalars = {f"eval_{name}": value for name, value in metrics.items() if isinstance(value, float)}
                state.trackers.log(step=state.step, epoch=state.step / state.per_epoch, **scalars)
                console.note(f"step {state.step:,}: {console.headline(metrics)}")


def default_callbacks() -> list[Callback]:
    """A step's row is written before its checkpoint, so that a resumed run lacks none."""
    return [Logging(), Checkpointing(), Evaluation()]
