"""trainlane run quickstart task=own_task:Perceptron train.code=examples"""

import math

from torch import nn

from trainlane.api import Task


class Perceptron(Task):
    def build(self):
        hidden = nn.Sequential(nn.Linear(math.prod(self.shape), 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.1))
        return nn.Sequential(nn.Flatten(), hidden, nn.Linear(64, len(self.classes)))

    def score(self, model, batch):
        logits, labels = model(batch["images"]), batch["labels"]
        return {
            "loss": nn.functional.cross_entropy(logits, labels, reduction="sum"),
            "count": len(labels),
            "accuracy": (logits.argmax(1) == labels).sum(),
        }
