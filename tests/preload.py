"""What the ranks of `tests.ranks` inherit."""

import torch._dynamo  # noqa: F401

import trainlane.tasks.image.task
import trainlane.training.loop
import trainlane.training.rank  # noqa: F401
