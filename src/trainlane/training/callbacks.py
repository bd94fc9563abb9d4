"""What happens around the loop's steps: logging, checkpoints, evaluation and the choice of the best step."""

import math
import time
from dataclasses import dataclass

import psutil

from trainlane import console
from trainlane.evaluation import best
from trainlane.settings import Settings
from trainlane.tasks.base import LogCallback, SupportsLayout, Trainer
from trainlane.training import optim
from trainlane.training.averaging import Average
from trainlane.training.checkpoints import Checkpoints
from trainlane.training.evaluation import evaluate
from trainlane.training.loader import BatchLoader
from trainlane.training.monitor import RankMonitor
from trainlane.training.parallel import Parallel
from trainlane.training.trackers import Trackers
from trainlane.training.world import World, broadcast_object
from trainlane.workspace import AttemptFolder
from trainlane.workspace.records import Phase


@dataclass
class TrainState:
    """What the loop and its callbacks share."""

    settings: Settings
    task: Trainer
    parallel: Parallel
    loader: BatchLoader
    eval_loader: BatchLoader
    world: World
    attempt: AttemptFolder
    monitor: RankMonitor
    step: int = 0  # steps done
    is_last_step: bool = False  # of this attempt
    stopped_early: bool = False
    loaded_step: int | None = None  # the earlier step whose weights the model was given after training
    save_deadline: float = math.inf  # by this rank's monotonic clock
    save_is_due: bool = False  # some rank's deadline has passed. Clocks differ, so the step tells all ranks
    trackers: Trackers | None = None  # only rank 0 reports

    def __post_init__(self) -> None:
        self.train = self.settings.train
        self.per_epoch = self.loader.order.steps_per_epoch
        self.total = self.train.total_steps(self.per_epoch)
        self.optimizer, self.scaler = optim.create(self.parallel.model, self.train), self.parallel.scaler()
        keep, self.average = self.train.keep_checkpoints, Average(self.parallel, self.world, self.train.ema)
        layout = self.task.layout() if isinstance(self.task, SupportsLayout) else {}
        self.checkpoints = Checkpoints(
            self.attempt, self.world, self.parallel, self.optimizer, self.scaler, keep, layout, self.average
        )

    @property
    def is_finished(self) -> bool:
        return self.stopped_early or self.step >= self.total

    @property
    def evaluation_is_due(self) -> bool:
        return self.is_due(self.train.eval_steps, self.train.eval_epochs)

    def history(self) -> best.History:
        """The same on every rank."""
        return best.History(self.checkpoints.evaluations, self.settings)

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
        """Training is finished, or the ranks were asked to stop."""


class Logging(Callback):
    def on_train_start(self, state: TrainState) -> None:
        self._progress = console.Progress("training", state.total)
        self._loss = self._count = self._seconds = 0.0  # since the last row
        if state.world.rank == 0:
            state.trackers = Trackers(state.attempt, state.step, state.checkpoints.evaluations)
            if state.step:
                console.note(f"continuing from step {state.step:,}")

    def on_step_end(self, state: TrainState, loss: float, count: float, seconds: float) -> None:
        if state.trackers is None:
            return
        self._loss += loss
        self._count += count
        self._seconds += seconds
        mean, rate, epoch = self._loss / max(self._count, 1), self._count / self._seconds, state.step / state.per_epoch
        speed = f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}"
        self._progress.update(state.step, f"epoch {epoch:.1f}, loss {mean:.3f}, {speed} {state.task.unit}/s")
        self._row = {
            "step": state.step,
            "epoch": epoch,
            "loss": mean,
            "learning_rate": state.optimizer.param_groups[0]["lr"],
            "throughput": rate,
        }
        if state.step == state.total or state.is_due(state.train.log_steps, 1):
            self._log(state, state.trackers)

    def on_train_end(self, state: TrainState) -> None:
        if state.trackers and state.stopped_early and self._seconds:
            self._log(state, state.trackers)

    def _log(self, state: TrainState, trackers: Trackers) -> None:
        row = self._row | {"memory_bytes": psutil.Process().memory_info().rss}
        trackers.log(**row)
        if isinstance(state.task, LogCallback):
            state.task.on_log(state.parallel.model, row)
        self._loss = self._count = self._seconds = 0.0


class Averaging(Callback):
    def on_step_end(self, state: TrainState, loss: float, count: float, seconds: float) -> None:
        state.average.update(state.step)


