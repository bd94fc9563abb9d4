"""A task with a fault, named in the variable SLOW."""

import os
import time

from torch import nn

from trainlane.api import Task
from trainlane.tasks.image_classification import models
from trainlane.tasks.image_classification.batches import Batcher

_make_batch = Batcher.__call__


def _slowly(self, samples, seeds):
    time.sleep(0.25 * (os.environ["SLOW"] == "loader"))
    return _make_batch(self, samples, seeds)


Batcher.__call__ = _slowly


class Slowed(Task):
    def build(self):
        return models.create("resnet8", self.shape[0], len(self.classes), self.shape[1:], pretrained=False)

    def score(self, model, batch):
        time.sleep(0.25 * (os.environ["SLOW"] == f"rank{os.environ['RANK']}"))
        loss = nn.functional.cross_entropy(model(batch["images"]), batch["labels"], reduction="sum")
        return {"loss": loss, "count": len(batch["labels"])}
