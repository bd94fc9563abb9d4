"""The image task with a fault, named in the variable SLOW."""

import os
import time

from trainlane.tasks.image.task import ImageClassification


class Slowed(ImageClassification):
    def collate(self, samples, seeds):
        time.sleep(0.25 * (os.environ["SLOW"] == "loader"))
        return super().collate(samples, seeds)

    def loss(self, model, batch):
        time.sleep(0.25 * (os.environ["SLOW"] == f"rank{os.environ['RANK']}"))
        return super().loss(model, batch)
