"""BatchNorm, for batches too small to have statistics."""

import contextlib
from collections.abc import Iterator

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm


def batch_norms(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, _BatchNorm)]


@contextlib.contextmanager
def statistics_for(model: nn.Module, samples: int) -> Iterator[None]:
    """One sample uses the stored statistics. That also keeps the loop's padding batches from leaving a trace."""
    norms = [norm.eval() for norm in batch_norms(model) if norm.training] if samples == 1 else []
    yield
    for norm in norms:
        norm.train()
