"""Which sample each is mixed with. That follows from the global batch alone, whatever the ranks and micro-batches."""

from dataclasses import replace

import numpy as np

from trainlane.data.order import Ids, Order, Window, mix
from trainlane.data.shards.reader import Samples, SplitReader

# Partners lie within so many neighbours of the global batch. A micro-batch of whole groups needs no further sample.
_GROUP = 16


class Partners:
    def __init__(self, order: Order, reader: SplitReader) -> None:
        self._order, self._reader = order, reader
        self._window: Window | None = None

    def _of(self, ids: Ids, step: int) -> Ids:
        if self._window is None or step not in self._window.steps:
            self._window = self._order.window(step, 0, 1)
        batch = self._window.ids[self._window.at(step)]
        places = _places(batch, ids)
        starts = places // _GROUP * _GROUP
        sizes = np.minimum(len(batch) - starts, _GROUP)
        draws = (mix(self._order.seed or 0, step, starts) >> np.uint64(1)).astype(np.int64)
        shifts = 1 + draws % np.maximum(sizes - 1, 1)
        partners: Ids = batch[starts + (places - starts + shifts) % sizes]
        return partners

    def add_to(self, samples: Samples, step: int) -> Samples:
        """A micro-batch of this step with its `partners`. Those that are not its own are read, and follow it."""
        wanted = self._of(samples.ids, step)
        if len(others := np.setdiff1d(wanted, samples.ids)):
            samples = self._reader.read(np.concatenate([samples.ids, others]))
        return replace(samples, partners=_places(samples.ids, wanted))


def _places(among: Ids, ids: Ids) -> Ids:
    ranked = np.argsort(among)
    return ranked[np.searchsorted(among, ids, sorter=ranked)]
