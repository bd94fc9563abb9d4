"""Lets a test pace the ranks and make them fail, through files on the claim. The nodes have it on PYTHONPATH."""

import os
import sys
import time
from pathlib import Path

ORDERS = Path(__file__).parent


def before_step(*_):
    rank = os.environ["RANK"]
    while (ORDERS / f"sleep-{rank}").exists():
        time.sleep(0.1)
    if (ORDERS / f"raise-{rank}").exists():
        raise ZeroDivisionError("as the test ordered")
    if (ORDERS / f"eat-{rank}").exists():
        eaten = []
        while len(eaten) < 64:  # bounded, in case the pod has no limit
            eaten.append(b"x" * (32 << 20))
    if (ORDERS / "slow").exists():
        time.sleep(0.5)


if "LOCAL_RANK" in os.environ:
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    register_optimizer_step_pre_hook(before_step)
    if (ORDERS / "note-samples").exists():
        import mishaps

        from trainlane.workspace import AttemptFolder

        mishaps.note_samples(AttemptFolder(Path(sys.orig_argv[-1])), int(os.environ["RANK"]))
