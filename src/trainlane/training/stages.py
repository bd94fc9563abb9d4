"""A rank's part in the train and evaluate stages: the pieces are put together here."""

import torch.distributed as dist

from trainlane import console
from trainlane.data.order import Order
from trainlane.data.shards.format import MANIFEST, Manifest
from trainlane.data.shards.reader import SplitReader
from trainlane.data.sources import SYNTHETIC
from trainlane.errors import TrainlaneError
from trainlane.settings import Settings
from trainlane.tasks.base import Context, task_class
from trainlane.training.evaluation import evaluate
from trainlane.training.loader import Loader
from trainlane.training.monitor import Monitor
from trainlane.training.parallel import Parallel
from trainlane.training.world import World
from trainlane.workspace import AttemptFolder
from trainlane.workspace.files import seal, staged
from trainlane.workspace.records import JobSpec, Outcome


class Stages:
    def __init__(self, attempt: AttemptFolder, monitor: Monitor, world: World) -> None:
        self.attempt, self.monitor, self.world = attempt, monitor, world
        self.spec = JobSpec.load(attempt.spec)
        self.settings = Settings.model_validate(self.spec.settings)
        root = attempt.run.workspace.root
        self.dataset = root / self.spec.dataset
        base_model = root / self.spec.base_model if self.spec.base_model else None
        self.manifest = Manifest.load(self.dataset / MANIFEST)
        self.task = task_class(self.settings.task)(Context(self.settings, self.manifest, base_model))

    def loader(self, split: str) -> Loader:
        train, reader = self.settings.train, SplitReader(self.dataset, split)
        if split == "train":
            order = Order(reader.split.samples, reader.sample_bytes, self.spec.global_batch, train.seed)
        else:
            order = Order(reader.split.samples, reader.sample_bytes, train.batch_size * self.world.size, None)
        repeat = split == "train" and self.manifest.format == SYNTHETIC
        return Loader(reader, order, self.task, self.world, train.batch_size, repeat=repeat)

    def train(self) -> Outcome:
        from trainlane.training.loop import Loop  # its imports take seconds that evaluation can save

        world, train = self.world, self.settings.train
        world.seed(train.seed)
        model = self.task.build()
        if world.rank == 0:
            trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
            precision = str(world.dtype).removeprefix("torch.")
            console.note(
                f"{trained:,} trainable parameters, {precision} on {world.device.type}, "
                f"{console.count(world.size, 'rank')} over {dist.get_backend()}, global batch {self.spec.global_batch}"
            )
        parallel = Parallel(model, world, training=True)
        loaders = self.loader("train"), self.loader("eval")
        loop = Loop(train, self.task, parallel, loaders, world, self.attempt, self.monitor)
        step = loop.run()
        if step == loop.total:
            self.export(parallel)
        return Outcome(finished=step == loop.total, step=step)

    def export(self, parallel: Parallel) -> None:
        self.monitor.enter("exporting", slow=True)
        weights = parallel.whole_state()
        if self.world.rank != 0:
            return
        if broken := [name for name, tensor in weights.items() if not tensor.isfinite().all()]:
            raise TrainlaneError(
                f"{broken[0]} is not finite after step {self.monitor.beat.step}. Lower train.learning_rate."
            )
        with staged(self.attempt.run.model) as folder:
            self.task.export(parallel.model, weights, folder)
            seal(folder)
            self.attempt.check_lease()

    def evaluate(self) -> Outcome:
        parallel = Parallel(self.task.load(self.attempt.run.model), self.world, training=False)
        metrics = evaluate(self.task, parallel, self.loader("eval"), self.monitor, show=self.world.rank == 0)
        return Outcome(finished=True, evaluation=metrics)
