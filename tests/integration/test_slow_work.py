"""Long work on any rank is not a hang, and a hang still is. The clock is the test's own."""

import json
import time
from datetime import timedelta
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.support import ranks
from trainlane.launch import watchdog
from trainlane.launch.base import job_for
from trainlane.settings import load
from trainlane.training import compiling, monitor
from trainlane.workspace import heartbeats
from trainlane.workspace.records import JobSpec, Phase


def spec_of(*overrides, **fields):
    settings = load("quickstart", ["cluster.nodes=2", *overrides]).model_dump(mode="json")
    return JobSpec(stage="train", settings=settings, dataset="", **fields)


class Job:
    """Two ranks' monitors and their watchdog, without their threads."""

    def __init__(self, folder, spec):
        self.now, self._folder = 0.0, folder
        spec.save(folder.spec)
        self._settings = load("quickstart", [])

    def start(self):
        with (
            mock.patch.multiple(monitor, threading=mock.MagicMock(), signal=mock.Mock(), faulthandler=mock.Mock()),
            mock.patch.object(type(self._folder), "stack"),
        ):
            self.ranks = [monitor.RankMonitor(self._folder, rank) for rank in range(2)]
        return self

    def step(self, sizes=(8, 8), *, seconds=1.0, ends=True):
        for rank, size in zip(self.ranks, sizes, strict=True):
            rank.enter(Phase.FORWARD)
            rank.note_shapes({"pixels": torch.empty(size, 4, 4, 3)})
        was_slow = any(rank.is_in_slow_step for rank in self.ranks)
        for rank in self.ranks if ends else []:
            rank.learn(seconds, was_slow=was_slow)

    def warm(self):
        for _ in range(3):
            self.step()
        return self

    def seconds_to_alarm(self, meanwhile=lambda seconds: None, *, tick=1):
        dog, began = watchdog.Watchdog(job_for(self._folder, self._settings)), self.now
        while not dog.is_investigating:
            meanwhile(self.now - began)
            for first, second in [self.ranks] if hasattr(self, "ranks") else []:
                first.publish()
                second._tell_of_long_work()
            dog.check()
            self.now += tick
        self._folder.stack_request.unlink()
        return self.now - began


@pytest.fixture
def job(space, monkeypatch):
    def make(*overrides, **fields):
        folder = space.run("run").attempt("train-1")
        folder.path.mkdir(parents=True, exist_ok=True)
        made = Job(folder, spec_of(*overrides, **fields))
        for module in (monitor, watchdog):
            monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: made.now))
        return made

    return make


@pytest.mark.parametrize(
    ("overrides", "hangs", "limit"),
    [([], 0, 900), ([], 2, 3600), (["cluster.hang_seconds=5000"], 0, 5000), (["cluster.hang_seconds=5"], 0, 900)],
)
def test_hang_seconds_and_earlier_hangs_raise_the_time_to_start(job, overrides, hangs, limit):
    made = job(*overrides, hangs=hangs)
    assert made.seconds_to_alarm(tick=20) == pytest.approx(limit, abs=40)  # before any heartbeat
    assert made.start().seconds_to_alarm(tick=20) == pytest.approx(limit, abs=60)


def test_a_new_shape_on_a_cpu_without_compile_is_an_ordinary_step(job):
    made = job().start().warm()
    made.step((8, 3), ends=False)
    assert made.seconds_to_alarm() == pytest.approx(30, abs=2)


@pytest.mark.parametrize("sizes", [(3, 8), (8, 3)])
def test_a_new_shape_on_either_rank_gets_time_to_compile_once_and_leaves_the_pace_alone(job, sizes):
    made = job("train.compile=true").start().warm()
    made.step(sizes, ends=False)
    assert made.seconds_to_alarm(tick=10) == pytest.approx(3600, abs=40)
    made.step(sizes, seconds=500)
    made.step(sizes, seconds=500)  # where a GPU's host would wait for it
    made.step(sizes, ends=False)
    assert made.seconds_to_alarm() == pytest.approx(30, abs=2)


def test_rows_of_ever_other_lengths_are_slow_only_when_much_longer(job):
    rank, slow = job("train.compile=true").start().ranks[0], []
    for length in (600, 700, 1000, 513, 1500):
        rank.note_shapes({"ids": torch.empty(2, length)})
        slow.append(rank.is_in_slow_step)
        rank.learn(1)
    assert slow == [True, False, False, False, True]


