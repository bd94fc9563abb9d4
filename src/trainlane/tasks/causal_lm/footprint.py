"""The memory that a language model takes, from its configuration."""

import functools
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn
from transformers import CONFIG_MAPPING
from transformers.pytorch_utils import Conv1D

from trainlane.data.text.model_folder import read_config
from trainlane.errors import InputError
from trainlane.settings import Settings
from trainlane.settings.sections.model import Lora
from trainlane.tasks.causal_lm import answering, attention, experts, generation, loss, models
from trainlane.tasks.causal_lm.models import Model
from trainlane.tasks.causal_lm.network import Network
from trainlane.tasks.footprint import Footprint, Saved, saved_for_backward

_LIBRARIES = 900 << 20
_SCALES = ("final_logit_softcapping", "logits_scaling", "logit_scale")  # applied in fp32
_TRACED_TOKENS = 512  # a recurrent model's pass loops over them
_WITHOUT_GRADIENTS = 0.6  # of what a block keeps, the share that is alive at once where nothing is kept
_BACKWARD_SHARE = 0.5  # of what a block keeps, the share that its gradients add


@dataclass(frozen=True)
class _Built:
    model: Model
    base_parameters: int
    largest: int  # parameters in one tensor
    four_bit: frozenset[nn.Parameter]


@functools.cache
def _build(folder: Path, method: str, lora_json: str) -> _Built:
    with torch.device("meta"):
        model = models.without_weights(folder).train().requires_grad_(method == "full")
        head, size = model.get_output_embeddings(), model.num_parameters()
        layers = (layer for layer in model.modules() if isinstance(layer, nn.Linear | Conv1D) and layer is not head)
        four_bit = frozenset(layer.get_parameter("weight") for layer in layers if method == "qlora")
        if method != "full":
            model = models.with_adapters(model, Lora.model_validate_json(lora_json))
    if method != "qlora":
        Network(model, 0)  # it gives the layers the forward passes that training uses
    models.unwrapped(model).enable_input_require_grads()  # or the first block would keep less than the others
    return _Built(model, size, max(weight.numel() for weight in model.parameters()), four_bit)


def _by_widths(core: Model, block: nn.Module, dtype: torch.dtype) -> int:
    """For one token. In the usual architectures, a block keeps about twice what its matrices put out."""
    widths = (
        max(weight.shape[1:]) * experts.top_k(core) if weight in experts.stacked_weights(block) else len(weight)
        for weight in block.parameters()
        if weight.ndim > 1
    )
    return 2 * sum(widths) * dtype.itemsize


