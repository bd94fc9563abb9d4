"""Compiled blocks and padded rows, in real ranks and beside the plain way."""

import copy
import functools
import logging
import os
import re

import numpy as np
import pytest
import torch

from tests.support import architectures, tiny_models
from tests.support.ranks import job, largest_difference
from trainlane.tasks.causal_lm import models
from trainlane.tasks.causal_lm.documents import Documents, collate
from trainlane.tasks.causal_lm.network import Network

PLAIN = ["train.optimizer=sgd", "train.learning_rate=0.1", "train.schedule=constant", "train.warmup=0"]
PLAIN += ["data.max_seq_length=64", "train.eval_epochs=0", "train.save_epochs=0", "train.log_steps=1"]


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return tiny_models.counting(tmp_path_factory.mktemp("rows"))


def pack(*lengths):
    places = np.concatenate([np.arange(length) for length in lengths])
    ids = np.random.default_rng(0).integers(2, 300, len(places))
    return Documents.of(collate(np.stack([ids, np.where(places, ids, -100), places])))


def test_blocks_are_compiled_once_under_gradient_checkpointing(tmp_path, monkeypatch):
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "handlers", [])  # pytest's would turn on costly tracing
    kinds = ["sliding_attention", "full_attention"] * 2
    model = models.load(
        architectures.make(tmp_path, "qwen3", layer_types=kinds, use_sliding_window=True, sliding_window=9),
        trusted=False,
    )
    models.recompute_activations(model.requires_grad_(True))
    eager, compiled, graphs, runs = Network(copy.deepcopy(model), 64).train(), Network(model, 64).train(), [], []
    compiled.compile(backend=lambda graph, _: graphs.append(graph) or graph.forward)

    def step(*lengths):
        losses = [network(pack(*lengths)) for network in (compiled, eager)]
        runs.append(len(graphs))
        found, wanted = (
            torch.autograd.grad(loss, [*n.parameters()]) for loss, n in zip(losses, (compiled, eager), strict=True)
        )
        torch.testing.assert_close([losses[0], *found], [losses[1], *wanted], atol=1e-4, rtol=1e-4)

    step(20, 12)  # as many tokens as the model is wide
    step(5)
    step(2, 40, 17, 64)
    with torch.no_grad():
        compiled.eval()(pack(7, 7), each=True)
        compiled.generate([[5, 6, 7]], [], 2)
    compiled.train()
    step(30, 3)
    assert set(runs) == {len(graphs)} and 0 < len(graphs) <= 8
    assert sum(node.target is torch.nn.functional.linear for graph in graphs for node in graph.graph.nodes) >= 7


def counting_graphs(attempt, rank):
    from trainlane.training.loop import Loop

    def backend(graph, _):
        os.write(1, b"<graph>")
        return graph.forward

    step, torch.compile = Loop._step, functools.partial(torch.compile, backend=backend)
    Loop._step = lambda *given: (step(*given), os.write(1, b"<step>"))[0]


def test_sharded_ranks_compile_only_in_their_first_step(space, tmp_path, rows):
    common = [f"model.name={tiny_models.make(tmp_path / 'base')}", f"data.source={rows}", *PLAIN]
    common += ["train.max_steps=4", "train.global_batch_size=2"]
    tuned = ["train.compile=true", "train.gradient_checkpointing=true", "train.parallelism=fsdp", "train.eval_steps=2"]
    compiled = job(space, "compiled", *common, *tuned, ranks=2, recipe="lora", hook=counting_graphs)
    assert largest_difference(compiled.weights, job(space, "eager", *common, recipe="lora").weights) < 1e-5
    first, *later = compiled.log.split("<step>")
    assert "<graph>" in first and len(later) == 4 and "<graph>" not in "".join(later)


def counting_groups(attempt, rank):
    groups = Documents.groups

    def counting(*given):
        made = groups(*given)
        os.write(1, b"<%d>" % len(made))
        return made

    Documents.groups = counting


@pytest.mark.parametrize("method", ["lora", "full"])
def test_sharded_ranks_with_unlike_padding_train_as_one_rank_does(space, tmp_path, rows, method):
    common = [f"model.name={tiny_models.make(tmp_path / 'base', 'bloom')}", f"data.source={rows}", *PLAIN]
    common += [f"model.method={method}", "data.packing=false", "train.max_steps=7", "train.global_batch_size=6"]
    one = job(space, "one", *common, "train.batch_size=1", recipe="lora")
    sharded = ["train.batch_size=3", "train.parallelism=fsdp", "train.eval_steps=2"]
    two = job(space, "two", *common, *sharded, ranks=2, recipe="lora", hook=counting_groups)
    assert largest_difference(one.weights, two.weights) < 1e-5
    counts = [re.findall(r"<\d+>", two.attempt.log(rank).read_text()) for rank in range(2)]
    assert counts[0] != counts[1], "no rank needed a spare pass"