def test_rank_0_may_wait_for_as_long_as_another_rank_moves(job):
    made = job().start()
    seconds = made.seconds_to_alarm(
        lambda at: at <= 5000 and at % 500 == 0 and made.ranks[1].report_progress(), tick=20
    )
    assert 5900 <= seconds <= 6100


def test_rank_0_may_wait_for_a_rank_that_still_saves_but_not_behind_one(job):
    made = job().start().warm()
    for rank in made.ranks:
        rank.enter(Phase.SAVING, slow=True)
    made.ranks[0].enter(Phase.LOADING)
    assert made.seconds_to_alarm(tick=5) == pytest.approx(900, abs=20)
    made.ranks[1].enter(Phase.LOADING)
    made.ranks[1].enter(Phase.SAVING, slow=True)
    assert made.seconds_to_alarm() == pytest.approx(30, abs=2)


def test_collectives_give_up_only_where_no_watchdog_looks():
    assert heartbeats.collective_timeout(spec_of()) == heartbeats.FOR_EVER
    assert heartbeats.collective_timeout(spec_of("train.script=a.py")) == timedelta(minutes=30)
    assert heartbeats.collective_timeout(spec_of("cluster.hang_seconds=3600", is_followed=False)) == timedelta(hours=2)


def note_timeouts(attempt, rank):
    """Also make rank 0 late for a barrier, by more than the collectives would then wait."""
    from trainlane.training.stages import Stages

    train = Stages.train

    def noting(self):
        outcome, world, host = train(self), self.world, torch.device("cpu")
        groups = list(torch.distributed.distributed_c10d._world.pg_map)
        days = [group._get_backend(host).options._timeout.days for group in groups]
        (attempt.path / f"days-{rank}").write_text(json.dumps(days))
        with mock.patch.object(torch.distributed, "barrier"):
            if rank == 0:
                time.sleep(0.2)
                (attempt.path / "late").touch()
            world.wait_for_all()
        assert (attempt.path / "late").exists()
        return outcome

    Stages.train = noting


def test_every_group_outwaits_the_watchdog_and_ranks_wait_for_the_first_on_the_store(space, digits):
    given = [f"data.source={digits}", "model.name=mnist-cnn", "train.max_steps=1", "train.parallelism=hybrid"]
    ran = ranks.job(space, "run", *given, "train.batch_size=4", ranks=2, hook=note_timeouts)
    assert ran.outcome.finished
    days = json.loads((ran.attempt.path / "days-1").read_text())
    assert len(days) >= 3 and min(days) >= 7


class Block(torch.nn.Module):
    def __init__(self, width, index=0):
        super().__init__()
        self.layer, self.index = torch.nn.Linear(width, width), index

    def forward(self, x):
        return x + self.layer(x).relu()


def test_only_blocks_that_can_share_a_graph_and_make_up_the_model_are_compiled_apart():
    def blocks(*layers):
        return len(compiling.repeated_blocks(torch.nn.Sequential(*layers)))

    assert blocks(torch.nn.Embedding(1000, 8), *(Block(8) for _ in range(4))) == 4
    assert blocks(*(Block(8, index) for index in range(4))) == 0
    assert blocks(Block(8), Block(8), Block(16), Block(16)) == 0


@pytest.mark.parametrize("depth", [1, 12])
def test_a_model_of_torchs_own_classes_makes_one_graph_and_each_compilation_is_announced(monkeypatch, depth):
    graphs, rank = [], mock.Mock()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=lambda g, _: graphs.append(g) or g))
    layers = (torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU()) for _ in range(depth))
    model, x = torch.nn.Sequential(*layers), torch.randn(4, 8, requires_grad=True)
    wanted, names = model(x), list(model.state_dict())
    try:
        compiling.compile_model(model)
        compiling.announce_compilations(rank)
        assert all(torch.equal(model(x), wanted) for _ in range(2)) and list(model.state_dict()) == names
        assert len(graphs) == rank.expect_slow_step.call_count == 1
        model(torch.randn(3, 8, requires_grad=True))
        assert len(graphs) == rank.expect_slow_step.call_count == 2
    finally:
        torch.compiler.reset()
