"""Binds a rank to the cores beside its GPU."""

import contextlib
import os

import psutil

from trainlane import console
from trainlane.settings import Settings


def bind(settings: Settings, local_rank: int) -> int:
    """Gives the number of cores that the rank now has to itself, or 0 if it is left unbound."""
    ranges = settings.rank_cores
    if not ranges:
        return 0
    # On part of a node, Slurm has chosen other cores and other GPUs than the list has in mind.
    if not set().union(*ranges) <= os.sched_getaffinity(0):
        if local_rank == 0:
            console.warn("the ranks are not bound, as the job does not have all the cores of slurm.rank_cores")
        return 0
    for thread in psutil.Process().threads():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, ranges[local_rank])
    return len(ranges[local_rank])
