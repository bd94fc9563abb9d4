"""Loads a language model, and gives it adapters."""

import logging
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D

from trainlane.data.text.model_folder import read_config
from trainlane.errors import InputError, explain
from trainlane.settings.load import suggest
from trainlane.settings.sections.model import Lora

Model = Any  # a transformers model, or peft's wrapper around one

transformers.logging.disable_progress_bar()
# On import, bitsandbytes misses a kernel from the hub that only speeds up 4-bit inference on some CPUs.
for _logger in ("bitsandbytes.backends.cpu.ops", "kernels._internals.hf_hub"):
    logging.getLogger(_logger).setLevel(logging.ERROR)


def unwrapped(model: Model) -> Model:
    """The transformers model. Any adapters are inside its layers."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def blocks(model: Model) -> list[nn.Module]:
    lists = (module for module in model.get_decoder().modules() if isinstance(module, nn.ModuleList))
    return list(next(lists, []))


def _config(folder: Path, trusted: bool) -> Any:
    stored = read_config(folder)
    kind = stored.get("model_type")
    if not trusted and kind not in transformers.CONFIG_MAPPING:
        advice = (
            "It comes with code of its own: read that, and set model.trust_remote_code=true to run it."
            if "auto_map" in stored
            else "Upgrade transformers, or check model.name."
        )
        raise InputError(f"transformers {transformers.__version__} does not know the model's type, '{kind}'. {advice}")
    config = AutoConfig.from_pretrained(folder, local_files_only=True, trust_remote_code=trusted)
    is_known = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or (trusted and "auto_map" in stored)
    # An encoder has a causal class too, in which each token would see its own target.
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not stored.get("is_decoder")
    if not is_known or is_encoder or config.is_encoder_decoder:
        raise InputError(f"The model is of the type '{kind}', which is not a causal language model. Check model.name.")
    return config


def check(folder: str | Path, targets: Sequence[str]) -> None:
    """Judge a model by its configuration, before its weights are fetched."""
    config = _config(Path(folder), trusted=False)
    if targets:
        with torch.device("meta"):
            _targets(AutoModelForCausalLM.from_config(config, trust_remote_code=False), targets)


def load(folder: Path, *, trusted: bool, four_bit: tuple[torch.device, torch.dtype] | None = None) -> Model:
    """A frozen model. Its weights keep their stored type, so they are mapped from their files and take no memory.
    4-bit ones are made on the given device, one at a time."""
    options: dict[str, Any] = {"config": _config(folder, trusted), "dtype": "auto"}
    if four_bit:
        device, dtype = four_bit
        nf4 = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
        )
        options |= {"quantization_config": nf4, "device_map": {"": device}, "dtype": dtype}
    for file in folder.glob("*.safetensors"):  # that library reports a file that it may not read as missing
        file.open("rb").close()
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder, local_files_only=True, trust_remote_code=trusted, output_loading_info=True, **options
        )
    except Exception as error:  # safetensors, pickle and transformers each have their own
        if explain(error) or "memory" in f"{error!r}".lower():
            raise
        raise InputError(
            f"The model in {folder} cannot be loaded ({error!s:.300}). Copy or download it again."
        ) from None
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"The model in {folder} lacks {len(missing)} of its weights, such as {missing[0]}, which would start "
            "out random. Check that it was saved whole, as a causal language model."
        )
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):  # an evaluation would repack its weights for inference only
            module.support_avx512bf16_for_cpu = False
    return model.requires_grad_(False)


def _is_named(layer: str, names: Sequence[str]) -> bool:
    return any(layer == name or layer.endswith(f".{name}") for name in names)


def _targets(model: Model, wanted: Sequence[str]) -> list[str]:
    """The linear layers to adapt. The head and the embeddings are left alone, as servers refuse their adapters."""
    decoder = set(model.get_decoder().modules()) - {model.get_output_embeddings()}
    layers = [
        name for name, module in model.named_modules() if module in decoder and isinstance(module, nn.Linear | Conv1D)
    ]
    if any("Mamba" in type(module).__name__ for module in decoder):  # their kernels read these weights directly
        layers = [layer for layer in layers if not _is_named(layer, ("out_proj", "dt_proj"))]
    known = sorted({layer.rpartition(".")[2] for layer in layers})
    wanted = known if list(wanted) in ([], ["all-linear"]) else wanted
    for name in wanted:
        if not any(_is_named(layer, [name]) for layer in layers):
            raise InputError(
                f"lora.target_modules: the model has no layer '{name}' that can be adapted.{suggest(name, known)} "
                f"Its own are: {', '.join(known)}."
            )
    chosen = [layer for layer in layers if _is_named(layer, wanted)]
    # The short names will do, unless they also fit a part such as a vision tower.
    return list(wanted) if chosen == [name for name, _ in model.named_modules() if _is_named(name, wanted)] else chosen


def with_adapters(model: Model, lora: Lora) -> Model:
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=_targets(model, lora.target_modules),
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out is set to")  # peft corrects it for each layer
        return get_peft_model(model, config)


def with_saved_adapters(model: Model, folder: Path) -> Model:
    return PeftModel.from_pretrained(model, folder, torch_device="cpu", local_files_only=True)


def recompute_activations(model: Model) -> None:
    if not model.supports_gradient_checkpointing:
        raise InputError(f"{type(model).__name__} does not support train.gradient_checkpointing. Remove it.")
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})
