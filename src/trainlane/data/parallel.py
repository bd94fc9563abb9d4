"""Parallel work that keeps its order and a bounded amount in memory."""

import functools
import itertools
import mmap
import multiprocessing
import os
import pickle
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from trainlane import host
from trainlane.errors import TrainlaneError

Item = TypeVar("Item")
Made = TypeVar("Made")

_lent: dict[int, mmap.mmap] = {}  # by its id, for forked workers to find


def chunks(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    iterator = iter(items)
    while chunk := list(itertools.islice(iterator, size)):
        yield chunk


def drain(items: Iterable[Item], timeout: float) -> list[Item]:
    """All items of a source that may block for ever. `TimeoutError` if none comes for `timeout` seconds."""
    found: list[Item] = []
    ended: Future[None] = Future()

    def pull() -> None:
        try:
            for item in items:
                found.append(item)
            ended.set_result(None)
        except Exception as error:
            ended.set_exception(error)

    threading.Thread(target=pull, daemon=True).start()  # a pool's thread would hold up the process's exit
    seen = 0
    while not wait([ended], timeout).done:
        if seen == len(found):
            raise TimeoutError
        seen = len(found)
    ended.result()
    return found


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
    pipe = list(os.pipe()) if processes else []
    if pipe:
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (pipe[0], pipe[1]))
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
    except BrokenProcessPool:
        os.close(pipe.pop())  # ends the other workers, which ignore the pool's SIGTERM
        raise TrainlaneError(
            "A worker process was killed while it prepared the data, most likely for lack of memory. "
            "Free some, or allow fewer cores, and run again."
        ) from None
    finally:
        pool.shutdown(wait=processes, cancel_futures=True)
        for descriptor in pipe:
            os.close(descriptor)


def _into_slot(
    memory: int, size: int, function: Callable[[Any], Any], job: tuple[int, Any]
) -> tuple[bytes, list[slice]]:
    start, item = job
    places: list[slice] = []

    def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
        begin, content = places[-1].stop if places else start, buffer.raw()
        if begin + len(content) > start + size:
            return True
        places.append(slice(begin, begin + len(content)))
        _lent[memory][places[-1]] = content
        return False

    return pickle.dumps(function(item), 5, buffer_callback=stays_in_pickle), places


def borrowed_map(function: Callable[[Item], Made], items: Iterable[Item], workers: int, size: int) -> Iterator[Made]:
    """`ordered_map` in processes, for large results. Up to `size` bytes of each one's NumPy arrays come through shared
    memory, which is far quicker than a pipe. So they hold only until the next result is asked for."""
    memory = mmap.mmap(-1, (workers + 1) * size)
    _lent[id(memory)] = memory
    jobs = zip(itertools.cycle(range(0, len(memory), size)), items)
    try:
        work = functools.partial(_into_slot, id(memory), size, function)
        for pickled, places in ordered_map(work, jobs, workers, processes=True):
            yield pickle.loads(pickled, buffers=[memoryview(memory)[place] for place in places])
    finally:
        del _lent[id(memory)]
