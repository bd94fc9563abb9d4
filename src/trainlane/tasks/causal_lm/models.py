"""Loads a language model, and gives it adapters."""

import copy
import logging
import re
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer, ParamWrapper
from safetensors import SafetensorError
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig

from trainlane.data.text.model_folder import read_config
from trainlane.errors import InputError, explain
from trainlane.settings.sections.model import Lora
from trainlane.tasks.causal_lm import conversions, experts, targets

Model = Any  # a transformers model, or peft's wrapper around one

_AUTO_CLASSES: tuple[Any, ...] = (
    AutoModelForCausalLM,
    transformers.AutoModelForImageTextToText,
    transformers.AutoModelForMultimodalLM,
)
# They have a causal class, in which each token sees its own target all the same.
_BIDIRECTIONAL = ("cpmant", "diffusion_gemma", "xlnet")

transformers.logging.disable_progress_bar()
# On import, bitsandbytes misses a kernel from the hub that only speeds up 4-bit inference on some CPUs.
for _logger in ("bitsandbytes.backends.cpu.ops", "kernels._internals.hf_hub"):
    logging.getLogger(_logger).setLevel(logging.ERROR)


def unwrapped(model: Model) -> Model:
    """The transformers model. Any adapters are inside its layers."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def inference_device() -> tuple[torch.device, torch.dtype]:
    """Outside a job: a GPU if there is one, in bf16 if it has that."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    is_narrow = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return device, torch.bfloat16 if is_narrow else torch.float32


def for_inference(model: Model) -> Model:
    device, dtype = inference_device()
    for parameter in model.parameters():  # and not the buffers, whose rotary angles need their precision
        parameter.data = parameter.data.to(dtype) if parameter.is_floating_point() else parameter.data
    return model.eval().to(device)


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
    is_known = any(type(config) in auto._model_mapping for auto in _AUTO_CLASSES) or (trusted and "auto_map" in stored)
    # An encoder has a causal class too, in which each token would see its own target.
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not stored.get("is_decoder")
    if not is_known or is_encoder or config.is_encoder_decoder:
        raise InputError(f"The model is of the type '{kind}', which is not a causal language model. Check model.name.")
    text = config.get_text_config()
    if kind in _BIDIRECTIONAL or getattr(text, "use_bidirectional_attention", None) in (True, "all"):
        raise InputError(
            f"In this model, of the type '{kind}', tokens attend to those after them. So it cannot be trained to "
            "predict the next one. Check model.name."
        )
    return config


def _auto_class(config: Any, trusted: bool) -> Any:
    """The one that gives the class which the configuration names. Servers load that, so adapters must fit it."""
    if trusted and "AutoModelForCausalLM" in getattr(config, "auto_map", {}):
        return AutoModelForCausalLM
    fitting = [auto for auto in _AUTO_CLASSES if type(config) in auto._model_mapping]
    named = [auto for auto in fitting if auto._model_mapping[type(config)].__name__ in (config.architectures or ())]
    return next(iter(named + fitting), AutoModelForCausalLM)


def text_half(model: Model) -> Model | None:
    """What AutoModelForCausalLM makes of a multimodal model, without weights, if that is another class."""
    classes: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    kind = type(model.config)
    if kind not in classes or isinstance(model, classes[kind]):
        return None
    with torch.device("meta"):
        return classes[kind](copy.deepcopy(model.config.get_text_config()))


def _check_takes_text(model: Model) -> None:
    """A pass without weights ends at the first step that needs values, which is after the inputs have been checked."""
    try:
        model(input_ids=torch.zeros(1, 4, dtype=torch.long), use_cache=False)
    except Exception as error:
        if isinstance(error, TypeError | ValueError) and re.search("pixel_values|input_features", str(error)):
            raise InputError(
                f"This multimodal model, of the type '{model.config.model_type}', cannot be trained on text alone: "
                f"{error!s:.200}",
                "Check model.name.",
            ) from None


def without_weights(folder: Path) -> Model:
    """On the meta device, from its configuration alone."""
    config = _config(folder, trusted=False)
    try:
        with torch.device("meta"):
            return _auto_class(config, False).from_config(config, trust_remote_code=False)
    except Exception as error:  # such as a library that only this model needs
        raise InputError(f"transformers cannot build the model in {folder}: {error!s:.300}") from None


def check(folder: str | Path, wanted: Sequence[str], method: str = "lora", recomputes: bool = False) -> list[str]:
    """Judge a model by its configuration, before its weights are fetched. Gives warnings."""
    model = without_weights(Path(folder))
    with torch.device("meta"):
        if type(model.config) not in AutoModelForCausalLM._model_mapping:
            _check_takes_text(model)
        if recomputes:
            recompute_activations(model)
        stacked = sum(weight.numel() for weight in experts.stacked_weights(model.get_decoder()))
        share = stacked / model.num_parameters()
        if method != "full":
            with_adapters(model, Lora(target_modules=list(wanted)))
    if method == "qlora" and stacked:
        return [f"bitsandbytes cannot quantise this model's experts, so {share:.0%} of its weights keep their size"]
    return []


