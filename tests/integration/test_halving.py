"""A run that is out of GPU memory goes on with half its micro-batch."""

import time
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from tests.support import mishaps, ranks, steps
from trainlane.launch import diagnose, halving
from trainlane.launch.attempts import close_attempt, mark_as_lost, new_job
from trainlane.launch.base import is_same_work
from trainlane.settings import load
from trainlane.training.__main__ import _classify
from trainlane.workspace.records import Failure, JobSpec, Phase

SMALL = ["train.batch_size=8", "train.max_steps=6", "train.eval_epochs=0", "train.save_epochs=0", "train.save_steps=2"]
SMALL += ["train.optimizer=sgd", "cluster.max_restarts=0"]


def _fill_up(method, most, from_step, attempt, rank):
    from trainlane.tasks.image_classification.task import ImageClassification

    usual = getattr(ImageClassification, method)

    def limited(self, model, batch):
        if len(batch["labels"]) > most:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return usual(self, model, batch)

    def begin(*_):
        while from_step and from_step not in attempt.run.checkpoint_steps():
            time.sleep(0.02)
        setattr(ImageClassification, method, limited)

    mishaps.at_step(from_step, begin)(attempt, rank) if from_step else begin()


def fits_only(most, method="loss", from_step=0):
    return partial(_fill_up, method, most, from_step)


def test_a_run_halves_until_it_fits_and_ends_with_the_weights_of_an_undisturbed_one(space, digits):
    given = [f"data.source={digits}", "model.name=mnist-cnn", *SMALL, "cluster.nodes=2"]
    hook = mishaps.together(ranks.without_dropout, fits_only(2, from_step=2))
    ran = steps.run(space, "run", *given, hook=hook)
    assert [(a.cause, a.batch_size, a.first_step) for a in ran.result.attempts] == [
        ("gpu-memory", 8, 0),
        ("gpu-memory", 4, 2),
        ("finished", 2, 2),
    ]
    said = "Halving the micro-batch from 8 to 4; the global batch stays 16."
    assert said in ran.said("warning") and ran.result.attempts[0].message.endswith(said)
    assert ran.result.global_batch_size == 16 and "BatchNorm" not in ran.run.attempt("train-3").log(0).read_text()
    straight = steps.run(space, "straight", *given, hook=ranks.without_dropout)
    assert ranks.largest_difference(*(load_file(one.run.model / "model.safetensors") for one in (ran, straight))) < 1e-6


def test_batch_norm_is_mentioned_and_evaluation_halves_without_training_again(space, digits):
    hook = mishaps.together(fits_only(4), fits_only(2, "measure"))
    ran = steps.run(space, "run", f"data.source={digits}", "model.name=resnet8", *SMALL, hook=hook)
    assert [(a.name, a.batch_size) for a in ran.result.attempts] == [("train-1", 8), ("train-2", 4), ("evaluate-1", 2)]
    assert "BatchNorm's statistics change" in ran.run.attempt("train-2").log(0).read_text()
    assert ran.result.status == "succeeded" and ran.run.state().halved["train"].batch_size == 4


class Attempts:
    """A run's records, kept as a step or a drop-in command keeps them. Nothing is started."""

    def __init__(self, space):
        self.run = space.run("run")
        self.run.history.parent.mkdir(parents=True)

    def begin(self, *overrides, stage="train"):
        self.settings = settings = load("quickstart", ["cluster.nodes=2", "train.batch_size=12", *overrides])
        batch = settings.train.global_batch(2) if stage == "train" else 0
        self.asked = JobSpec(stage=stage, settings=settings.model_dump(mode="json"), dataset="", global_batch=batch)
        self.folder = new_job(None, self.run, settings, self.asked).folder
        self.spec = JobSpec.load(self.folder.spec)
        return self.spec.settings["train"]["batch_size"]

    def fail(self, phase=Phase.BACKWARD):
        self.failure = Failure(cause="gpu-memory", message="full", phase=phase)
        return close_attempt(self.run, self.failure)


def test_halving_goes_down_to_one_and_then_names_what_to_change(space):
    attempts, sizes = Attempts(space), []
    while sizes.append(attempts.begin("train.accumulation_steps=3")) or attempts.fail():
        assert attempts.spec.global_batch == 72
        assert is_same_work(attempts.spec.model_copy(update={"is_followed": True}), attempts.asked)
    assert sizes == [12, 6, 3, 2, 1] and attempts.spec.settings["train"]["global_batch_size"] == 72
    assert "train.parallelism=fsdp" in halving.why_not(attempts.settings, attempts.failure)
    assert attempts.begin("train.accumulation_steps=3") == 12


def test_the_half_outlasts_its_step_until_the_user_changes_what_memory_depends_on(space):
    attempts = Attempts(space)
    attempts.begin()
    Failure(cause="peer", message="gone", time=1).leave(attempts.folder.rank_failure(0))
    Failure(cause="gpu-memory", message="full", time=2).leave(attempts.folder.rank_failure(1))
    mark_as_lost(attempts.run)
    assert attempts.begin("train.epochs=9") == attempts.begin(stage="evaluate") == 6
    assert attempts.begin("train.parallelism=fsdp") == 12 and attempts.begin("train.batch_size=10") == 10


def test_the_micro_batch_that_really_ran_is_halved(space):
    attempts = Attempts(space)
    attempts.begin("train.global_batch_size=8")
    assert attempts.fail() and attempts.begin("train.global_batch_size=8") == 2


@pytest.mark.parametrize(
    ("overrides", "phase", "words"),
    [(["train.script=train.py"], Phase.RUNNING_SCRIPT, "not halved"), ([], Phase.STARTING, "while starting")],
)
def test_a_script_or_a_model_that_does_not_fit_is_not_halved(space, overrides, phase, words):
    attempts = Attempts(space)
    attempts.begin(*overrides)
    assert not attempts.fail(phase) and words in halving.why_not(attempts.settings, attempts.failure)


@pytest.mark.parametrize(
    ("kind", "text", "cause"),
    [
        (RuntimeError, "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", "gpu-memory"),
        (RuntimeError, "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", "gpu-memory"),
        (RuntimeError, "CUDA error: out of memory", "gpu-memory"),
        (RuntimeError, "Triton Error [CUDA]: out of memory", "gpu-memory"),
        (RuntimeError, "HIP error: out of memory", "gpu-memory"),
        (RuntimeError, "miopenStatusAllocFailed", "gpu-memory"),
        (torch.distributed.DistBackendError, "NCCL error\nLast error:\nCuda failure 2 'out of memory'", "gpu-memory"),
        (torch.distributed.DistBackendError, "Last error:\nFailed to CUDA calloc 10485760 bytes", "gpu-memory"),
        (torch.distributed.DistBackendError, "Last error:\nFailed to CUDA host alloc 4096 bytes", "peer"),
        (RuntimeError, "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED", "error"),
        (RuntimeError, "out of resource: shared memory, Required: 131072", "error"),
        (RuntimeError, "DefaultCPUAllocator: can't allocate memory", "host-memory"),
    ],
)
def test_a_full_gpu_is_known_by_each_librarys_words(kind, text, cause):
    assert _classify(kind(text))[0] == cause
    assert (diagnose.from_log(0, f"{kind.__name__}: {text}\nexiting").cause == "gpu-memory") == (cause == "gpu-memory")


def test_a_full_gpu_is_found_behind_the_error_that_it_led_to():
    error = RuntimeError("backend='inductor' raised")
    error.__cause__ = torch.OutOfMemoryError("full")
    assert _classify(error) == ("gpu-memory", "OutOfMemoryError: full")
