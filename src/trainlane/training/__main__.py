"""A rank's entry point. Whatever ends it, the follower finds a record of why."""

import gc
import os
import socket
import sys
import time
import traceback
from collections.abc import Iterator
from pathlib import Path

from trainlane.errors import InputError, explain
from trainlane.training.monitor import RankMonitor
from trainlane.workspace import AttemptFolder
from trainlane.workspace.records import GPU_IS_FULL, Cause, Failure

# What gloo, NCCL and the store say when it is another rank that has gone.
_PEER_ERRORS = ("DistBackendError", "DistNetworkError", "DistStoreError")
_PEER_TEXTS = (
    "gloo/transport",
    "Connection closed by peer",
    "Connection reset by peer",
    "NCCL communicator was aborted",
)


def _messages(error: BaseException | None) -> Iterator[str]:
    """Its own, and those of the errors that led to it. The compiler and FSDP's hooks raise others in their place."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield f"{type(error).__name__}: {error}".strip()
        error = error.__cause__ or error.__context__


def _classify(error: BaseException) -> tuple[Cause, str]:
    if known := explain(error):
        return "input" if isinstance(known, InputError) else "fatal", str(known)
    if full := next(filter(GPU_IS_FULL.search, _messages(error)), None):
        return "gpu-memory", full[:2000]
    name, message = type(error).__name__, next(_messages(error))[:2000]
    if name == "MemoryError" or "can't allocate memory" in message:
        return "host-memory", message
    return "peer" if name in _PEER_ERRORS or any(text in message for text in _PEER_TEXTS) else "error", message


def main(attempt: AttemptFolder) -> int:
    rank = int(os.environ["RANK"])
    monitor = RankMonitor(attempt, rank)  # before torch's slow import, so that signals are already handled
    try:
        gc.disable()  # imports make many objects and no garbage
        from trainlane.training.rank import run

        gc.freeze()
        gc.enable()
        run(attempt, monitor)
    except BaseException as error:  # torch.distributed.checkpoint raises outside Exception
        cause, message = _classify(error)
        trace = "" if cause in ("input", "fatal") else traceback.format_exc()
        print(f"rank {rank}: {trace or message}", file=sys.stderr, flush=True)
        Failure(
            cause=cause,
            message=message,
            time=time.time(),
            node=int(os.environ["GROUP_RANK"]),
            host=socket.gethostname(),
            rank=rank,
            step=monitor.heartbeat.step,
            phase=monitor.heartbeat.phase,
            traceback=trace,
        ).leave(attempt.rank_failure(rank))
        return 1
    finally:
        monitor.publish()
    return 0


if __name__ == "__main__":
    code = main(AttemptFolder(Path(sys.argv[1])))
    sys.stdout.flush()
    os._exit(code)  # an orderly exit would wait for threads that are stuck in a broken collective
