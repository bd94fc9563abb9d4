from kfp.dsl import Dataset, Output

from trainlane.components.base import component


@component
def shard(ticket: str, downloads: str, dataset: Output[Dataset]) -> None:
    """Write the data as WebDataset shards, unless the workspace has them."""
    from trainlane.data.text import tokenizer
    from trainlane.stages import shard

    tokenizer.load_without_torch()
    shard.shard(ticket, downloads).publish(dataset)
