"""A transformers model as a function from documents to their loss.

There are two short cuts: documents pass through the model as one row, and logits are made only for targets.
Architectures differ, so each is first tried on the model in hand, as it is placed and in its precision.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn import functional
from transformers import PreTrainedModel

from trainlane import console
from trainlane.data.text.sample import IGNORED
from trainlane.tasks.causal_lm import attention, experts, linear
from trainlane.tasks.causal_lm.compiling import compile_blocks
from trainlane.tasks.causal_lm.documents import Documents, collate
from trainlane.tasks.causal_lm.generation import Generator
from trainlane.tasks.causal_lm.loss import Scaling, head_loss, scaling_of, target_losses
from trainlane.tasks.causal_lm.models import Model, blocks, unwrapped

_CHECK_LENGTH, _CHECK_WINDOW = 8, 3
_PADDING = 1.25  # padded rows hold at most this many times the tokens of their documents


def _distance(one: Tensor, other: Tensor) -> float:
    return float((one.float() - other.float()).norm() / other.float().norm())


def _rows(outputs: Sequence[Tensor], places: Tensor) -> Tensor:
    flat = [output.flatten(0, -2) for output in outputs]
    return (torch.cat(flat) if len(flat) > 1 else flat[0]).index_select(0, places)


def _window_within(config: Any, length: int) -> int | None:
    """The model's sliding window, if a layer has it and a document can be longer."""
    window, kinds = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
    return window if window and 0 < window < length and set(kinds or ()) != {"full_attention"} else None


