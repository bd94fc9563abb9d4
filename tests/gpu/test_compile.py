"""`train.compile` makes graphs, and they compute what the eager model does."""

import pytest

from tests.gpu import hooks, jobs


def eager_and_compiled(space, *settings):
    settings = [*settings, *jobs.PLAIN, "train.max_steps=3"]
    eager = jobs.train(space, "eager", *settings)
    compiled = jobs.train(space, "compiled", *settings, "train.compile=true", hook=hooks.showing_graphs)
    assert "TRACED GRAPH" in compiled.log
    return eager, compiled


def test_lora(space, llama, record_property):
    eager, compiled = eager_and_compiled(space, *llama, "train.batch_size=2", "train.gradient_checkpointing=true")
    assert ["TRACED GRAPH" in part for part in compiled.log.split("<step>")] == [True, False, False, False]
    record_property("distance", distance := jobs.adapter_distance(compiled, eager))
    assert distance < 0.05 and jobs.losses(compiled) == pytest.approx(jobs.losses(eager), 0.01)


def test_a_resnet(space, resnet, record_property):
    eager, compiled = map(jobs.losses, eager_and_compiled(space, *resnet))
    record_property("losses", {"eager": eager, "compiled": compiled})
    assert compiled == pytest.approx(eager, abs=0.05)
