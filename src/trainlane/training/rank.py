"""A rank's life: it joins the others, does its part of a stage, and leaves with them."""

import gc
import importlib
from pathlib import Path

import torch
import torch.distributed as dist

from trainlane import console
from trainlane.settings import Settings
from trainlane.training import probe
from trainlane.training.monitor import RankMonitor
from trainlane.training.scoring import Scoring
from trainlane.training.script import ScriptRunner
from trainlane.training.stages import Stages
from trainlane.training.trackers import tensorboard
from trainlane.training.world import World
from trainlane.workspace import AttemptFolder
from trainlane.workspace.files import refresh
from trainlane.workspace.records import JobSpec, Outcome, Phase


def run(attempt: AttemptFolder, monitor: RankMonitor) -> None:
    spec = JobSpec.load(attempt.spec)
    settings = Settings.model_validate(spec.settings)
    if settings.train.script and spec.stage == "train":
        ScriptRunner(attempt, monitor).run()
        return
    world = probe.join(attempt, settings, strict=spec.stage != "doctor")
    outcome = Outcome(finished=True) if spec.stage == "doctor" else _work(attempt, monitor, world, spec)
    if world.rank == 0:
        monitor.publish()
        outcome.save(attempt.outcome)
    world.wait_for_all()  # a rank that ends before the outcome exists counts as lost
    dist.destroy_process_group()


def _work(attempt: AttemptFolder, monitor: RankMonitor, world: World, spec: JobSpec) -> Outcome:
    # Here, so that a user's script keeps torch's defaults. What mixed precision leaves in fp32, such as rotary
    # positions, needs all its bits.
    if world.device.type == "cuda" and world.dtype == torch.float32:
        torch.set_float32_matmul_precision("high")  # TF32, which cuDNN's convolutions use already

    def score_next(so_far: Path, next_spec: JobSpec) -> Outcome:
        """As a job of its own would: with a new task, and the model from its files."""
        monitor.enter(Phase.EVALUATING, slow=True)
        if world.rank == 0:
            monitor.publish()
            outcome.save(so_far)
        world.wait_for_all()
        refresh(attempt.run.model, 1)  # another node has only just written it
        gc.collect()
        return Scoring(Stages(attempt, monitor, world, next_spec)).run()

    if spec.stage == "evaluate":
        outcome = Scoring(Stages(attempt, monitor, world)).run()
    else:
        _import_for_training()
        outcome = Stages(attempt, monitor, world).train()
        if not (outcome.finished and spec.then_evaluate):
            return outcome
        scored = score_next(attempt.exported, spec)
        outcome.evaluation, outcome.test = scored.evaluation, scored.test
    if world.rank == 0 and outcome.evaluation and not spec.model:
        tensorboard.add_evaluation(attempt.run, outcome.evaluation, outcome.exported_step)
    if spec.then_score:
        if world.rank == 0:
            console.note(f"evaluating the current model, {Path(spec.then_score.model).name}, on this run's data")
        outcome.published_evaluation = score_next(attempt.evaluated, spec.then_score).evaluation
    return outcome


def _import_for_training() -> None:
    """Optimizers and DDP import torch's compiler at first use. This keeps it from the garbage collector."""
    gc.disable()
    for module in ("torch._dynamo", "trainlane.training.loop"):
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