class Network(nn.Module):
    def __init__(self, model: Model, length: int, *, balancing: float = 0.0, verbose: bool = False) -> None:
        """`length` is that of the longest document, and `balancing` the weight of the load-balancing loss.
        With `verbose`, the user hears of a short cut that fails."""
        super().__init__()
        self.model, self._length, self._balancing, self._verbose = model, length, balancing, verbose
        self._config = self.core.config.get_text_config()
        self._window, self._scaling = _window_within(self._config, length), Scaling()
        is_capped = getattr(self._config, "attn_logit_softcapping", None)  # which SDPA ignores in transformers 5.17
        self._own_attention = "eager" if is_capped else self._language_model.config._attn_implementation
        self.packs = self.chunks = self._is_checked = False
        self._set_fused(True)

    @property
    def core(self) -> Model:
        return unwrapped(self.model)

    @property
    def _language_model(self) -> Model:
        """Without the other parts of a multimodal model, whose attention is their own affair."""
        decoder = self.core.get_decoder()
        return decoder if isinstance(decoder, PreTrainedModel) else self.core

    @property
    def _body(self) -> Model:
        """All but the output layer."""
        inner = [child for child in self.core.children() if isinstance(child, PreTrainedModel)]  # as in Llama 4
        bodies = (self.core.base_model, self._language_model, *inner)
        return next((body for body in bodies if body is not self.core), self.core)

    def _set_fused(self, fused: bool) -> None:
        for layer in self.core.modules():
            if forward := linear.forward_for(layer):
                vars(layer).pop("forward", None)
                if fused:
                    layer.forward = functools.partial(forward, layer)

    def compile(self, **options: Any) -> None:
        self._set_fused(False)  # the compiler fuses in its own way
        compile_blocks(blocks(self.core), **options)

    def forward(self, documents: Documents, *, with_balancing: bool = False, each: bool = False) -> Tensor:
        """The summed loss of the targets. With `each`, the loss of every one."""
        if not self._is_checked:
            self._self_check(documents.ids.device)
        options = {"output_router_logits": True} if with_balancing and self._balancing else {}
        outputs, places = self._passes(self._body if self.chunks else self.core, documents, **options)
        at_targets = places.index_select(0, documents.target_indices)
        if self.chunks:
            hidden, head = _rows([output[0] for output in outputs], at_targets), self.core.get_output_embeddings()
            loss = (target_losses if each else head_loss)(hidden, head, documents.targets, self._scaling)
        else:
            logits = _rows([output.logits for output in outputs], at_targets)
            loss = functional.cross_entropy(logits.float(), documents.targets, reduction="none" if each else "sum")
        if options and not outputs[0].router_logits:  # as with Granite-MoE in transformers 5.17
            self._balancing = 0.0
            if self._verbose:
                console.warn(
                    "training without the load-balancing loss, as this version of transformers does not give "
                    "this model's router logits. Upgrade it"
                )
        elif options:
            layers = zip(*(output.router_logits for output in outputs), strict=True)
            router_logits = [_rows(layer, places) for layer in layers]
            loss = loss + self._balancing * experts.balancing_loss(router_logits, experts.top_k(self.core), documents)
        return loss

    def _passes(self, module: nn.Module, documents: Documents, **options: Any) -> tuple[list[Any], Tensor]:
        """The module's outputs, and the place of each token among all their rows."""
        if self.packs:
            ids, positions = documents.ids[None], documents.positions[None]
            if self._window:  # without one, transformers would wait for the device to look for documents
                options["attention_mask"] = torch.ones_like(ids)
            output = module(input_ids=ids, position_ids=positions, use_cache=False, documents=documents, **options)
            return [output], torch.arange(len(documents.ids), device=ids.device)
        groups = documents.groups(_PADDING * len(documents.ids))
        # The rows of a spare pass are never picked. So it adds no gradient, but has a backward pass like the others.
        spare = [groups[-1][-1:]] * (self._most_of_any_rank(len(groups), documents.ids.device) - len(groups))
        outputs = [module(input_ids=documents.padded(group), use_cache=False, **options) for group in groups + spare]
        return outputs, documents.places(groups)

    def _most_of_any_rank(self, passes: int, device: torch.device) -> int:
        """The ranks of a sharded model gather its weights together in each pass."""
        if not any(isinstance(module, FSDPModule) for module in self.modules()):
            return passes
        most = torch.tensor(passes, device=device)
        torch.distributed.all_reduce(most, torch.distributed.ReduceOp.MAX)
        return int(most)

    def _set_packs(self, packs: bool) -> None:
        ours = attention.WINDOWED if self._window else attention.NAME
        self.packs, wanted = packs, ours if packs else self._own_attention
        if self._language_model.config._attn_implementation != wanted:
            self._language_model.set_attn_implementation(wanted)

    @torch.no_grad()
    def _self_check(self, device: torch.device) -> None:
        """Every rank comes here in its first pass, as a sharded model requires."""
        was_training = self.training
        self.eval()
        self._set_packs(False)
        vocabulary = self._config.vocab_size
        ids = np.random.default_rng(0).integers(vocabulary // 8, vocabulary // 2, (3, _CHECK_LENGTH))
        positions = np.arange(_CHECK_LENGTH)
        tokens = [np.stack([row, np.where(positions, row, IGNORED), positions]) for row in ids]
        batches = (collate(np.hstack([first, tokens[2]])) for first in tokens[:2])
        one, other = (Documents.of({name: tensor.to(device) for name, tensor in batch.items()}) for batch in batches)
        scaling = scaling_of(self.core, self._body, one.padded())
        self.chunks, self._scaling = self._all_agree(scaling is not None, device), scaling or Scaling()
        obstacle = self._obstacle_to_packs() or self._fault_of_packs(one, other)
        self._set_packs(not obstacle)
        if self._verbose and obstacle:
            console.warn(f"training unpacked, with a padded row for each document: {obstacle}")
        if self._verbose and not self.chunks:
            console.note(
                "this model's logits are not just a linear layer's, scaled or capped, so they are computed whole"
            )
        self.train(was_training)
        torch.clear_autocast_cache()  # its copies of the weights were made without gradients
        self._is_checked = True

    @staticmethod
    def _all_agree(verdict: bool, device: torch.device) -> bool:
        """Ranks that judged differently would go on to different checks, and wait for each other."""
        vote = torch.tensor(int(verdict), device=device)
        if torch.distributed.is_initialized():
            torch.distributed.all_reduce(vote, torch.distributed.ReduceOp.MIN)
        return bool(vote)

    def _obstacle_to_packs(self) -> str:
        """What a short check would never reach."""
        config = self._config
        # Models without SDPA are taken only where their layers are of the usual kinds, which may have a cap or sinks.
        is_usual = set(getattr(config, "layer_types", None) or [""]) <= {"full_attention", "sliding_attention"}
        if not (self._own_attention == "sdpa" or is_usual) or not self._language_model.is_backend_compatible():
            return "this model has no attention that can be kept within documents"
        if 0 < (chunk := getattr(config, "attention_chunk_size", None) or 0) < self._length:
            return f"this model's attention_chunk_size of {chunk} is less than data.max_seq_length"
        if getattr(config, "attn_temperature_tuning", False):
            return "this model scales attention by a token's place in its row, and not in its document"
        return ""

    def _logits(self, documents: Documents, *, packs: bool, window: int = _CHECK_WINDOW) -> Tensor:
        """At the targets. A sliding window is narrowed for the moment, so that short documents reach past it."""
        self._set_packs(packs)
        if self._window:
            self._config.sliding_window = window
        try:
            (output,), places = self._passes(self.core, documents)
        finally:
            if self._window:
                self._config.sliding_window = self._window
        return _rows([output.logits], places.index_select(0, documents.target_indices))

    def _fault_of_packs(self, one: Documents, other: Documents) -> str:
        """The two packs differ in their first document and share their second."""
        alone = self._logits(one, packs=False)
        try:
            packed, changed = self._logits(one, packs=True), self._logits(other, packs=True)
        except (AttributeError, TypeError):  # it took a window, or the lack of a mask, for a tensor
            return "this model computes with its attention mask, and a pack has none"
        second, device = slice(_CHECK_LENGTH - 1, None), packed.device
        # The first comparison is of the same arithmetic, so it can be strict in any precision.
        if not self._all_agree(_distance(changed[second], packed[second]) < 1e-5, device):
            return "in this model, a document of a pack is affected by the one before it"
        distance = _distance(packed, alone)
        if not self._all_agree(distance < (0.05 if torch.is_autocast_enabled(device.type) else 1e-3), device):
            return "this model gives other logits for a document in a pack than for the same one alone"
        if self._window:  # agreement proves nothing unless the narrow window made a difference
            unbounded = self._logits(one, packs=False, window=_CHECK_LENGTH)
            if not self._all_agree(distance < _distance(packed, unbounded), device):
                return f"this model's sliding_window of {self._window} cannot be shown to hold in a pack"
        return ""

    @contextlib.contextmanager
    def unpacked(self) -> Iterator[Model]:
        """The transformers model with its own attention, as generation and other libraries need it."""
        packs = self.packs
        self._set_packs(False)
        yield self.core
        self._set_packs(packs)

    def generate(self, prompts: list[list[int]], stop_ids: list[int], limit: int) -> list[list[int]]:
        """The likeliest tokens after each prompt, up to one that stops it. The model must not be sharded."""
        with self.unpacked() as core:
            answers = Generator(core, stop_ids)(prompts, limit)
        return [[token for token in answer if token not in stop_ids] for answer in answers]
