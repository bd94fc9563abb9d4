"""A rank's life: it joins the others, does its part of a stage, and leaves with them."""

import torch.distributed as dist

from trainlane.settings import Settings
from trainlane.training.monitor import Monitor
from trainlane.training.stages import Stages
from trainlane.training.world import World
from trainlane.workspace import AttemptFolder
from trainlane.workspace.records import JobSpec


def run(attempt: AttemptFolder, monitor: Monitor) -> None:
    spec = JobSpec.load(attempt.spec)
    world = World.join(Settings.model_validate(spec.settings))
    stages = Stages(attempt, monitor, world)
    outcome = stages.train() if spec.stage == "train" else stages.evaluate()
    if world.rank == 0:
        monitor.publish()
        outcome.save(attempt.outcome)
    dist.barrier()  # a rank that ends before the outcome exists counts as lost
    dist.destroy_process_group()
