"""The settings for `trainlane evaluate`: a model's own, without what belonged to its machines or to other data."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from trainlane.errors import InputError
from trainlane.settings.load import dump, flat_overrides, load
from trainlane.settings.schema import Settings

_MACHINES = ("cluster", "slurm", "network", "monitor")
_FOR_SPEED = ("train.workers", "train.compile", "data.decoder")  # each suits one kind of machine
_SOURCE = ("data.source", "data.eval_source", "data.max_eval_samples", "data.sha256", "data.mirrors")
_READING = tuple(
    f"data.{name}"
    for name in (
        *("secret", "format", "encoding", "classes", "class_map", "image_field", "label_field", "max_unreadable"),
        *("text_field", "prompt_field", "response_field", "sample_by"),
    )
)
_ALLOWED = {
    *_FOR_SPEED,
    *_SOURCE,
    *_READING,
    *(f"data.{name}" for name in ("seed", "shard_size", "pixel_range", "max_seq_length", "special_tokens")),
    *(f"train.{name}" for name in ("batch_size", "precision", "parallelism", "cpu_offload", "code", "files")),
    "data.max_side",
    "data.chat_template_kwargs",
    "model.secret",
}
_REASONS = {
    "gate": "it publishes nothing",
    **dict.fromkeys(("export", "registry"), "it publishes nothing"),
    "mlflow": "only runs are tracked",
    "train": "it trains nothing",
    "data.max_samples": "that limits training, as data.max_eval_samples does the samples that are scored",
    "data.eval_fraction": "it holds nothing out, and scores all of a source that has no splits",
    "data.mix": "it scores one source, or else the model's own",
    "data.augment": "it trains nothing",
    "data.packing": "it trains nothing",
}


def overrides_for_evaluation(items: Sequence[str]) -> dict[str, Any]:
    """The values by their keys, once all have been found to apply."""
    given = {".".join(key.split(".")[:2]): value for key, value in flat_overrides(items)}
    for key in given:
        section = key.partition(".")[0]
        if key not in _ALLOWED and section not in (*_MACHINES, "eval"):
            reason = _REASONS.get(key) or _REASONS.get(section, "the model is scored as it was trained")
            raise InputError(f"{key} does not apply to `trainlane evaluate`: {reason}. Remove it.")
    for key in ("data.source", "data.eval_source"):
        if key in given and not given[key] and not named_source(given):
            raise InputError(f"{key} is empty. Name the data to score, or leave it out for the model's own.")
    return given


def named_source(given: Mapping[str, Any]) -> str:
    return str(given.get("data.eval_source") or given.get("data.source") or "")


def _without(settings: Settings, keys: Collection[str]) -> Settings:
    """With these settings, or whole sections, at their defaults."""
    changes: dict[str, dict[str, Any]] = {}
    for entry in Settings().entries():
        section, _, name = entry.key.partition(".")
        if entry.key in keys or section in keys:
            changes.setdefault(section, {})[name] = entry.value
    return settings.replace(**changes)


def _is_same_place(trained: Settings, launcher: str) -> bool:
    """Whether the machines are like those of training. A workspace with GPUs may have been copied to a laptop."""
    cluster = trained.cluster
    if launcher in ("auto", "local"):
        return cluster.launcher == "local" and not cluster.has_gpus
    return (launcher == "slurm") == (cluster.launcher == "slurm") and cluster.launcher != "local"


def settings_for_evaluation(trained: Settings, items: Sequence[str], *, is_own_source: bool) -> Settings:
    """Data that the overrides name becomes `data.source`. `is_own_source` says that the model's settings fit it."""
    given = overrides_for_evaluation(items)
    dropped = ["gate", "export", "mlflow", "registry", "cluster.launcher"]
    if not _is_same_place(trained, given.get("cluster.launcher") or "auto"):
        dropped += [*_MACHINES, *_FOR_SPEED]
    if named_source(given):
        dropped += [*_SOURCE, "data.mix", "data.max_samples", *(() if is_own_source else _READING)]
    if "eval.metrics" in given and not trained.has_own_code and ":" not in str(given["eval.metrics"]):
        dropped += ["train.code", "train.files"]  # they held the functions of the earlier metrics
    source, kept = named_source(given), _without(trained, dropped)
    # With the source already in place, `load` does not take the settings that are kept for those of another.
    settings = load(dump(kept.replace(data={"source": str(given.get("data.source") or kept.data.source)})), items)
    return settings.replace(data={"source": source, "eval_source": ""}) if source else settings