class Checkpointing(Callback):
    def on_restore(self, state: TrainState) -> None:
        self._set_deadline(state)
        state.step = state.checkpoints.restore()

    def on_step_end(self, state: TrainState, loss: float, count: float, seconds: float) -> None:
        state.checkpoints.check()
        train = state.train
        # An evaluated step is always saved, so that the best one can be kept.
        is_due = state.save_is_due or state.evaluation_is_due or state.is_due(train.save_steps, train.save_epochs)
        if is_due and not state.is_last_step:
            self._save(state)

    def on_divergence(self, state: TrainState) -> None:
        state.checkpoints.wait()

    def on_train_end(self, state: TrainState) -> None:
        self._save(state)
        state.checkpoints.wait()

    def _save(self, state: TrainState) -> None:
        state.monitor.enter(Phase.SAVING, slow=True)
        state.checkpoints.save(state.step, state.history().ranking)
        self._set_deadline(state)

    def _set_deadline(self, state: TrainState) -> None:
        if state.train.save_minutes > 0:
            state.save_deadline = time.monotonic() + state.train.save_minutes * 60


class Evaluation(Callback):
    """Evaluates during training, and stops it early."""

    def on_train_start(self, state: TrainState) -> None:
        earlier = state.trackers.earlier_evaluations if state.trackers else None
        state.checkpoints.evaluations = broadcast_object(earlier)
        if not state.step or state.is_finished:
            return
        values = state.history().values
        # A metric that no evaluation has may be misspelt. That must show before the best checkpoint is pruned by it.
        is_new_metric = bool(state.checkpoints.evaluations) and not values
        if is_new_metric or (state.evaluation_is_due and state.step not in values):  # the last attempt ended before it
            self._evaluate(state)
        self._stop_if_stale(state)

    def on_step_end(self, state: TrainState, loss: float, count: float, seconds: float) -> None:
        if state.evaluation_is_due and not state.is_last_step:
            self._evaluate(state)
            self._stop_if_stale(state)

    def on_train_end(self, state: TrainState) -> None:
        """The last step competes too. Otherwise it is left to the evaluate stage."""
        if state.is_finished and state.train.export == "best" and state.step not in state.history().values:
            self._evaluate(state)

    def _evaluate(self, state: TrainState) -> None:
        state.world.seed(state.train.seed, state.world.rank)  # so that a resumed run draws the same
        generates = state.train.best_metric in state.settings.eval.names
        with state.average.applied():
            metrics = evaluate(state.task, state.parallel, state.eval_loader, state.monitor, with_answers=generates)
        columns = best.eval_columns(metrics)
        row = {"step": state.step, "epoch": state.step / state.per_epoch, **columns}
        state.checkpoints.evaluations.append(row)
        if state.trackers:
            state.trackers.log(**row)
            console.note(f"step {state.step:,}: {console.headline(metrics)}")
        if f"eval_{state.train.best_metric}" not in columns:
            state.checkpoints.wait()
            raise best.unknown_metric(state.train.best_metric, [name.removeprefix("eval_") for name in columns])

    def _stop_if_stale(self, state: TrainState) -> None:
        if reason := state.history().reason_to_stop(state.step):
            state.stopped_early = True
            if state.world.rank == 0:
                console.note(f"stopping early at step {state.step:,} of {state.total:,}, as {reason}")


class BestWeights(Callback):
    """Leaves the weights to export in the model: the best step's where those are wanted, or their averages."""

    def on_train_end(self, state: TrainState) -> None:
        if not state.is_finished:
            return
        step = broadcast_object(self._choose(state) if state.world.rank == 0 else None)
        if step != state.step:
            state.monitor.enter(Phase.EXPORTING, slow=True)
            state.checkpoints.load_best(step)
            state.loaded_step = step
        state.average.swap()

    def _choose(self, state: TrainState) -> int:
        if state.train.export == "last":
            if state.stopped_early:
                console.note(f"exporting the last step, {state.step:,}; train.export=best would export the best")
            return state.step
        history = state.history()
        step = history.step_to_export(state.attempt.run.checkpoint_steps())
        count = len(history.values)
        among = f"the best of {count:,} evaluated steps" if count > 1 else "as no other step was evaluated by that"
        console.note(f"exporting {history.describe(step)}, {among}")
        return step


def default_callbacks() -> list[Callback]:
    """A step's row is written before its checkpoint, so that a resumed run lacks none. Its evaluation comes after, as
    saving gives every rank the BatchNorm statistics that are kept."""
    return [Logging(), Averaging(), Checkpointing(), Evaluation(), BestWeights()]
