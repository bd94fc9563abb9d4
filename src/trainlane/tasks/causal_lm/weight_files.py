"""Writes a whole model as `save_pretrained` does, while holding only one file's weights."""

import json
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from trainlane.errors import TrainlaneError
from trainlane.tasks import host_memory
from trainlane.tasks.causal_lm.conversions import block_of
from trainlane.tasks.causal_lm.models import Model
from trainlane.workspace.files import flush

Reader = Callable[[str], Tensor]


def _pieces(model: Model, sizes: dict[str, int], state: dict[str, Tensor]) -> list[list[str]]:
    """A layer stays together, and so does all that is outside the layers, but for the large embeddings."""
    embeddings = (model.get_input_embeddings(), model.get_output_embeddings())
    apart = {getattr(layer, "weight", None) for layer in embeddings}
    groups = defaultdict(list)
    for name in sizes:
        groups[name if state[name] in apart else block_of(name)].append(name)
    runs = host_memory.pieces(
        groups.values(), lambda names: sum(map(sizes.__getitem__, names)), host_memory.EXPORT_PIECE
    )
    return [[name for names in run for name in names] for run in runs]


class WeightFiles:
    """Make it before giving the model adapters, which rename its weights."""

    def __init__(self, model: Model, dtypes: dict[str, torch.dtype]) -> None:
        """Weights that `dtypes` does not name keep their type."""
        self._model, self._total = model, model.num_parameters()
        stored = model.state_dict().keys()
        state = dict(model.named_parameters(remove_duplicate=False))
        state |= {name: buffer for name, buffer in model.named_buffers() if name in stored}
        tied = defaultdict(list)
        for name, tensor in state.items():
            if name not in (model._keys_to_ignore_on_save or ()):
                tied[tensor].append(name)
        self._names = {names[0]: names for names in tied.values()}
        self._dtypes = {name: dtypes.get(name, state[name].dtype) for name in self._names}
        self._sizes = {name: state[name].numel() * dtype.itemsize for name, dtype in self._dtypes.items()}
        self._pieces = _pieces(model, self._sizes, state)

    def write(self, read: Reader, folder: Path) -> None:
        """With the configuration, and any code of the model's own."""
        count, places = len(self._pieces), dict[str, str]()
        files = [f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]
        for file, piece in zip(files, self._pieces, strict=True):
            self._write_piece(piece, read, folder)
            if count > 1:
                with safe_open(folder / SAFE_WEIGHTS_NAME, "pt") as written:
                    places |= dict.fromkeys(written.keys(), file)
                (folder / SAFE_WEIGHTS_NAME).rename(folder / f".{file}")  # the next save would clear `file` away
        if count > 1:
            for file in files:
                (folder / f".{file}").rename(folder / file)
            totals = {"total_parameters": self._total, "total_size": sum(self._sizes.values())}
            index = json.dumps({"metadata": totals, "weight_map": places}, indent=2, sort_keys=True)
            (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(index + "\n", encoding="utf-8")

    def _write_piece(self, piece: list[str], read: Reader, folder: Path) -> None:
        weights: dict[str, Tensor] = {}
        for name in piece:
            weights |= dict.fromkeys(self._names[name], _cast(name, read(name), self._dtypes[name]))
        # It drops tied weights, and gives the others the names and shapes that the base was published with.
        self._model.save_pretrained(folder, state_dict=weights, max_shard_size=1 << 60)
        flush(folder / SAFE_WEIGHTS_NAME)  # pages that wait to be written count against a pod's memory


def _cast(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == torch.float16 and tensor.numel() and max(map(abs, tensor.aminmax())) > torch.finfo(dtype).max:
        raise TrainlaneError(
            f"{name} has grown too large for fp16, in which the base model is stored. Lower train.learning_rate."
        )
    return tensor.to(dtype)
