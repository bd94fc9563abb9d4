"""A child process for work whose cost the input decides. Inside one call to C, only a signal can stop such work."""

import contextlib
import gc
import multiprocessing
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Generic, Self, TypeVar

import psutil

from trainlane.errors import TrainlaneError

Item = TypeVar("Item")
Result = TypeVar("Result")

_POLL_SECONDS = 0.02


@contextlib.contextmanager
def cpu_limit(seconds: float) -> Iterator[None]:
    """Inside a worker, end it if the block takes longer. It counts CPU time, so a busy machine makes no difference."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


class Worker(Generic[Item, Result]):
    """Applies a function in a forked process, which may grow by `memory` bytes."""

    def __init__(self, function: Callable[[Item], Result], memory: int) -> None:
        self._function = function
        self._connection, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("fork").Process(target=self._serve, args=(theirs,), daemon=True)
        self._process.start()
        theirs.close()
        self._done = threading.Event()
        limit = psutil.Process().memory_info().rss + memory
        self._watchdog = threading.Thread(target=self._watch, args=(limit,), daemon=True)
        self._watchdog.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._watchdog.join()
        self._process.kill()
        self._process.join()
        self._connection.close()

    def _watch(self, limit: int) -> None:
        # An rlimit would count address space, of which an allocator may have gigabytes in reserve.
        with contextlib.suppress(psutil.NoSuchProcess):
            child = psutil.Process(self._process.pid)
            while not self._done.wait(_POLL_SECONDS):
                if child.memory_info().rss > limit:
                    child.kill()

    def _serve(self, connection: Connection) -> None:
        self._connection.close()  # so that the parent's death is noticed
        gc.freeze()  # collecting would copy the parent's pages
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        for number in (signal.SIGTERM, signal.SIGPROF):
            signal.signal(number, signal.SIG_DFL)
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                for item in connection.recv():
                    try:
                        connection.send(self._function(item))
                    except Exception as error:
                        connection.send(error)

    def map(self, items: Sequence[Item]) -> Iterator[Result]:
        """Raises what the function raises, `MemoryError` past the memory, and `TimeoutError` past a `cpu_limit`."""
        try:
            self._connection.send(items)
        except ConnectionError:
            raise self._cause_of_death() from None
        for _ in items:
            try:
                result = self._connection.recv()
            except (EOFError, OSError):
                raise self._cause_of_death() from None
            if isinstance(result, Exception):
                raise result
            yield result

    def _cause_of_death(self) -> Exception:
        self._process.join()
        code = self._process.exitcode
        if code == -signal.SIGPROF:
            return TimeoutError()
        if code in (-signal.SIGKILL, -signal.SIGABRT):  # C++ aborts when an allocation fails
            return MemoryError()
        return TrainlaneError(f"A worker that reads the data ended with exit code {code}. Check the data's files.")
