"""Tokens in the plain form that users' own tasks and scripts get."""

import torch
from torch.nn.utils.rnn import pad_sequence

from trainlane.data.shards.reader import Samples
from trainlane.data.text import sample
from trainlane.tasks.base import Batch, Context, Seeds


class Tokens:
    def __init__(self, context: Context) -> None:
        self.shape: tuple[int, ...] = (context.settings.data.max_seq_length,)

    def collate(self, samples: Samples, seeds: Seeds | None) -> Batch:
        rows = [torch.tensor(sample.decode(samples.content(row)), dtype=torch.int64) for row in range(len(samples))]
        fills = {"input_ids": 0, "labels": sample.IGNORED, "position_ids": 0}
        return {
            name: pad_sequence([row[place] for row in rows], batch_first=True, padding_value=fill)
            for place, (name, fill) in enumerate(fills.items())
        }

    def finish(self, batch: Batch) -> Batch:
        return batch
