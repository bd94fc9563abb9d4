"""trainlane run quickstart train.script='examples/plain_script.py --width 128'"""

import argparse
import math

import torch
import torch.distributed as dist
from torch import nn

from trainlane.api import join

parser = argparse.ArgumentParser()
parser.add_argument("--width", type=int, default=64)
width = parser.parse_args().width

job = join()
torch.manual_seed(job.settings.train.seed)
layers = nn.Flatten(), nn.Linear(math.prod(job.shape), width), nn.ReLU(), nn.Linear(width, len(job.classes))
model = nn.Sequential(*layers).to(job.device)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
loader = job.loader("train")

kept = {"model": model, "optimizer": optimizer, "loader": loader}
checkpoint = job.checkpoints / "last.pt"
if checkpoint.exists():
    for name, state in torch.load(checkpoint, "cpu").items():
        kept[name].load_state_dict(state)


def save():
    if job.rank == 0:
        torch.save({name: part.state_dict() for name, part in kept.items()}, checkpoint.with_suffix(".new"))
        checkpoint.with_suffix(".new").replace(checkpoint)


parallel = nn.parallel.DistributedDataParallel(model)
while loader.epoch < job.settings.train.epochs:
    for batch in loader:
        loss = nn.functional.cross_entropy(parallel(batch["images"]), batch["labels"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        job.log(loader.step, loss=loss)
        if job.should_stop():
            save()
            raise SystemExit
    save()
    job.print(f"epoch {loader.epoch}: loss {loss.item():.3f}")

totals = torch.zeros(2, dtype=torch.int64, device=job.device)
for batch in job.loader("eval"):
    totals[0] += (model(batch["images"]).argmax(1) == batch["labels"]).sum()
    totals[1] += len(batch["labels"])
dist.all_reduce(totals)
job.report(accuracy=totals[0] / totals[1], samples=totals[1])
if job.rank == 0:
    torch.save(model.state_dict(), job.output / "model.pt")
