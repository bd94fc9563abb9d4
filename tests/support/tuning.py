"""Fine-tunes through the pipeline's steps, and compares the result with the stock model."""

import copy
import pkgutil
from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.support import steps, stock
from trainlane.tasks.causal_lm import preparation
from trainlane.tasks.causal_lm.documents import Documents, collate
from trainlane.tasks.causal_lm.network import Network

_QUICK = ["data.max_seq_length=96", "train.learning_rate=1e-2", "train.eval_epochs=0", "train.save_epochs=0"]


def _noting_logits(attempt, rank):
    """Of the model that was trained, before anything is saved."""
    from trainlane.tasks.causal_lm import answering
    from trainlane.training.parallel import Parallel

    whole_state, answering.EXAMPLE_TOKENS = Parallel.whole_state, 12

    @torch.no_grad()
    def noting(self):
        state = whole_state(self)
        self.model.eval()._set_packs(False)
        torch.save(self(lambda network, _: stock.logits(network.model), {}), attempt.path / f"logits-{rank}.pt")
        return state

    Parallel.whole_state = noting


def tuned(space, base, rows, *overrides, name="run", code=0):
    """A whole run, which must end with `code` unless that is None. Planning asks its questions in this process."""
    settings = [f"model.name={base}", f"data.source={rows}", *_QUICK, *overrides]
    ran = steps.Stepwise(space, name, *settings, recipe="lora", hook=_noting_logits)
    with mock.patch.object(preparation, "ask", lambda question, *given: pkgutil.resolve_name(question)(*given)):
        while ran.code is None:
            ran.step()
    assert code in (None, ran.code), ran.said("error")
    return ran


def trained_logits(ran):
    return torch.load(max(ran.run.logs.glob("train-*/logits-0.pt")))


def assert_packed_equals_unpacked(model):
    """In loss and gradient, where the stock model is given each document on its own."""
    chance, rows = np.random.default_rng(1), []
    for length in (31, 3, 17):
        ids, places = chance.integers(2, 300, length), np.arange(length)
        rows.append(np.stack([ids, np.where(places > length // 3, ids, -100), places]))
    alone, network, expected = copy.deepcopy(model), Network(model, 64).eval(), 0
    for ids, labels, _ in map(torch.from_numpy, rows):
        logits = alone(input_ids=ids[None], use_cache=False).logits[0]
        expected += functional.cross_entropy(logits[:-1], labels[1:], reduction="sum")
    loss = network(Documents.of(collate(np.hstack(rows))))
    assert loss.item() == pytest.approx(expected.item(), 1e-5)
    (loss + expected).backward()
    found, wanted = (
        torch.cat([p.grad.flatten() for p in m.parameters() if p.grad is not None]) for m in (model, alone)
    )
    assert (found - wanted).norm() < 1e-4 * wanted.norm(), (found - wanted).norm() / wanted.norm()
    return network
