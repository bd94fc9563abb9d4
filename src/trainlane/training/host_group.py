"""Collectives on the host, for waits whose length depends on the model and the disk."""

from typing import Any

import torch.distributed as dist

from trainlane.workspace.heartbeats import FOR_EVER


def new_host_group() -> Any:
    """Of all ranks, each of which must ask for it. The watchdog ends a wait for a rank that is stuck."""
    return dist.new_group(backend="gloo", timeout=FOR_EVER)
