import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from trainlane.data.order import Order

orders = st.builds(
    Order,
    samples=st.integers(1, 300),
    sample_bytes=st.sampled_from([2560, 110_000, 700_000, 9_000_000]),
    global_batch=st.integers(1, 40),
    seed=st.none() | st.integers(0, 2**63 - 1),
)


def epoch_of(order, epoch):
    steps = range(epoch * order.steps_per_epoch, (epoch + 1) * order.steps_per_epoch)
    return [order.batch(step).tolist() for step in steps]


@given(orders, st.integers(0, 5))
def test_each_sample_comes_once_an_epoch_in_full_batches(order, epoch):
    batches = epoch_of(order, epoch)
    assert sorted(itertools.chain(*batches)) == list(range(order.samples))
    assert all(len(batch) == order.global_batch for batch in batches[:-1])


@given(orders, st.integers(0, 1000), st.integers(1, 9))
def test_ranks_share_the_same_global_batch_evenly_at_any_world_size(order, step, world):
    shares = [order.batch(step, rank, world).tolist() for rank in range(world)]
    assert list(itertools.chain(*shares)) == order.batch(step).tolist()
    assert max(map(len, shares)) - min(map(len, shares)) <= 2


@given(orders, st.integers(0, 60), st.integers(0, 4))
def test_windows_continue_from_any_step(order, first, rank):
    steps = range(first, first + 20)
    walked = [
        window.ids[window.at(step)].tolist()
        for window in order.windows(steps, rank, 5)
        for step in window.steps
        if step in steps
    ]
    assert walked == [order.batch(step, rank, 5).tolist() for step in steps]


@given(st.integers(64, 300), st.sampled_from([2560, 700_000]), st.integers(0, 1000))
def test_epochs_and_seeds_give_new_batches(samples, sample_bytes, seed):
    first, second, other = (
        {frozenset(batch) for batch in epoch_of(Order(samples, sample_bytes, 8, seed + shift), epoch)}
        for shift, epoch in ((0, 0), (0, 1), (1, 0))
    )
    assert first != second and first != other


def test_a_rank_reads_long_runs():
    order = Order(1_000_000, 110_000, 1024, seed=0)
    ids = np.concatenate([window.ids for window in order.windows(range(200), 3, 8)])
    assert len(ids) * order.sample_bytes / (np.count_nonzero(np.diff(ids) != 1) + 1) > 3e6


def test_the_order_never_changes():
    """Stored checkpoints continue in it."""
    assert Order(1000, 2560, 4, seed=1).batch(300).tolist() == [777, 222, 942, 844]
    assert Order(10**6, 110_000, 256, seed=2).batch(5000, 1, 64).tolist() == [353415, 353422, 353424, 353430]
