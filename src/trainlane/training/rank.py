"""A rank's life: it joins the others, does its part of a stage, and leaves with them."""

import torch.distributed as dist

from trainlane.settings import Settings
from trainlane.training import events, probe
from trainlane.training.monitor import Monitor
from trainlane.training.stages import Stages
from trainlane.workspace import AttemptFolder
from trainlane.workspace.records import JobSpec, Outcome


def run(attempt: AttemptFolder, monitor: Monitor) -> None:
    spec = JobSpec.load(attempt.spec)
    world = probe.join(attempt, Settings.model_validate(spec.settings), strict=spec.stage != "doctor")
    if spec.stage == "doctor":
        outcome = Outcome(finished=True)
    else:
        stages = Stages(attempt, monitor, world)
        outcome = stages.train() if spec.stage == "train" else stages.evaluate()
    if world.rank == 0:
        if outcome.evaluation:
            events.add_evaluation(attempt.run, outcome.evaluation)
        monitor.publish()
        outcome.save(attempt.outcome)
    dist.barrier()  # a rank that ends before the outcome exists counts as lost
    dist.destroy_process_group()
