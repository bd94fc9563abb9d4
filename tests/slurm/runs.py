"""A small run on Slurm, as its user sees it."""

import os
import re
import shutil
import subprocess
from collections import Counter
from pathlib import Path

from tests.support import samples
from tests.support.command import finish, start, wait_for
from trainlane.workspace.records import Heartbeat

SAMPLES, EPOCHS, STEPS = 96, 15, 180
MODEL = [
    "data.source=digits",
    "data.classes=[a,b,c,d]",
    "model.name=mnist-cnn",
    "train.global_batch_size=8",
    f"train.epochs={EPOCHS}",
    "train.eval_epochs=0",
    "train.save_epochs=0",
]


def slurm(*command):
    assert "SLURM_CONF" in os.environ  # without it, Slurm's commands look for a controller
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True).stdout.strip()


def field(job, name):
    return re.search(rf"\b{name}=(\S+)", slurm("scontrol", "show", "job", job))[1]


class SmallRun:
    def __init__(self, space, *overrides, name="small"):
        self.space, self.name = space, name
        self.hooks = space.root / "hooks"
        samples.idx_folder(space.root / "digits", train=SAMPLES)
        shutil.copytree(Path(__file__).parent / "hooks", self.hooks)
        paths = f"cluster.env.PYTHONPATH={self.hooks}:{os.environ['PYTHONPATH']}"
        self.overrides = [*MODEL, "cluster.launcher=slurm", "slurm.time=30", paths, *overrides]

    @property
    def folder(self):
        (only,) = wait_for(self.space.runs)
        return only

    @property
    def job(self):
        """The ID of the run's latest job."""
        return max(int(log.stem) for log in self.folder.submission.parent.glob("*.log"))

    def start(self, *overrides, **options):
        named = ["--name", self.name] * bool(self.name)
        arguments = [*self.overrides, *overrides, "--workspace", self.space.root, *named]
        self.process = start("run", "quickstart", *arguments, **options)
        return self.process

    def run(self, *overrides, code=0, **options):
        return finish(self.start(*overrides, **options), code)

    def order(self, what):
        (self.hooks / what).touch()

    def withdraw(self, what):
        (self.hooks / what).unlink()

    def step_of(self, attempt):
        heartbeat = Heartbeat.peek(self.folder.attempt(attempt).heartbeat(0))
        return heartbeat.step - heartbeat.first_step if heartbeat else 0

    def wait_until_training(self, attempt, beyond=0):
        def is_training():
            assert self.process.returncode or self.process.poll() is None, self.process.communicate()
            return self.space.runs() and self.step_of(attempt) > beyond

        wait_for(is_training, 300)

    def attempts(self):
        return self.folder.state().attempts

    def saw_each_sample_once_an_epoch(self):
        seen = Counter(line for path in self.hooks.glob("seen-*") for line in path.read_text().split())
        return sorted(seen.values()) == [EPOCHS] * SAMPLES
