"""The optimizer, and the learning rate as a pure function of the step."""

import math

import torch
from torch import nn

from trainlane.settings.sections.train import Train


def create(model: nn.Module, train: Train) -> torch.optim.Optimizer:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": train.weight_decay},
        {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0},
    ]
    if train.optimizer == "sgd":
        return torch.optim.SGD(groups, train.learning_rate, train.momentum, foreach=True)
    # The fused kernel is right only where a gradient has its parameter's layout, which DDP ensures.
    return torch.optim.AdamW(groups, train.learning_rate, (train.momentum, 0.999), fused=True)


def learning_rate(train: Train, step: int, total: int) -> float:
    """The rate for a step counted from 0."""
    warmup = int(train.warmup * total if train.warmup < 1 else train.warmup)
    if step < warmup:
        return train.learning_rate * (step + 1) / warmup
    done = (step - warmup) / (total - warmup)
    shape = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1.0}
    return train.learning_rate * shape[train.schedule]