def load(
    folder: Path,
    *,
    trusted: bool,
    four_bit: tuple[torch.device, torch.dtype] | None = None,
    text_only: bool = False,
    defer: bool = False,
    report_progress: Callable[[], None] = lambda: None,
) -> Model:
    """A frozen model. Its weights keep their stored type, so they are mapped from their files and take no memory.
    With `defer`, neither do those that transformers converts, and the caller must read them: see `deferred`.
    4-bit ones are made on the given device, one at a time. `text_only` takes the class that version 0.1 took."""
    config = _config(folder, trusted)
    auto = AutoModelForCausalLM if text_only else _auto_class(config, trusted)
    options: dict[str, Any] = {"config": config, "dtype": "auto"}
    if four_bit:
        device, dtype = four_bit
        nf4 = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
        )
        options |= {"quantization_config": nf4, "device_map": {"": device}, "dtype": dtype}
    for file in folder.glob("*.safetensors"):  # that library reports a file that it may not read as missing
        file.open("rb").close()
    try:
        with conversions.hooked(report_progress, defer=defer):
            loaded: Any = auto.from_pretrained(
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
    if getattr(model.config.get_text_config(), "output_router_logits", False):  # they are asked for where needed
        model.config.get_text_config().output_router_logits = False
    return model.requires_grad_(False)


def _trainable_rows(model: Model, tokens: list[int]) -> list[int] | dict[str, list[int]]:
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    if layers[0].weight is layers[1].weight:
        return tokens  # peft ties the head's rows to them
    names = {module: name for name, module in model.named_modules()}
    return dict.fromkeys(targets.suffixes([names[layer] for layer in layers], list(names.values()), 1), tokens)


def with_adapters(model: Model, lora: Lora, tokens: Sequence[int] = (), *, first_release: bool = False) -> Model:
    """The embeddings of `tokens` are trained too."""
    chosen = (targets.of_first_release if first_release else targets.choose)(model, lora.target_modules)
    config: Any = LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=0.0 if chosen.parameters else lora.dropout,  # peft would refuse to load it beside stacked weights
        target_modules=chosen.modules,
        target_parameters=chosen.parameters or None,
        trainable_token_indices=_trainable_rows(model, list(tokens)) if tokens else None,
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out is set to")  # peft corrects it for each layer
        try:
            adapted = get_peft_model(model, config)
        except ValueError as error:
            raise InputError(
                f"peft cannot give this model adapters: {error!s:.300}",
                "Name other layers in lora.target_modules, or set model.method=full.",
            ) from None
    if chosen.parameters:
        config.target_modules = set(chosen.modules)  # peft shortens a long list, to names that also fit the experts
        _set_dropout(adapted, lora.dropout)
    return adapted


def _set_dropout(adapted: Model, dropout: float) -> None:
    """For all but the experts' adapters."""
    for layer in adapted.modules() if dropout else ():
        if isinstance(layer, LoraLayer) and not isinstance(layer, ParamWrapper):
            layer.lora_dropout["default"] = nn.Dropout(dropout)


def with_saved_adapters(model: Model, folder: Path) -> Model:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Found unexpected adapter keys")  # those for a multimodal model's text half
        return PeftModel.from_pretrained(model, folder, torch_device="cpu", local_files_only=True)


def with_adapters_to_continue(model: Model, folder: Path, dropout: float) -> Model:
    """peft would only warn of weights that are missing or left over."""
    config: Any = LoraConfig.from_pretrained(str(folder))
    config.task_type, config.lora_dropout = "CAUSAL_LM", 0.0  # with any, peft would refuse the experts' adapters
    is_multimodal = model.config.get_text_config() is not model.config
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out is set to")
        warnings.filterwarnings("error", "Found missing adapter keys")
        warnings.filterwarnings("ignore" if is_multimodal else "error", "Found unexpected adapter keys")
        try:
            adapted = PeftModel.from_pretrained(
                model, folder, config=config, is_trainable=True, torch_device="cpu", local_files_only=True
            )
        except (UserWarning, RuntimeError, ValueError, IndexError, SafetensorError) as error:
            if "memory" in str(error).lower():
                raise
            raise InputError(
                f"model.adapter does not fit this base model: {' '.join(str(error).split()):.300}",
                "Check model.name, and any model.new_tokens.",
            ) from None
    _set_dropout(adapted, dropout)
    return adapted


def recompute_activations(model: Model) -> None:
    if not model.supports_gradient_checkpointing:
        raise InputError(f"{type(model).__name__} does not support train.gradient_checkpointing. Remove it.")
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})
