"""Where no launcher has prepared a job, its first process does, and tells the others."""

import contextlib
import json
from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist

from trainlane.errors import TrainlaneError, explain, from_exit_code

_PREPARING = timedelta(days=2)  # it may include sharding


def from_first(address: str, prepare: Callable[[], str]) -> str:
    """Give every process what `prepare` returns on the first, or raise its error on all.

    `address` is one that `torch.distributed` takes. Unlike a shared file, a connection cannot be stale.
    """
    try:
        store, rank, size = next(dist.rendezvous(address, timeout=timedelta(minutes=30)))
        if rank:
            store.wait(["announcement"], _PREPARING)
            code, text = json.loads(store.get("announcement"))
            with contextlib.suppress(dist.DistError):  # the first may close at once
                store.set(f"heard/{rank}", "")
        else:
            try:
                code, text = 0, prepare()
            except Exception as error:
                if not (known := explain(error)):
                    raise
                code, text = known.exit_code, str(known)
            store.set("announcement", json.dumps([code, text]))
            if size > 1:
                store.wait([f"heard/{other}" for other in range(1, size)])
    except dist.DistError as error:
        raise TrainlaneError(
            f"The nodes did not meet at {address}: {str(error).splitlines()[0]} "
            "Check that all were started, and the first one's log."
        ) from None
    if code:
        raise from_exit_code(code, text)
    return str(text)
