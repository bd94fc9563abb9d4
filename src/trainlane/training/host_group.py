"""Collectives on the host, for waits whose length depends on the model and the disk."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist

# The watchdog tells a slow rank from a stuck one, and a rank that dies ends the others' wait.
_TIMEOUT = timedelta(days=14)


def new_host_group() -> Any:
    """Of all ranks, each of which must ask for it."""
    return dist.new_group(backend="gloo", timeout=_TIMEOUT)
