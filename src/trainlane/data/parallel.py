"""Parallel work that keeps its order and a bounded amount in memory."""

import itertools
import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from typing import TypeVar

from trainlane import host

Item = TypeVar("Item")
Made = TypeVar("Made")


def chunks(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    iterator = iter(items)
    while chunk := list(itertools.islice(iterator, size)):
        yield chunk


def _start_worker(read: int, write: int) -> None:
    # A forked worker holds its parent's locks, so it must not outlive it. Signals are the parent's to handle.
    os.close(write)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    host.when_closed(read, lambda: os._exit(1))


def ordered_map(
    function: Callable[[Item], Made], items: Iterable[Item], workers: int, *, processes: bool = False
) -> Iterator[Made]:
    """Like `map`, with `workers` items under way ahead of the consumer. With none, it is `map`."""
    if workers == 0:
        yield from map(function, items)
        return
    pool: Executor
    pipe = os.pipe() if processes else ()
    if pipe:
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, pipe)
    else:
        pool = ThreadPoolExecutor(workers)
    pending: deque[Future[Made]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=processes, cancel_futures=True)
        for descriptor in pipe:
            os.close(descriptor)
