"""The peers of the train rows, for torchrun: `plain_cnn folder FOLDER WORKERS` or `plain_cnn bare STEPS`.

Both train our network with our recipe, and print the images and seconds after the first steps.
"""

import sys
import time
from collections.abc import Iterable

import torch
import torch.distributed as dist
from PIL import Image
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from benchmarks.image_work import fashion_mnist
from trainlane.tasks.image_classification import models

BATCH = 64
UNTIMED_STEPS = 10


def from_folder(folder: str, workers: int) -> Iterable[tuple[Tensor, Tensor]]:
    from torchvision import datasets, transforms

    steps = transforms.Compose([transforms.ToTensor(), transforms.Normalize([0.449], [0.226])])
    images = datasets.ImageFolder(folder, steps, loader=Image.open)
    sampler = torch.utils.data.DistributedSampler(images)
    return torch.utils.data.DataLoader(images, BATCH, sampler=sampler, num_workers=workers)


def from_memory(steps: int) -> Iterable[tuple[Tensor, Tensor]]:
    train, mine = fashion_mnist().train, slice(dist.get_rank(), None, dist.get_world_size())
    images = (torch.from_numpy(train.images[mine]).permute(0, 3, 1, 2) / 255 - 0.449) / 0.226
    labels = torch.from_numpy(train.labels[mine].copy())
    return list(zip(images.split(BATCH), labels.split(BATCH), strict=True))[:steps]


def main(kind: str, *arguments: str) -> None:
    dist.init_process_group("gloo")
    is_bare = kind == "bare"  # the limit that our loop could reach, so it has all of that loop's tuning
    batches = from_memory(int(arguments[0])) if is_bare else from_folder(arguments[0], int(arguments[1]))
    network = models.create("mnist-cnn", 1, 10, (28, 28), pretrained=False)
    if is_bare:
        network.to(memory_format=torch.channels_last)
    model = DistributedDataParallel(network, gradient_as_bucket_view=is_bare)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3, weight_decay=0, fused=is_bare or None)
    count, began = 0, 0.0
    for step, (images, labels) in enumerate(batches, 1):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        count += len(labels) * dist.get_world_size()
        if step == UNTIMED_STEPS:
            count, began = 0, time.perf_counter()
    if dist.get_rank() == 0:
        print(count, time.perf_counter() - began)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
