"""Small runs for the tests, and ways to steer them."""

import shutil
from pathlib import Path

from tests.cluster.api import IMAGE, wait_for
from tests.cluster.driver import PipelineRun
from tests.support import mishaps, samples
from trainlane.workspace.records import Heartbeat

STEPS = 250
SMALL_NODES = ["cluster.cpus=1", "cluster.memory=1Gi"]
TINY = ["data.source=digits", "data.classes=[a,b,c,d]", "model.name=mnist-cnn", "train.batch_size=4"]


class TinyRun(PipelineRun):
    """The committed pipeline on two nodes. Its steps crawl until `hurry`, so a test has all the time it needs."""

    _prepared = None  # an earlier run, whose shards save each later one two pods

    def __init__(self, project, *overrides):
        samples.idx_folder(project.space.root / "digits")
        self._orders = project.space.root / "hooks"
        shutil.copytree(Path(__file__).parent / "hooks", self._orders)
        shutil.copy(mishaps.__file__, self._orders)
        self.order("slow")
        pace = [f"train.max_steps={STEPS}", "train.eval_epochs=0", "train.save_epochs=0"]
        settings = [*TINY, *SMALL_NODES, *pace, "cluster.env={PYTHONPATH: /workspace/hooks}", *overrides]
        super().__init__(project, image=IMAGE, name="tiny", overrides="\n".join(settings))
        self.folder = project.space.run("tiny")
        if earlier := TinyRun._prepared:
            shutil.copytree(earlier.project.space.datasets, project.space.datasets)
            self.steps = {name: earlier.steps[name] for name in ("download", "shard")}

    def start(self, name):
        if name == "train":
            TinyRun._prepared = self
        return super().start(name)

    def undisturbed(self):
        """The folder of another run of the same settings, when that has trained."""
        other = PipelineRun(
            self.project, **{key: self._arguments[key] for key in ("image", "overrides")}, name="undisturbed"
        )
        other.steps = {name: self.steps[name] for name in ("download", "shard")}
        other.reach("train").finish()
        return self.project.space.run("undisturbed")

    def order(self, what):
        (self._orders / what).touch()

    def hurry(self):
        (self._orders / "slow").unlink()

    def step_of(self, attempt):
        heartbeat = Heartbeat.peek(self.folder.attempt(attempt).heartbeat(0))
        return heartbeat.step - heartbeat.first_step if heartbeat else 0

    def wait_until_training(self, attempt="train-1", beyond=0):
        def is_training():
            assert self.steps["train"].is_alive(), self.steps["train"].log()
            return self.step_of(attempt) > beyond

        wait_for(is_training)

    def training(self):
        """Run until the ranks have made a step, and give the pipeline's step that follows them."""
        step = self.reach("train")
        self.wait_until_training()
        return step

    def causes(self):
        return [attempt.cause for attempt in self.folder.state().attempts]
