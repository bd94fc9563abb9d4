"""trainlane run quickstart train.script=examples/lightning_script.py"""

import math
import os

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from trainlane.api import join

job = join()


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Flatten(), nn.Linear(math.prod(job.shape), len(job.classes)))

    def training_step(self, batch):
        loss = nn.functional.cross_entropy(self.layers(batch["images"]), batch["labels"])
        job.log(self.global_step + 1, loss=loss)
        return loss

    def validation_step(self, batch):
        hits = self.layers(batch["images"]).argmax(1) == batch["labels"]
        self.log("accuracy", hits.float().mean(), batch_size=len(hits), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), job.settings.train.learning_rate)


devices = int(os.environ["LOCAL_WORLD_SIZE"])
trainer = lightning.Trainer(
    accelerator=job.device.type,
    strategy="ddp",
    devices=devices,
    num_nodes=job.world_size // devices,
    max_epochs=job.settings.train.epochs,
    callbacks=[ModelCheckpoint(job.checkpoints, "last", enable_version_counter=False)],
    logger=False,
    enable_progress_bar=False,
)
model, last = Classifier(), job.checkpoints / "last.ckpt"
trainer.fit(model, job.loader("train"), ckpt_path=last if last.exists() else None)
job.report(**trainer.validate(model, job.loader("eval"), verbose=False)[0])
trainer.save_checkpoint(job.output / "model.ckpt", weights_only=True)
