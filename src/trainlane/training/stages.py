"""What a rank needs in either stage, and its part in training: the pieces are put together here."""

import dataclasses
import gc
import os

import torch
import torch.distributed as dist
from torch import nn

from trainlane import console
from trainlane.data.order import Order
from trainlane.data.shards.format import MANIFEST, Manifest
from trainlane.data.shards.reader import SplitReader
from trainlane.data.sources import SYNTHETIC
from trainlane.data.splits import SPLIT_NAMES
from trainlane.errors import TrainlaneError
from trainlane.settings import Settings
from trainlane.tasks.base import Context, SupportsLayout, SupportsPrecompute
from trainlane.tasks.own import trainer_class
from trainlane.training import precomputing
from trainlane.training.loader import BatchLoader
from trainlane.training.monitor import RankMonitor
from trainlane.training.parallel import Parallel, Replicated
from trainlane.training.whole_state import NotFinite
from trainlane.training.world import World
from trainlane.workspace import AttemptFolder, digests, ownership
from trainlane.workspace.files import key_of, seal, staged
from trainlane.workspace.records import JobSpec, Outcome, Phase


class Stages:
    def __init__(self, attempt: AttemptFolder, monitor: RankMonitor, world: World, spec: JobSpec | None = None) -> None:
        self.attempt, self.monitor, self.world = attempt, monitor, world
        self.spec = spec or JobSpec.load(attempt.spec)
        self.settings = Settings.model_validate(self.spec.settings)
        root = attempt.run.workspace.root
        self.dataset = root / self.spec.dataset
        base_model = root / self.spec.base_model if self.spec.base_model else None
        self.manifest = Manifest.load(self.dataset / MANIFEST)
        if self.settings.spec.has_base_model:
            os.environ["HF_HUB_OFFLINE"] = "1"  # for a model's own code too
        context = Context(
            self.settings,
            self.manifest,
            base_model,
            world.device,
            world.dtype,
            classes=tuple(self.spec.classes),
            run=attempt.run,
            trained_details=self.spec.trained_details,
            report_progress=monitor.report_progress,
            adapter=root / self.spec.adapter if self.spec.adapter else None,
            dataset=self.dataset,
            may_defer=True,
        )
        code = root / self.spec.code if self.spec.code else attempt.run.code
        self.task = trainer_class(self.settings.spec.trainer, code)(context)

    def loader(self, split: str, *, batch_size: int = 0) -> BatchLoader:
        train, reader = self.settings.train, SplitReader(self.dataset, split)
        is_given, batch_size = bool(batch_size), batch_size or train.batch_size
        if split == "train":
            order = Order(reader.split.samples, reader.sample_bytes, self.spec.global_batch, train.seed)
        else:
            # Only training samples are packed, so a batch has room for more of these.
            if self.manifest.details.get("packed") and not is_given:
                batch_size *= max(SplitReader(self.dataset, "train").sample_bytes // reader.sample_bytes, 1)
            order = Order(reader.split.samples, reader.sample_bytes, batch_size * self.world.size, None)
        repeat = split == "train" and self.manifest.format == SYNTHETIC
        return BatchLoader(reader, order, self.task, self.world, batch_size, repeat=repeat)

    def parallelize(self, model: nn.Module, *, training: bool, settings: Settings | None = None) -> Parallel:
        settings = settings or self.settings
        kind: type[Parallel] = Replicated
        if settings.train.parallelism != "ddp":
            from trainlane.training.sharded import Sharded  # FSDP is slow to import

            kind = Sharded
        return kind(model, self.world, settings, training=training, report_progress=self.monitor.report_progress)

    def free_memory(self) -> None:
        """That of models which are no longer referred to. DDP, FSDP and compiled code keep them in cycles."""
        if self.settings.train.compile:
            torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()

    def train(self) -> Outcome:
        """Leaves no model in memory, as there may be room for only one."""
        outcome = self._train()
        self.free_memory()
        return outcome

    def _train(self) -> Outcome:
        # Their imports take seconds that evaluation can save.
        from trainlane.training.callbacks import TrainState, default_callbacks
        from trainlane.training.checkpoints import stored_layout
        from trainlane.training.loop import Loop

        world, train = self.world, self.settings.train
        if isinstance(self.task, SupportsLayout) and (layout := stored_layout(self.attempt.run, world)) is not None:
            self.task.set_layout(layout)
        world.seed(train.seed)
        model = self.task.build()
        if world.rank == 0:
            trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
            precision = str(world.dtype).removeprefix("torch.")
            console.note(
                f"{trained:,} trainable parameters, {precision} on {world.device.type}, "
                f"{console.count(world.size, 'rank')} over {dist.get_backend()}, global batch {self.spec.global_batch}"
                + (f", sharded ({train.parallelism})" if train.parallelism != "ddp" else "")
            )
        parallel = self.parallelize(model, training=True)
        loader, eval_loader = self.loader("train"), self.loader("eval")
        try:
            self._precompute(parallel, loader, eval_loader)
        except precomputing.Stopped:
            return Outcome(finished=False, step=max(self.attempt.run.checkpoint_steps(), default=0))
        state = TrainState(self.settings, self.task, parallel, loader, eval_loader, world, self.attempt, self.monitor)
        Loop(state, default_callbacks()).run()
        state.checkpoints.close()
        state.optimizer.state.clear()  # the export needs room for whole tensors
        if not state.is_finished:
            return Outcome(finished=False, step=state.step)
        step = state.loaded_step or state.step
        return Outcome(finished=True, step=state.step, exported_step=step, model_files=self.export(parallel, step))

    def _precompute(self, parallel: Parallel, loader: BatchLoader, eval_loader: BatchLoader) -> None:
        """Before any checkpoint is loaded, and only for the samples that the run will meet."""
        task, train, run = self.task, self.settings.train, self.attempt.run
        if not (isinstance(task, SupportsPrecompute) and task.precomputed_width):
            return
        per_epoch = loader.order.steps_per_epoch
        total, basis = train.total_steps(per_epoch), run.state().basis if self.world.rank == 0 else None
        origin = basis.model_dump(exclude={"batch_per_process"}) if basis else self.attempt.name
        intervals = filter(None, (train.eval_steps, train.eval_epochs * per_epoch))
        evaluates = train.export == "best" or min(intervals, default=total) < total
        for split, target in ({"train": loader} | ({"eval": eval_loader} if evaluates else {})).items():
            order = dataclasses.replace(target.order, global_batch=self.spec.global_batch)
            source = BatchLoader(target.reader, order, self.task, self.world, train.batch_size)
            store = precomputing.Store(run.precomputed(split), key_of(origin, str(self.world.dtype)))
            steps = min(total, per_epoch) if target is loader else order.steps_per_epoch
            label = f"computing {task.precomputed_name} for {SPLIT_NAMES[split]}"
            target.precomputed = precomputing.precompute(task, parallel, source, self.monitor, steps, label, store)

    def export(self, parallel: Parallel, step: int) -> dict[str, str] | None:
        """On rank 0, gives each file's digest."""
        self.monitor.enter(Phase.EXPORTING, slow=True)
        weights = parallel.whole_state()
        if self.world.rank != 0:
            weights.serve()
            return None
        earlier = self.attempt.run.state().model_files
        with staged(self.attempt.run.model, lambda name: ownership.is_exported(name, earlier)) as folder:
            try:
                self.task.export(parallel.model, weights, folder)
            except NotFinite as name:
                raise TrainlaneError(f"{name} is not finite after step {step}. Lower train.learning_rate.") from None
            weights.close()
            seal(folder)
            self.monitor.enter(Phase.CHECKSUMMING, slow=True)
            files = digests.of_model(folder, self.monitor.report_progress)
            self.attempt.check_lease()
        return files
