"""A rank's life: it joins the others, does its part of a stage, and leaves with them."""

import gc

import torch
import torch.distributed as dist

from trainlane.settings import Settings
from trainlane.training import probe
from trainlane.training.monitor import RankMonitor
from trainlane.training.scoring import Scoring
from trainlane.training.script import ScriptRunner
from trainlane.training.stages import Stages
from trainlane.training.trackers import tensorboard
from trainlane.workspace import AttemptFolder
from trainlane.workspace.records import JobSpec, Outcome


def run(attempt: AttemptFolder, monitor: RankMonitor) -> None:
    spec = JobSpec.load(attempt.spec)
    settings = Settings.model_validate(spec.settings)
    if settings.train.script and spec.stage == "train":
        ScriptRunner(attempt, monitor).run()
        return
    world = probe.join(attempt, settings, strict=spec.stage != "doctor")
    outcome = Outcome(finished=True) if spec.stage == "doctor" else _work(Stages(attempt, monitor, world), spec)
    if world.rank == 0:
        if outcome.evaluation and not spec.model:
            tensorboard.add_evaluation(attempt.run, outcome.evaluation, outcome.exported_step)
        monitor.publish()
        outcome.save(attempt.outcome)
    world.wait_for_all()  # a rank that ends before the outcome exists counts as lost
    dist.destroy_process_group()


def _work(stages: Stages, spec: JobSpec) -> Outcome:
    # Here, so that a user's script keeps torch's defaults. What mixed precision leaves in fp32, such as rotary
    # positions, needs all its bits.
    if stages.world.device.type == "cuda" and stages.world.dtype == torch.float32:
        torch.set_float32_matmul_precision("high")  # TF32, which cuDNN's convolutions use already
    if spec.stage == "evaluate":
        return Scoring(stages).run()
    outcome = stages.train()
    if spec.then_evaluate and outcome.finished:
        stages.world.wait_for_all()  # for the export
        gc.collect()
        scored = Scoring(stages).run()
        outcome.evaluation, outcome.test = scored.evaluation, scored.test
    return outcome
