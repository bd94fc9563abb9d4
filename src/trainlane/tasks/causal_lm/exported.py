"""The model's folder: what stock peft or transformers loads, the tokenizer, and a record of our own."""

from pathlib import Path

import torch
from torch import Tensor

from trainlane.data.sources.hub import ORIGIN, Origin
from trainlane.data.text.sample import TextDetails
from trainlane.data.text.tokenizer import Tokenizer
from trainlane.errors import InputError
from trainlane.settings.fields import TEXT
from trainlane.tasks.causal_lm import models
from trainlane.tasks.causal_lm.models import Model
from trainlane.workspace.records import Record

CARD = "trainlane.json"


class Card(Record):
    task: str = TEXT
    method: str
    base_model: str  # a name on the hub, or a folder
    revision: str | None
    base_folder: str  # relative to the workspace, where it lies in it
    trust_remote_code: bool
    data: TextDetails

    def find_base(self, folder: Path) -> Path:
        """The workspace is among the folders above the model's, wherever it has been moved."""
        for above in folder.resolve().parents:
            if (above / self.base_folder / "config.json").exists():
                return above / self.base_folder
        raise InputError(
            f"The adapter in {folder} needs its base model {self.base_model}, which is no longer at "
            f"{self.base_folder}. Put it back, or fetch it with `trainlane prepare` and the run's settings.yaml."
        )


def origin_of(base: Path) -> tuple[str, str | None]:
    """The name and revision under which others can load a base model."""
    origin = Origin.peek(base / ORIGIN)
    return (origin.name, origin.commit) if origin else (str(base), None)


def stop_ids(model: Model, tokenizer: Tokenizer, data: TextDetails) -> list[int]:
    own = model.generation_config.eos_token_id
    found = [*data.stop_ids, tokenizer.eos_token_id, *(own if isinstance(own, list) else [own])]
    return [token for token in dict.fromkeys(found) if token is not None]


def _write_whole(
    model: Model, tokenizer: Tokenizer, card: Card, folder: Path, weights: dict[str, Tensor] | None
) -> None:
    # A chat template may end its turns with a token at which the base model does not stop.
    stops = stop_ids(model, tokenizer, card.data)
    model.generation_config.eos_token_id = stops[0] if len(stops) == 1 else stops or None
    try:
        model.generation_config.validate(strict=True)
    except ValueError:  # many models are published with sampling options that transformers refuses to save
        model.generation_config = type(model.generation_config)(eos_token_id=stops or None)
    model.save_pretrained(folder, state_dict=weights)
    tokenizer.save_pretrained(folder)


def write(model: Model, weights: dict[str, Tensor], tokenizer: Tokenizer, card: Card, folder: Path) -> None:
    card.save(folder / CARD)
    if card.method == "full":
        _write_whole(model, tokenizer, card, folder, weights)
        return
    config = model.peft_config["default"]
    config.base_model_name_or_path, config.revision = card.base_model, card.revision
    model.save_pretrained(folder, state_dict=weights, save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # an empty form
    tokenizer.save_pretrained(folder)


def write_merged(base: Path, tokenizer: Tokenizer, card: Card, folder: Path) -> None:
    """Into the weights as published, also after training on their 4-bit form."""
    model = models.with_saved_adapters(models.load(base, trusted=card.trust_remote_code), folder)
    _write_whole(model.merge_and_unload(), tokenizer, card, folder / "merged", None)


def read(folder: Path, device: torch.device, dtype: torch.dtype) -> Model:
    card = Card.load(folder / CARD)
    if card.method == "full":
        return models.load(folder, trusted=card.trust_remote_code)
    four_bit = (device, dtype) if card.method == "qlora" else None
    base = models.load(card.find_base(folder), trusted=card.trust_remote_code, four_bit=four_bit)
    return models.with_saved_adapters(base, folder)
