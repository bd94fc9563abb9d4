"""The model's folder: what stock peft or transformers loads, the tokenizer, and a record of our own."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from trainlane import console
from trainlane.data.sources.hub import ORIGIN, Origin
from trainlane.data.text.model_folder import PROCESSOR_FILES
from trainlane.data.text.sample import TextDetails
from trainlane.data.text.tokenizer import Tokenizer
from trainlane.errors import InputError
from trainlane.settings.fields import TEXT
from trainlane.tasks.causal_lm import embeddings, merging, models, portable
from trainlane.tasks.causal_lm.models import Model
from trainlane.tasks.causal_lm.serving import MERGED
from trainlane.tasks.causal_lm.targets import LINEAR_EXPERTS
from trainlane.tasks.causal_lm.weight_files import Reader, WeightFiles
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
    model_class: str = ""  # that the adapter fits. Version 0.1 took the one that AutoModelForCausalLM gives
    started_from: list[dict[str, str]] = Field(default_factory=list)  # adapters by name and SHA-256, the nearest first
    embeddings: int = 0  # where new tokens have made them more than the base's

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


def _own_stops(model: Model) -> list[int]:
    own = model.generation_config.eos_token_id
    return own if isinstance(own, list) else [own]


def stop_ids(model: Model, tokenizer: Tokenizer, data: TextDetails) -> list[int]:
    found = [*data.stop_ids, tokenizer.eos_token_id, *_own_stops(model)]
    return [token for token in dict.fromkeys(found) if token is not None]


def _set_stops(model: Model, tokenizer: Tokenizer, data: TextDetails) -> None:
    """A chat template may end its turns with a token at which the base model does not stop."""
    stops = stop_ids(model, tokenizer, data)
    model.generation_config.eos_token_id = stops[0] if len(stops) == 1 else stops or None
    try:
        model.generation_config.validate(strict=True)
    except ValueError:  # many models are published with sampling options that transformers refuses to save
        model.generation_config = type(model.generation_config)(eos_token_id=stops or None)
    # Much code stops at the tokenizer's end token. It must stay where a template writes it.
    ends = [token for token in data.stop_ids if token in tokenizer.added_tokens_decoder]
    if len(ends) == 1 and "eos_token" not in str(tokenizer.chat_template):
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(ends[0])


def _write_beside_weights(model: Model, tokenizer: Tokenizer, base: Path, folder: Path) -> None:
    """After `save_pretrained`, whose configuration this corrects."""
    portable.rewrite_config(model.config, base, folder)
    portable.save_tokenizer(tokenizer, folder)
    for name in PROCESSOR_FILES:
        if (base / name).exists():
            shutil.copyfile(base / name, folder / name)


def write_adapter(model: Model, weights: dict[str, Tensor], tokenizer: Tokenizer, card: Card, folder: Path) -> None:
    card.save(folder / CARD)
    config, core = model.peft_config["default"], models.unwrapped(model)
    config.base_model_name_or_path, config.revision = card.base_model, card.revision
    model.save_pretrained(folder, state_dict=weights, save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # an empty form
    # Version 0.1 left peft to find the experts, at ranks of its choosing and with their routers.
    # On loading an adapter, peft joins each expert's gate and up layers at twice the rank, which cannot be undone.
    is_plain = card.model_class and not config.rank_pattern
    if config.target_parameters and is_plain and core.config.model_type in LINEAR_EXPERTS:
        portable.unstack_experts(model, folder)
    elif config.target_parameters and core.config.model_type not in portable.ALWAYS_STACKED:
        console.note(
            "the experts' adapters need transformers 5. For version 4, use the model that lora.merge=true writes"
        )
    if core.config.get_text_config() is not core.config and (half := models.text_half(core)):
        portable.also_fit(core, half, folder)
        console.note(
            f"the adapter fits both {card.model_class} and {type(half).__name__}. "
            "Loading it on one, peft calls the other's keys unexpected"
        )
    if missed := [token for token in card.data.stop_ids if token not in _own_stops(core)]:
        console.note(
            f"the base model does not stop at {tokenizer.decode(missed)}, and peft reads only its stop tokens. "
            "Give generate() the adapter's generation_config.json, or serve the model that lora.merge=true writes"
        )
    _set_stops(core, tokenizer, card.data)
    core.generation_config.save_pretrained(folder)
    portable.save_tokenizer(tokenizer, folder)


def write_full(
    model: Model,
    read: Reader,
    dtypes: dict[str, torch.dtype],
    tokenizer: Tokenizer,
    card: Card,
    base: Path,
    folder: Path,
) -> None:
    """`dtypes` are those of the base's weights. Without them the model is written as it was trained, in fp32."""
    card.save(folder / CARD)
    _set_stops(model, tokenizer, card.data)
    of_base = model.config.dtype
    WeightFiles(model, dtypes).write(read, folder)
    if dtypes:
        model.config.dtype = of_base
        model.config.save_pretrained(folder)
    _write_beside_weights(model, tokenizer, base, folder)


def base_of(card: Card, base: Path, **options: Any) -> Model:
    model = models.load(base, trusted=card.trust_remote_code, text_only=not card.model_class, **options)
    embeddings.grow(model, card.embeddings)
    return model


def write_merged(
    base: Path, tokenizer: Tokenizer, card: Card, folder: Path, report_progress: Callable[[], None]
) -> None:
    """Into the weights as published, also after training on their 4-bit form."""
    model = base_of(card, base, defer=True, report_progress=report_progress)
    _set_stops(model, tokenizer, card.data)
    if getattr(model, "is_quantized", False):  # its quantiser saves it, and only whole
        models.with_saved_adapters(model, folder).merge_and_unload().save_pretrained(folder / MERGED)
    else:
        merging.widen(model)
        WeightFiles(model, {}).write(merging.reader(model, folder, report_progress), folder / MERGED)
    _write_beside_weights(model, tokenizer, base, folder / MERGED)


def read(folder: Path, device: torch.device, dtype: torch.dtype, **options: Any) -> Model:
    """The options are those of `models.load`."""
    card = Card.load(folder / CARD)
    if card.method == "full":
        return models.load(folder, trusted=card.trust_remote_code, **options)
    four_bit = (device, dtype) if card.method == "qlora" else None
    return models.with_saved_adapters(base_of(card, card.find_base(folder), four_bit=four_bit, **options), folder)
