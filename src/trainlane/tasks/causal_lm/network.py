"""A transformers model as a function from documents to their loss.

There are two short cuts: documents pass through the model as one row, and logits are made only for targets.
Architectures differ, so each is first tried on the model in hand, as it is placed and in its precision.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from trainlane import console
from trainlane.data.text.sample import IGNORED
from trainlane.tasks.causal_lm import attention, experts, linear
from trainlane.tasks.causal_lm.documents import Documents, collate
from trainlane.tasks.causal_lm.generation import Generator
from trainlane.tasks.causal_lm.loss import head_loss, plain_layer, target_losses
from trainlane.tasks.causal_lm.models import Model, blocks, unwrapped

_CHECK_LENGTH = 8


def _distance(one: Tensor, other: Tensor) -> float:
    return float((one.float() - other.float()).norm() / other.float().norm())


class Network(nn.Module):
    def __init__(self, model: Model, length: int, *, balancing: float = 0.0, verbose: bool = False) -> None:
        """`length` is that of the longest document, and `balancing` the weight of the load-balancing loss.
        With `verbose`, the user hears of a short cut that fails."""
        super().__init__()
        self.model, self._length, self._balancing, self._verbose = model, length, balancing, verbose
        self._own_attention = self._language_model.config._attn_implementation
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

    def _set_fused(self, fused: bool) -> None:
        for layer in self.core.modules():
            if forward := linear.forward_for(layer):
                vars(layer).pop("forward", None)
                if fused:
                    layer.forward = functools.partial(forward, layer)

    def compile(self, *arguments: Any, **options: Any) -> None:
        self._set_fused(False)  # the compiler fuses in its own way
        for block in blocks(self.core):  # they share their code, so it is compiled once
            block.compile(*arguments, **{"dynamic": True, **options})

    def forward(self, documents: Documents, *, with_balancing: bool = False, each: bool = False) -> Tensor:
        """The summed loss of the targets. With `each`, which is for evaluation, the loss of every one."""
        if not self._is_checked:
            self._self_check(documents.ids.device)
        options = {"output_router_logits": True} if with_balancing and self._balancing else {}
        if self.chunks:
            output = self._pass(self.core.base_model, documents, **options)
            hidden = self._unpadded(output[0], documents, documents.target_indices)
            loss = (target_losses if each else head_loss)(hidden, self.core.get_output_embeddings(), documents.targets)
        else:
            output = self._pass(self.core, documents, **options)
            logits = self._unpadded(output.logits, documents, documents.target_indices)
            loss = functional.cross_entropy(logits.float(), documents.targets, reduction="none" if each else "sum")
        if options and not output.router_logits:  # as with Granite-MoE in transformers 5.17
            self._balancing = 0.0
            if self._verbose:
                console.warn(
                    "training without the load-balancing loss, as this version of transformers does not give "
                    "this model's router logits. Upgrade it"
                )
        elif options:
            tokens = torch.arange(len(documents.ids), device=loss.device)
            router_logits = [self._unpadded(logits, documents, tokens) for logits in output.router_logits]
            loss = loss + self._balancing * experts.balancing_loss(router_logits, experts.top_k(self.core), documents)
        return loss

    def _pass(self, module: nn.Module, documents: Documents, **options: Any) -> Any:
        if self.packs:
            ids, positions = documents.ids[None], documents.positions[None]
            return module(input_ids=ids, position_ids=positions, use_cache=False, documents=documents, **options)
        return module(input_ids=documents.padded(), use_cache=False, **options)

    def _unpadded(self, output: Tensor, documents: Documents, indices: Tensor) -> Tensor:
        """The rows that a pass gave for some of the documents' tokens."""
        if not self.packs:
            indices = (documents.owners() * max(documents.lengths) + documents.positions).index_select(0, indices)
        return output.flatten(0, -2).index_select(0, indices)

    def _logits_at_targets(self, documents: Documents) -> Tensor:
        return self._unpadded(self._pass(self.core, documents).logits, documents, documents.target_indices)

    def _set_packs(self, packs: bool) -> None:
        self.packs, wanted = packs, attention.NAME if packs else self._own_attention
        if self._language_model.config._attn_implementation != wanted:
            self._language_model.set_attn_implementation(wanted)

    @torch.no_grad()
    def _self_check(self, device: torch.device) -> None:
        """Every rank comes here in its first pass, as a sharded model requires."""
        was_training = self.training
        self.eval()
        vocabulary = self.core.config.get_text_config().vocab_size
        ids = np.random.default_rng(0).integers(vocabulary // 8, vocabulary // 2, (3, _CHECK_LENGTH))
        positions = np.arange(_CHECK_LENGTH)
        tokens = [np.stack([row, np.where(positions, row, IGNORED), positions]) for row in ids]
        batches = (collate(np.hstack([first, tokens[2]])) for first in tokens[:2])
        one, other = (Documents.of({name: tensor.to(device) for name, tensor in batch.items()}) for batch in batches)
        logits = self.core(input_ids=one.padded(), use_cache=False).logits
        self.chunks = self._all_agree(self._head_is_plain(one, logits), device)
        obstacle = self._obstacle_to_packs() or self._fault_of_packs(one, other, logits[:, :-1].flatten(0, 1))
        self._set_packs(not obstacle)
        if self._verbose and obstacle:
            console.warn(
                f"training unpacked, with a padded row for each document: {obstacle}. data.packing=false pads less"
            )
        if self._verbose and not self.chunks:
            console.note("this model changes its logits after the output layer, so they are computed whole")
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

    def _head_is_plain(self, documents: Documents, logits: Tensor) -> bool:
        """Whether the logits are, bit for bit, a linear layer's of the body's output. Some models scale or cap them."""
        body, head = self.core.base_model, self.core.get_output_embeddings()
        if body is self.core or type(plain_layer(head)) is not nn.Linear:
            return False
        hidden = body(input_ids=documents.padded(), use_cache=False)[0]
        return hidden.shape[-1] == plain_layer(head).in_features and torch.equal(head(hidden).float(), logits.float())

    def _obstacle_to_packs(self) -> str:
        if self._own_attention != "sdpa" or not self._language_model.is_backend_compatible():
            return "this model has no attention that can be kept within documents"
        config = self.core.config.get_text_config()
        for name in ("sliding_window", "attention_chunk_size"):  # a short check would never reach its edge
            if 0 < (getattr(config, name, None) or 0) < self._length:
                return f"this model's {name} of {getattr(config, name)} is less than data.max_seq_length"
        return ""

    def _fault_of_packs(self, one: Documents, other: Documents, alone: Tensor) -> str:
        """The two packs differ in their first document and share their second."""
        self._set_packs(True)
        packed, changed = self._logits_at_targets(one), self._logits_at_targets(other)
        second, device = slice(_CHECK_LENGTH - 1, None), packed.device
        # The first comparison is of the same arithmetic, so it can be strict in any precision.
        if not self._all_agree(_distance(changed[second], packed[second]) < 1e-5, device):
            return "in this model, a document of a pack is affected by the one before it"
        if not self._all_agree(
            _distance(packed, alone) < (0.05 if torch.is_autocast_enabled(device.type) else 1e-3), device
        ):
            return "this model gives other logits for a document in a pack than for the same one alone"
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
