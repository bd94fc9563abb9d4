"""The one training loop."""

import contextlib
import math
import time
from dataclasses import dataclass

import psutil
import torch
import torch.distributed as dist

from trainlane import console
from trainlane.errors import TrainlaneError
from trainlane.settings.sections.train import Train
from trainlane.tasks.base import Task, Watching
from trainlane.tasks.norms import batch_norms
from trainlane.training import optim
from trainlane.training.checkpoints import Checkpoints
from trainlane.training.evaluation import evaluate
from trainlane.training.loader import Loader, Part
from trainlane.training.metrics import MetricsLog
from trainlane.training.monitor import Monitor
from trainlane.training.parallel import Parallel
from trainlane.training.stopwatch import Stopwatch
from trainlane.training.world import World
from trainlane.workspace import AttemptFolder

_PASS = _FORWARD, _BACKWARD = "computing the loss", "computing gradients"


@dataclass
class _Tally:
    """What the steps since the last row of metrics add up to."""

    loss: float = 0
    count: float = 0
    seconds: float = 0


class Loop:
    def __init__(
        self,
        train: Train,
        task: Task,
        parallel: Parallel,
        loaders: tuple[Loader, Loader],
        world: World,
        attempt: AttemptFolder,
        monitor: Monitor,
    ) -> None:
        self._train, self._task, self._parallel = train, task, parallel
        self._world, self._attempt, self._monitor = world, attempt, monitor
        self._loader, self._eval_loader = loaders
        self._per_epoch = self._loader.order.steps_per_epoch
        self.total = train.total_steps(self._per_epoch)
        self._optimizer = optim.create(parallel.model, train)
        self._scaler = parallel.scaler()
        self._checkpoints = Checkpoints(attempt, world, parallel, self._optimizer, self._scaler, train.keep_checkpoints)
        self._saved_at = time.monotonic()
        self._stopwatch = Stopwatch(attempt, world, parallel.model, task.unit)
        self._side_stream = torch.cuda.Stream() if world.device.type == "cuda" else None
        self._tally = _Tally()
        self._statistics = [buffer for norm in batch_norms(parallel.model) for buffer in norm.buffers()]
        self._progress = console.Progress("training", self.total)
        self._log: MetricsLog | None = None  # only rank 0 reports

    def run(self) -> int:
        """Train to the end, or until asked to stop. Gives the step reached, which has been saved."""
        with self._stopwatch.following(self._monitor):
            return self._train_from(self._start())

    def _train_from(self, step: int) -> int:
        batches = self._loader.steps(range(step, self.total))
        stop = False
        while step < self.total and not stop:
            began = time.monotonic()
            self._monitor.enter("loading")
            loss, count, stop, save = self._step(step, next(batches))
            step += 1
            if not math.isfinite(loss):
                self._checkpoints.wait()
                raise TrainlaneError(
                    f"The loss is {loss} at step {step}. Lower train.learning_rate, set train.clip_norm, "
                    "or use a wider train.precision."
                )
            self._record(step, loss, count, time.monotonic() - began)
            self._checkpoints.check()
            if not stop and step < self.total:
                self._between_steps(step, save)
        self._monitor.enter("saving", slow=True)
        self._checkpoints.save(step)
        self._checkpoints.wait()
        return step

    def _start(self) -> int:
        step = self._checkpoints.restore()
        self._monitor.beat.step = self._monitor.beat.first_step = step
        if self._world.rank == 0:
            self._log = MetricsLog(self._attempt, step)
            self._checkpoints.eval_losses = self._log.eval_losses
            if step:
                console.note(f"continuing from step {step:,}")
        self._parallel.warm_up(self._task.loss, self._loader.to_device(self._loader.stand_in()))
        if self._train.compile:
            self._parallel.model.compile()
        return step

    def _step(self, step: int, parts: list[Part]) -> tuple[float, float, bool, bool]:
        """One update. Gives all ranks' loss sum and count, and whether any wants to stop or to save."""
        world, train = self._world, self._train
        world.seed(train.seed, step, world.rank)
        self._share_statistics(step, len(parts))
        save_is_due = 0 < train.save_minutes * 60 <= time.monotonic() - self._saved_at
        shared = torch.tensor([0, 0, self._monitor.stop_requested, save_is_due], dtype=torch.float64)
        shared = shared.to(world.device, non_blocking=True)
        # The true count is known only after the last pass. Until then this keeps gradients in fp16's range.
        guess = self._loader.order.global_batch
        for number, part in enumerate(parts, 1):
            if not (part.is_real or number == len(parts) or self._parallel.needs_all_ranks):
                for phase in _PASS:  # nobody waits for this pass, but we must not seem to be behind
                    self._monitor.enter(phase)
                continue
            with self._parallel.accumulating(number < len(parts)):
                self._monitor.enter(_FORWARD)
                loss, count = self._parallel(self._task.loss, self._loader.to_device(part))
                if part.is_real:
                    shared[0] += loss.detach()
                    shared[1] += count
                if number == len(parts):
                    exchange = dist.all_reduce(shared, async_op=True)  # it travels during the backward pass
                self._monitor.enter(_BACKWARD)
                self._stopwatch.backward(self._scaler.scale(loss * (part.is_real * world.size / guess)))
        self._monitor.enter("updating")
        total, count, stop, save = self._read(shared, exchange)
        self._scaler.unscale_(self._optimizer)
        if count != guess:
            self._parallel.scale_gradients(guess / max(count, 1))
        if train.clip_norm:
            self._parallel.clip_gradients(train.clip_norm)
        for group in self._optimizer.param_groups:
            group["lr"] = optim.learning_rate(train, step, self.total)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        return total, count, stop > 0, save > 0

    def _read(self, shared: torch.Tensor, exchange: dist.Work) -> list[float]:
        """On a stream of its own this needs only the forward pass to be over. The main stream would make the host
        wait for the backward pass too, and leave the GPU idle until the next step was queued."""
        with torch.cuda.stream(self._side_stream) if self._side_stream else contextlib.nullcontext():
            exchange.wait()
            return shared.tolist()

    def _share_statistics(self, step: int, parts: int) -> None:
        """A batch of one sample uses BatchNorm's stored statistics. Only rank 0's are the same after a resume."""
        order = self._loader.order
        samples = min(order.global_batch, order.samples - step % self._per_epoch * order.global_batch)
        if self._statistics and samples < 2 * parts * self._world.size:
            self._monitor.enter("sharing statistics")
            self._world.take_from_first(self._statistics)

    def _is_due(self, step: int, steps: int, epochs: int) -> bool:
        return any(interval and step % interval == 0 for interval in (steps, epochs * self._per_epoch))

    def _between_steps(self, step: int, save_is_due: bool) -> None:
        train = self._train
        evaluation_is_due = self._is_due(step, train.eval_steps, train.eval_epochs)
        # An evaluated step is always saved, so that the best one can be kept.
        if save_is_due or evaluation_is_due or self._is_due(step, train.save_steps, train.save_epochs):
            self._monitor.enter("saving", slow=True)
            self._checkpoints.save(step)
            self._saved_at = time.monotonic()
        if evaluation_is_due:
            metrics = evaluate(self._task, self._parallel, self._eval_loader, self._monitor)
            if self._log:
                scalars = {f"eval_{name}": value for name, value in metrics.items() if isinstance(value, float)}
                self._log.add(step=step, epoch=step / self._per_epoch, **scalars)
                console.note(f"step {step:,}: {console.headline(metrics)}")

    def _record(self, step: int, loss: float, count: float, seconds: float) -> None:
        self._monitor.learn(seconds)
        self._monitor.beat.step = step
        self._monitor.beat.step_seconds += seconds
        if self._log is None:
            return
        tally = self._tally
        tally.loss += loss
        tally.count += count
        tally.seconds += seconds
        mean, rate, epoch = tally.loss / max(tally.count, 1), tally.count / tally.seconds, step / self._per_epoch
        self._progress.update(step, f"epoch {epoch:.1f}, loss {mean:.3f}, {rate:,.0f} {self._task.unit}/s")
        if step == self.total or self._is_due(step, self._train.log_steps, 1):
            row = {
                "step": step,
                "epoch": epoch,
                "loss": mean,
                "learning_rate": self._optimizer.param_groups[0]["lr"],
                "throughput": rate,
                "memory_bytes": psutil.Process().memory_info().rss,
            }
            self._log.add(**row)
            if isinstance(self._task, Watching):
                self._task.logged(self._parallel.model, row)
            self._tally = _Tally()
