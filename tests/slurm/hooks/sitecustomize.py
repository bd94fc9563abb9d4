"""Has the ranks note which samples they learn from, and obey a test's orders. The nodes have it on PYTHONPATH."""

import hashlib
import os
import socket
import time
from pathlib import Path

HERE = Path(__file__).parent
last_images = []


def before_forward(module, inputs):
    while not module.training and (HERE / "hold-evaluation").exists():
        (HERE / "evaluating").touch()
        time.sleep(0.1)
    if isinstance(module, torch.nn.Conv2d) and module.in_channels == 1:  # the model's first layer
        last_images[:] = inputs[0]


def after_update(*_):
    with (HERE / f"seen-{socket.gethostname()}-{os.getpid()}").open("a") as file:
        file.writelines(hashlib.sha256(image.numpy().tobytes()).hexdigest() + "\n" for image in last_images)
    if (HERE / f"raise-{os.environ['RANK']}").exists():
        raise ZeroDivisionError("as the test ordered")
    if (HERE / "slow").exists():
        time.sleep(1)


if "LOCAL_RANK" in os.environ:
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    torch.nn.modules.module.register_module_forward_pre_hook(before_forward)
    register_optimizer_step_post_hook(after_update)
