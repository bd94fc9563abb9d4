"""A trained model's state, fetched into rank 0's host memory one tensor at a time."""

import weakref
from collections.abc import Callable, Iterator, Mapping

import torch.distributed as dist
from torch import Tensor, nn

from trainlane.errors import TrainlaneError
from trainlane.training.host_group import new_host_group


def _is_finite(tensor: Tensor) -> bool:
    if not tensor.is_floating_point() or not tensor.numel():
        return bool(tensor.isfinite().all())
    return all(bound.isfinite() for bound in tensor.aminmax())  # which, unlike isfinite, makes no copies


class NotFinite(TrainlaneError):
    """Has the tensor's name."""


class WholeState(Mapping[str, Tensor]):
    """A tied weight is there under each of its names. Rank 0 reads what it wants and then calls `close`, while the
    others are in `serve`."""

    def __init__(self, model: nn.Module, state: dict[str, Tensor], report_progress: Callable[[], None]) -> None:
        firsts = {parameter: name for name, parameter in model.named_parameters()}
        tied = {name: firsts[parameter] for name, parameter in model.named_parameters(remove_duplicate=False)}
        self._keys = {name: name for name in state} | {name: key for name, key in tied.items() if key in state}
        self._state, self._report_progress = state, report_progress
        self._in_use = weakref.WeakValueDictionary[str, Tensor]()

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def __contains__(self, name: object) -> bool:
        return name in self._keys

    def __getitem__(self, name: str) -> Tensor:
        key = self._keys[name]
        if (tensor := self._in_use.get(key)) is None:
            whole = self._fetch(key)
            if not _is_finite(whole):
                raise NotFinite(key)
            tensor = self._in_use[key] = whole.cpu()
            self._report_progress()
        return tensor

    def _fetch(self, key: str) -> Tensor:
        return self._state[key]

    def serve(self) -> None:
        """Do this rank's part in each of rank 0's reads."""

    def close(self) -> None:
        """Let the other ranks go."""


class GatheredState(WholeState):
    """Rank 0 names each tensor over gloo. So the others enter a collective on the device only together with it,
    however long it takes over writing."""

    def __init__(
        self,
        model: nn.Module,
        state: dict[str, Tensor],
        report_progress: Callable[[], None],
        gather: Callable[[Tensor], Tensor],
    ) -> None:
        super().__init__(model, state, report_progress)
        self._gather, self._group = gather, new_host_group()

    def _announce(self, key: str | None = None) -> str | None:
        keys = [key]
        dist.broadcast_object_list(keys, 0, self._group)
        return keys[0]

    def _fetch(self, key: str) -> Tensor:
        self._announce(key)
        return self._gather(self._state[key])

    def serve(self) -> None:
        while (key := self._announce()) is not None:
            self._gather(self._state[key])
            self._report_progress()

    def close(self) -> None:
        self._announce(None)
