"""The one training loop."""

import contextlib
import math
import time

import torch
import torch.distributed as dist

from trainlane import console
from trainlane.errors import TrainlaneError
from trainlane.tasks.norms import batch_norms
from trainlane.training import compiling, flops, optim
from trainlane.training.callbacks import Callback, TrainState
from trainlane.training.loader import MicroBatch
from trainlane.training.stopwatch import Stopwatch
from trainlane.workspace.records import JobSpec, Phase


class Loop:
    def __init__(self, state: TrainState, callbacks: list[Callback]) -> None:
        self._state, self._callbacks = state, callbacks
        self._stopwatch = Stopwatch(state.attempt, state.world, state.parallel.root, state.task.unit, state.loader)
        self._side_stream = torch.cuda.Stream() if state.world.device.type == "cuda" else None
        self._statistics = [buffer for norm in batch_norms(state.parallel.model) for buffer in norm.buffers()]

    def run(self) -> None:
        """Train to the end, or until asked to stop."""
        with self._stopwatch.following(self._state.monitor):
            self._start()
            self._train()
            for callback in self._callbacks:
                callback.on_train_end(self._state)

    def _start(self) -> None:
        state = self._state
        for callback in self._callbacks:
            callback.on_restore(state)
        state.monitor.heartbeat.step = state.monitor.heartbeat.first_step = state.step
        for callback in self._callbacks:
            callback.on_train_start(state)
        if state.is_finished:
            return
        if self._statistics and state.world.rank == 0:
            self._warn_of_halving()
        with flops.counting(state.task, state.parallel.model, state.loader):
            state.parallel.warm_up(state.task.loss, state.loader.to_device(state.loader.padding_batch()))
        if compiling.is_wanted(state.train.compile, state.world.device):
            compiling.compile_model(state.parallel.model)
        compiling.announce_compilations(state.monitor)

    def _warn_of_halving(self) -> None:
        state = self._state
        if asked := JobSpec.load(state.attempt.spec).before_halving:
            size = state.train.batch_size
            effect = f"are now taken over {size:,} samples at a time" if size > 1 else "are no longer updated"
            console.warn(
                f"BatchNorm's statistics change with the micro-batch: they {effect}, "
                f"so the result differs from that of train.batch_size={asked['batch_size']}"
            )

    def _train(self) -> None:
        state, monitor = self._state, self._state.monitor
        batches = state.loader.steps(range(state.step, state.total))
        while not state.is_finished and not state.is_last_step:
            began = time.monotonic()
            monitor.enter(Phase.LOADING)
            loss, count, stop, state.save_is_due, was_slow = self._step(state.step, next(batches))
            state.step += 1
            state.is_last_step = stop or state.step == state.total
            if not math.isfinite(loss):
                for callback in self._callbacks:
                    callback.on_divergence(state)
                raise TrainlaneError(
                    f"The loss is {loss} at step {state.step}. Lower train.learning_rate, set train.clip_norm, "
                    "or set train.precision to fp32 or bf16."
                )
            seconds = time.monotonic() - began
            monitor.learn(seconds, was_slow=was_slow)
            monitor.heartbeat.step = state.step
            monitor.heartbeat.step_seconds += seconds
            for callback in self._callbacks:
                callback.on_step_end(state, loss, count, seconds)

    def _step(self, step: int, micro_batches: list[MicroBatch]) -> tuple[float, float, bool, bool, bool]:
        """One update. Gives all ranks' loss sum and count, and whether any wants to stop, to save, or was slow."""
        state = self._state
        world, train, monitor, parallel = state.world, state.train, state.monitor, state.parallel
        world.seed(train.seed, step, world.rank)
        self._share_statistics(step, len(micro_batches))
        save_is_due = time.monotonic() >= state.save_deadline
        shared = torch.tensor([0, 0, monitor.stop_requested, save_is_due, 0], dtype=torch.float64)
        shared = shared.to(world.device, non_blocking=True)
        # The true count is known only after the last pass. Until then this keeps gradients in fp16's range.
        guess = state.loader.order.global_batch
        for number, micro_batch in enumerate(micro_batches, 1):
            if not (micro_batch.is_real or number == len(micro_batches) or parallel.needs_all_ranks):
                monitor.enter(Phase.FORWARD)  # nobody waits for this pass, but we must not seem to be behind
                monitor.enter(Phase.BACKWARD)
                continue
            with parallel.accumulating(number < len(micro_batches)):
                monitor.enter(Phase.FORWARD)
                monitor.note_shapes(micro_batch.batch)
                loss, count = parallel(state.task.loss, state.loader.to_device(micro_batch))
                if micro_batch.is_real:
                    shared[0].add_(loss.detach())
                    shared[1].add_(count)
                if number == len(micro_batches):
                    if monitor.is_in_slow_step:
                        shared[4].add_(1)
                    exchange = dist.all_reduce(shared, async_op=True)  # it travels during the backward pass
                monitor.enter(Phase.BACKWARD)
                weight = world.size / guess if micro_batch.is_real else 0.0
                self._stopwatch.backward(state.scaler.scale(loss * weight))
        monitor.enter(Phase.UPDATING)
        total, count, stop, save, slow = self._read(shared, exchange)
        state.scaler.unscale_(state.optimizer)
        if count != guess:
            parallel.scale_gradients(guess / max(count, 1))
        if train.clip_norm:
            parallel.clip_gradients(train.clip_norm)
        for group in state.optimizer.param_groups:
            group["lr"] = optim.learning_rate(train, step, state.total)
        state.scaler.step(state.optimizer)
        state.scaler.update()
        state.optimizer.zero_grad()
        return total, count, stop > 0, save > 0, slow > 0

    def _read(self, shared: torch.Tensor, exchange: dist.Work) -> list[float]:
        """On a stream of its own this needs only the forward pass to be over. The main stream would make the host
        wait for the backward pass too, and leave the GPU idle until the next step was queued."""
        with torch.cuda.stream(self._side_stream) if self._side_stream else contextlib.nullcontext():
            exchange.wait()
            return shared.tolist()

    def _share_statistics(self, step: int, passes: int) -> None:
        """A batch of one sample uses BatchNorm's stored statistics. Only rank 0's are the same after a resume."""
        state, order = self._state, self._state.loader.order
        samples = min(order.global_batch, order.samples - step % state.per_epoch * order.global_batch)
        if self._statistics and samples < 2 * passes * state.world.size:
            state.monitor.enter(Phase.SHARING_STATISTICS)
            state.world.broadcast(self._statistics)
