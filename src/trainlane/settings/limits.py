"""Upper limits, far above any real run, that turn a typo into a message instead of a `MemoryError`.

They are not part of the schema, so that a stored run with a larger value still opens.
"""

from trainlane.errors import InputError
from trainlane.settings.schema import Settings

_MAX_BATCH = 1 << 22
_MAX_SYNTHETIC = 1 << 21
_LIMITS = {
    "train.workers": 1024,
    "data.image_size": 8192,
    "data.max_seq_length": 1 << 24,
    "lora.rank": 1 << 14,
}


def check(settings: Settings) -> None:
    train, data, ranks = settings.train, settings.data, settings.cluster.world_size
    limits = _LIMITS | ({"data.max_samples": _MAX_SYNTHETIC} if data.source == "synthetic" else {})
    for entry in settings.entries():
        if entry.key in limits and (entry.value or 0) > limits[entry.key]:
            raise InputError(f"{entry.key} is {entry.value:,}, and the limit is {limits[entry.key]:,}. Lower it.")
    if (batch := max(train.global_batch(ranks), train.batch_size * ranks)) > _MAX_BATCH:
        raise InputError(
            f"One step would have {batch:,} samples, and the limit is {_MAX_BATCH:,}. "
            "Lower train.batch_size, train.accumulation_steps or train.global_batch_size."
        )
