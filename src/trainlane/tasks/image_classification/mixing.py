"""Mixup (Zhang et al., 2018) and CutMix (Yun et al., 2019). Each sample draws its own share, from its own seed."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trainlane.settings.sections.train import Train
from trainlane.tasks.base import Seeds


def _draw(seed: int, train: Train, height: int, width: int) -> list[float]:
    chance = np.random.default_rng(seed)
    cuts = chance.random() < 0.5 if train.mixup and train.cutmix else bool(train.cutmix)
    alpha = train.cutmix if cuts else train.mixup
    share = chance.beta(alpha, alpha)
    if not cuts:
        return [share, 0, height, 0, width]
    edges = []
    for side in (height, width):
        middle, half = int(chance.integers(side)), int(side * math.sqrt(share) / 2)
        edges += [max(middle - half, 0), min(middle + half, side)]
    return [1, *edges]


def draws(seeds: Seeds, train: Train, size: tuple[int, int]) -> Tensor:
    """For each sample, how opaque its partner is, within a box of this top, bottom, left and right."""
    return torch.tensor([_draw(seed, train, *size) for seed in seeds.tolist()], dtype=torch.float32)


def mixed(images: Tensor, labels: Tensor, partners: Tensor, drawn: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """The images that have `partners`, which come first, and each one's share of every class."""
    count, (height, width) = len(partners), images.shape[2:]
    opacity, top, bottom, left, right = drawn[:count, :, None, None, None].unbind(1)
    rows, columns = torch.arange(height, device=images.device)[:, None], torch.arange(width, device=images.device)
    weights = opacity * ((rows >= top) & (rows < bottom) & (columns >= left) & (columns < right))
    targets = functional.one_hot(labels, classes).float()
    shares = (opacity * (bottom - top) * (right - left) / (height * width)).view(count, 1)
    return images[:count].clone().lerp_(images[partners], weights), targets[:count].lerp(targets[partners], shares)
