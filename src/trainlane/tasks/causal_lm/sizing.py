"""A language model's part in an estimate, as far as it needs no torch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainlane.data.sources import fetch, hub, is_remote
from trainlane.data.sources.local import unwrap
from trainlane.data.text.model_folder import CONFIG, read_config
from trainlane.errors import InputError
from trainlane.settings import Settings
from trainlane.tasks import model_names
from trainlane.tasks.causal_lm import preparation
from trainlane.workspace import Workspace

_ADAPTERS_ON_A_GPU = 6 << 30
_BYTES_A_PARAMETER = 40  # weights, gradients, optimizer and their copies, with room for what the count misses


def configuration(settings: Settings, workspace: Workspace, folders: Sequence[Path], *, may_fetch: bool) -> Path | None:
    try:
        model = preparation.locate(settings.replace(data={"chat_template": ""}), workspace, folders).model
    except InputError:
        if may_fetch:
            raise
        return None  # it may lie only on the cluster
    name, revision = model.name, model.revision
    if is_remote(name):
        if may_fetch and not name.startswith("s3://"):
            raise InputError(f"Only a download of all of {name} would give its {CONFIG}. Name a folder that holds it.")
        return fetch(f"{name.rstrip('/')}/{CONFIG}", workspace, unpack=False).folder if may_fetch else None
    if not hub.NAME.fullmatch(name):
        folder = workspace.root / name
        if not folder.is_dir():
            raise InputError(f"model.name: {folder} is a file. Name the folder that holds the model's {CONFIG}.")
        return unwrap(folder)
    if not may_fetch:
        return model_names.at_hand(name, revision, workspace, CONFIG)
    repository = hub.Repository("model", name, workspace)
    commit = repository.commit(revision)
    # Planning fetches it under the first name, once it has seen that there are weights too.
    part = CONFIG if repository.has(commit, CONFIG) else f"{CONFIG} alone"
    return repository.download(commit, part, lambda: [f for f in repository.files(commit) if f.path == CONFIG])[0]


def _largest(config: dict[str, Any], *keys: str) -> int:
    return max((config[key] for key in keys if isinstance(config.get(key), int)), default=0)


def host_bytes_at_most(settings: Settings, folder: Path | None) -> int | None:
    on_gpus, config = settings.cluster.has_gpus, read_config(folder) if folder else {}
    if "text_config" in config or any("expert" in key for key in config):
        return None
    if on_gpus and settings.model.method != "full" and not (settings.lora.merge or settings.train.cpu_offload):
        return _ADAPTERS_ON_A_GPU
    width, layers = _largest(config, "hidden_size", "n_embd"), _largest(config, "num_hidden_layers", "n_layer")
    if not width or not layers:
        return None
    block = 4 * width + 3 * (_largest(config, "intermediate_size") or 4 * width)
    parameters = width * (layers * block + 2 * _largest(config, "vocab_size"))
    tokens = 0 if on_gpus else settings.train.batch_size * settings.data.max_seq_length
    return _BYTES_A_PARAMETER * parameters + 16 * tokens * layers * block


def shard_bytes(source_bytes: int) -> int:
    """A token takes 12 bytes, and about 4 of the source."""
    return 3 * source_bytes