@functools.cache
def _saved(
    built: _Built, length: int, dtype: torch.dtype, on_gpu: bool, is_sharded: bool
) -> tuple[Saved, list[Saved], list[str]]:
    """Outside the blocks and in each, for samples of this length; and notes."""
    core = models.unwrapped(built.model)
    config, blocks = core.config.get_text_config(), models.blocks(core)
    if getattr(config, "attn_logit_softcapping", None):  # no fused kernel has it
        core.set_attn_implementation("eager")
    elif config._attn_implementation == "sdpa" and core.is_backend_compatible():
        core.set_attn_implementation(attention.NAME)
    is_quadratic = config._attn_implementation == "eager" and hasattr(config, "num_attention_heads")
    tokens = length if is_quadratic else min(length, _TRACED_TOKENS)
    try:
        outside, inside = saved_for_backward(
            core.base_model,
            lambda samples: torch.zeros(samples, tokens, dtype=torch.long),
            dtype,
            on_gpu=on_gpu,
            trained_as=dtype if is_sharded else torch.float32,
            blocks=blocks,
            use_cache=False,
        )
    except Exception:  # a model may need values anywhere, and each fails in its own way
        note = "this model cannot run without weights, so its activations are only judged by its layers' widths"
        return Saved(0, 0), [Saved(0, length * _by_widths(core, block, dtype)) for block in blocks or [core]], [note]
    is_fused = config._attn_implementation == attention.NAME
    notes = [] if is_fused else ["each sample is taken to be one document; for this model, their lengths matter"]
    whole = [Saved(part.fixed, part.per_sample * length // tokens) for part in (outside, *inside)]
    return whole[0], whole[1:] or whole, notes


def _loss_bytes(core: Model, tokens: int, dtype: torch.dtype, on_gpu: bool) -> int:
    """Every token is taken to be a target."""
    head = core.get_output_embeddings().weight
    vocabulary, width = head.shape
    rows = min(tokens, max(loss.CHUNK_LOGITS["cuda" if on_gpu else "cpu"] // vocabulary, 1))
    # A chunk's logits and their logarithms in fp32, beside those of the chunk before.
    is_scaled = any(getattr(core.config.get_text_config(), name, None) not in (None, 1) for name in _SCALES)
    logits = rows * vocabulary * (4 + (4 if is_scaled else dtype.itemsize)) * (2 if rows < tokens else 1)
    return int(logits + tokens * width * (4 + dtype.itemsize) + (8 * head.numel() if head.requires_grad else 0))


def _generation(settings: Settings, core: Model, dtype: torch.dtype) -> tuple[int, int]:
    """The tokens of the largest batch of prompts and answers, and the bytes of their keys and values."""
    config, wanted = core.config.get_text_config(), settings.eval
    heads = getattr(config, "num_attention_heads", None) or 1
    width = core.get_input_embeddings().weight.shape[1] * (getattr(config, "num_key_value_heads", 0) or heads) // heads
    per_token = 2 * len(models.blocks(core)) * width * dtype.itemsize or 1
    if wanted.metrics or wanted.lm_eval:
        rows, longest = generation.MAX_ROWS, settings.data.max_seq_length + wanted.max_new_tokens
    else:
        rows, longest = answering.EXAMPLES, settings.data.max_seq_length + answering.EXAMPLE_TOKENS
    rows = min(rows, settings.data.max_eval_samples or rows)
    tokens = max(min(rows * longest, generation.MAX_TOKENS, generation.MAX_CACHE_BYTES // per_token), longest)
    return tokens, tokens * per_token


def footprint(settings: Settings, folder: Path, samples: int, dtype: torch.dtype) -> Footprint:
    train, length, on_gpu = settings.train, settings.data.max_seq_length, settings.cluster.has_gpus
    is_full, is_sharded = settings.model.method == "full", train.parallelism != "ddp"
    if settings.model.trust_remote_code and read_config(folder).get("model_type") not in CONFIG_MAPPING:
        raise InputError("This model cannot be estimated, as that would run its own code outside the nodes.")
    built = _build(folder, settings.model.method, settings.lora.model_dump_json())
    core = models.unwrapped(built.model)
    outside, inside, notes = _saved(built, length, dtype, on_gpu, is_sharded)
    largest = max(inside, key=lambda block: block.at(samples))
    kept, backward = sum(block.at(samples) for block in inside), int(_BACKWARD_SHARE * largest.at(samples))
    if train.gradient_checkpointing:
        if not core.supports_gradient_checkpointing:
            models.recompute_activations(core)  # which refuses
        is_mixed = is_full and not is_sharded and dtype != torch.float32  # the blocks then pass fp32 to each other
        hidden = samples * length * core.get_input_embeddings().weight.shape[1] * (4 if is_mixed else dtype.itemsize)
        copies = sum(block.fixed for block in inside) if is_mixed else 0  # autocast holds them for the whole pass
        kept, backward = len(inside) * hidden + copies, backward + largest.at(samples)
    tokens, cache = _generation(settings, core, dtype)
    scoring = _loss_bytes(core, train.batch_size * length, dtype, on_gpu)
    stored = (getattr(core.config, "dtype", None) or torch.float32).itemsize * built.base_parameters
    adapters = 0 if is_full else 4 * built.model.get_nb_trainable_parameters()[0]
    return Footprint(
        built.model,
        activations=outside.at(samples) + kept,
        temporary=max(_loss_bytes(core, samples * length, dtype, on_gpu), backward),
        evaluation=max(scoring, cache + int(_WITHOUT_GRADIENTS * largest.at(max(tokens / length, train.batch_size)))),
        batch=samples * length * 5 * 8,
        libraries=_LIBRARIES,
        base_files=stored,
        loading=2 * stored * built.largest // built.base_parameters,
        export_files=adapters + (stored if is_full else 4 * built.base_parameters if settings.lora.merge else 0),
        is_exported_in_pieces=is_full or settings.lora.merge,
        can_recompute=core.supports_gradient_checkpointing,
        four_bit=built.four_bit,
        notes=notes,
    )
