"""LoRA and QLoRA in the real loop."""

import re

import pytest
import torch

from benchmarks.kit import DEVICE
from tests.gpu import jobs
from trainlane.tasks.causal_lm import exported
from trainlane.tasks.causal_lm.task import CausalLanguageModelling
from trainlane.workspace.observations import Observations


@pytest.mark.parametrize("method", ["lora", "qlora"])
def test_adapters_learn_from_packs_and_answer(space, llama, method, record_property):
    settings = [f"model.method={method}", "train.max_steps=20", "train.batch_size=2", "train.learning_rate=1e-2"]
    job = jobs.train(space, method, *llama, *settings, evaluate=True)
    metrics, folder = job.outcome.evaluation, job.attempt.run.model
    record_property("loss", {"before": metrics["base_loss"], "after": metrics["loss"]})
    assert metrics["loss"] < metrics["base_loss"] - 0.3
    assert "unpacked" not in job.log and "computed whole" not in job.log
    assert Observations(job.attempt).splits()[0].step_flops > 0

    weights = exported.read(folder, torch.device(DEVICE), torch.bfloat16).parameters()
    four_bit = {weight.device.type for weight in weights if weight.dtype == torch.uint8}
    assert four_bit == ({DEVICE} if method == "qlora" else set())
    with torch.no_grad():
        (answer,) = CausalLanguageModelling.predict(folder, ["Count 3"], 8)
    # The base model gives random bytes, and the trained one pieces of the words that it has seen.
    assert re.fullmatch("[a-z ]+", answer["output"])


def test_lora_resumes_exactly(space, llama):
    jobs.assert_resumes_exactly(space, *llama, "train.batch_size=2", "lora.dropout=0.1")
