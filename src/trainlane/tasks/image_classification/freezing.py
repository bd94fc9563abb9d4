"""What `model.freeze` keeps from training."""

import contextlib
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from trainlane import console
from trainlane.errors import InputError
from trainlane.settings.load import suggest
from trainlane.tasks.image_classification.libraries import logits


def _within(name: str, parts: Sequence[str]) -> bool:
    return any(fnmatchcase(f"{name}.", f"{part}.*") for part in parts)


def freeze(model: nn.Module, wanted: bool | Sequence[str], head: Sequence[str]) -> list[nn.Module]:
    """The head is always trained. Gives the modules that are now frozen."""
    parts = wanted if not isinstance(wanted, bool) else ["*"] if wanted else []
    body = {name: weight for name, weight in model.named_parameters() if not _within(name, head)}
    for part in parts:
        if not any(_within(name, [part]) for name in body):
            known = [name for name, _ in model.named_modules() if name and not _within(name, head)]
            outer = [name for name in known if "." not in name]
            shown = outer if len(outer) > 2 else [name for name in known if name.count(".") < 2]
            raise InputError(
                f"model.freeze names '{part}', under which the model has no weights beside its head."
                f"{suggest(part, known)} Its parts are {console.some(shown, 12)}; true freezes all of them."
            )
    for name, weight in body.items():
        weight.requires_grad_(not _within(name, parts))
    return [module for name, module in model.named_modules() if _within(name, parts) and not _within(name, head)]


@contextlib.contextmanager
def as_in_evaluation(modules: Sequence[nn.Module]) -> Iterator[None]:
    """A frozen part keeps its BatchNorm statistics, and has no dropout."""
    changed = [module for module in modules if module.training]
    for module in changed:
        module.training = False
    yield
    for module in changed:
        module.training = True


def features(model: nn.Module, head: nn.Module, images: Tensor) -> Tensor | None:
    """What the head is given. None unless it is a linear layer, and all the rest of the model comes before it."""
    calls: list[Any] = []
    with head.register_forward_hook(lambda _, inputs, output: calls.append((inputs[0], output))):
        result = logits(model(images))
    is_last = type(head) is nn.Linear and len(calls) == 1 and torch.equal(calls[0][1], result)
    return calls[0][0] if is_last else None
