"""Causal language modelling as a `Trainer`."""

import functools
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn

from trainlane import console
from trainlane.data.shards.reader import Samples, SplitReader
from trainlane.data.text import sample
from trainlane.data.text.encode import encode_prompt
from trainlane.data.text.model_folder import read_config
from trainlane.data.text.sample import TextDetails
from trainlane.data.text.tokenizer import Tokenizer, load_tokenizer
from trainlane.errors import InputError
from trainlane.evaluation import answers, metrics
from trainlane.evaluation.predictions import Row
from trainlane.tasks.ask import MAX_TOKENS
from trainlane.tasks.base import Batch, Context, Heartbeat, Seeds
from trainlane.tasks.causal_lm import (
    answering,
    documents,
    embeddings,
    experts,
    exported,
    flops,
    harness,
    lockstep,
    models,
)
from trainlane.tasks.causal_lm.documents import Documents
from trainlane.tasks.causal_lm.exchanges import Exchanges
from trainlane.tasks.causal_lm.exported import CARD, Card
from trainlane.tasks.causal_lm.generation import context_of
from trainlane.tasks.causal_lm.models import Model
from trainlane.tasks.causal_lm.network import Network
from trainlane.tasks.causal_lm.serving import MERGED
from trainlane.workspace import RunFolder
from trainlane.workspace.files import sha256_of


class Layout(BaseModel):
    """Which weights a run trains, as far as its settings do not say. Its checkpoints keep this."""

    first_release: bool = True  # version 0.1 stored none. Its runs keep their class, their targets and their loss
    trained_tokens: list[int] | None = None


class CausalLanguageModelling:
    unit = "tokens"

    def __init__(self, context: Context) -> None:
        assert context.base_model
        self._context, self._settings, self._base = context, context.settings, context.base_model
        self._details = TextDetails.model_validate(context.manifest.details)
        self._trusted = context.settings.model.trust_remote_code
        self._layout = Layout(first_release=False)
        self._loading: dict[str, Any] = {"defer": context.may_defer, "report_progress": context.report_progress}
        self._export_dtypes: dict[str, torch.dtype] = {}
        self._verbose = os.environ.get("RANK", "0") == "0"
        config = read_config(self._base)
        self._vocabulary = (config.get("text_config") or config).get("vocab_size", math.inf)
        self._grown = len(self._tokenizer()) if context.settings.model.new_tokens else 0
        # Loaded here, so that a fault in the user's module shows before training.
        code = context.run.code if context.run and context.settings.train.code else None
        self._scorers = answers.scorers(context.settings.eval.metrics, code)

    def layout(self) -> dict[str, Any]:
        return self._layout.model_dump()

    def set_layout(self, layout: dict[str, Any]) -> None:
        self._layout = Layout.model_validate(layout)

    def _tokenizer(self) -> Tokenizer:
        template, new_tokens = self._settings.data.chat_template, self._settings.model.new_tokens
        return load_tokenizer(self._base, template, trusted=self._trusted, new_tokens=new_tokens)

    def _base_model(self, *, as_published: bool = False) -> Model:
        is_quantised = self._settings.model.method == "qlora" and not as_published
        four_bit = (self._context.device, self._context.dtype) if is_quantised else None
        text_only = self._layout.first_release
        model = models.load(self._base, trusted=self._trusted, four_bit=four_bit, text_only=text_only, **self._loading)
        embeddings.grow(model, self._grown)
        return model

    def _note(self, line: str) -> None:
        if self._verbose:
            console.note(line)

    def _tokens_to_train(self, model: Model) -> list[int]:
        if self._layout.trained_tokens is None and not self._layout.first_release:
            tokenizer = self._tokenizer()
            found = embeddings.untrained(model, tokenizer, {*self._details.target_ids, *self._details.stop_ids})
            named = tokenizer.convert_tokens_to_ids(self._settings.model.new_tokens)
            grown = range(min(self._vocabulary, self._grown), self._grown)  # with any that the base's tokenizer added
            self._layout.trained_tokens = sorted({*found, *named, *grown})
        return self._layout.trained_tokens or []

    def _tell_of(self, tokens: list[int]) -> None:
        shown = console.some(self._tokenizer().convert_ids_to_tokens(tokens))
        advice = "" if self._settings.lora.merge else ". For a server that takes only plain LoRA, set lora.merge=true"
        self._note(f"also training the embeddings of {shown}, which the base model has not learnt{advice}")

    def _balancing(self, model: Model) -> float:
        own, given = experts.balancing_coefficient(model), self._settings.model.router_aux_loss_coef
        if own is None or self._layout.first_release:
            return 0.0
        if coefficient := own if given is None else given:
            self._note(f"the training loss includes {coefficient:g} times the experts' load-balancing loss")
        return coefficient

    def _with_adapters(self, model: Model, tokens: list[int]) -> Model:
        lora = self._settings.lora
        if tokens and self._verbose:  # naming them loads the tokenizer
            self._tell_of(tokens)
        if model.config.model_type != read_config(self._base).get("model_type") and self._layout.first_release:
            self._note(f"this run began on the text half alone, so its adapter fits only {type(model).__name__}")
        has_experts = any(".experts." in name for name, _ in model.named_parameters())
        model = models.with_adapters(model, lora, tokens, first_release=self._layout.first_release)
        if has_experts and not any(".experts." in name and p.requires_grad for name, p in model.named_parameters()):
            self._note("the experts get no adapters, and stay as they are")
        elif lora.dropout and model.peft_config["default"].target_parameters:
            self._note("lora.dropout applies to all adapters but the experts', for which peft has none")
        return model

    def _continued(self, model: Model, adapter: Path, tokens: list[int]) -> Model:
        model = models.with_adapters_to_continue(model, adapter, self._settings.lora.dropout)
        own = model.peft_config["default"].trainable_token_indices or []
        lacking = sorted(set(tokens).difference(*(own.values() if isinstance(own, dict) else [own])))
        if lacking and self._verbose:
            shown = console.some(self._tokenizer().convert_ids_to_tokens(lacking))
            console.warn(
                f"neither the base model nor the adapter has learnt {shown}, and this adapter cannot. "
                "To train their embeddings, merge it and start a new one on the result"
            )
        return model

    def _started_from(self) -> list[dict[str, str]]:
        if not (adapter := self._context.adapter):
            return []
        earlier, digest = Card.peek(adapter / CARD), sha256_of(adapter / "adapter_model.safetensors")
        return [{"name": self._settings.model.adapter, "sha256": digest}, *(earlier.started_from if earlier else [])]

    def build(self) -> nn.Module:
        model, settings = self._base_model(), self._settings
        if settings.train.gradient_checkpointing:
            models.recompute_activations(model)
        if self._context.dtype != torch.float32:  # the passes of a run in fp32 see what rounding would take away
            self._export_dtypes = {name: weight.dtype for name, weight in model.named_parameters()}
        balancing, tokens = self._balancing(model), self._tokens_to_train(model)
        if self._context.adapter:
            model = self._continued(model, self._context.adapter, tokens)
        else:
            model = (
                model.requires_grad_(True) if settings.model.method == "full" else self._with_adapters(model, tokens)
            )
            embeddings.set_apart(model, tokens)
        return Network(model, self._details.max_seq_length, balancing=balancing, verbose=self._verbose)

    def baseline(self, adapter: Path | None = None) -> nn.Module:
        """The base that the scored model rests on, so that their difference is that of the training alone."""
        model = self._base_model(as_published=self._settings.lora.merge)
        return Network(models.with_saved_adapters(model, adapter) if adapter else model, self._details.max_seq_length)

    def collate(self, samples: Samples, seeds: Seeds | None) -> Batch:
        tokens = np.hstack([sample.decode(samples.content(row)) for row in range(len(samples))])
        if (highest := tokens[:2].max()) >= max(self._vocabulary, self._grown):
            raise InputError(
                f"The data holds the token id {highest}, but the model has embeddings for only {self._vocabulary} "
                "tokens. If tokens were added to its tokenizer, list them in model.new_tokens, or save the model "
                "after resize_token_embeddings()."
            )
        return documents.collate(tokens)

    def loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, int]:
        return model(Documents.of(batch), with_balancing=True), len(batch["targets"])

    def flops(self, model: nn.Module) -> Callable[[Batch], float]:
        assert isinstance(model, Network)
        return flops.Formula(model.core)

    def measure(self, model: nn.Module, batch: Batch) -> list[Row]:
        documents = Documents.of(batch)
        losses, counts = model(documents, each=True), documents.document_ids.bincount(minlength=len(documents.lengths))
        sums = losses.new_zeros(len(counts), dtype=torch.float64).index_add(0, documents.document_ids, losses.double())
        return [
            {"loss": total / count, "tokens": count}
            for total, count in zip(sums.tolist(), counts.tolist(), strict=True)
        ]

    def summarize(self, rows: list[Row]) -> dict[str, Any]:
        cut = {"cut_answers": sum(row["cut"] for row in rows)} if "cut" in rows[0] else {}
        return {"samples": len(rows), "tokens": sum(row["tokens"] for row in rows), **metrics.values(rows), **cut}

    def answer(self, model: nn.Module, reader: SplitReader, heartbeat: Heartbeat) -> list[Row]:
        assert isinstance(model, Network)
        tokenizer, wanted = self._tokenizer(), self._settings.eval
        exchanges = Exchanges(reader, tokenizer, self._details, wanted)
        with model.unpacked() as core:
            stops = exported.stop_ids(core, tokenizer, self._details)
            return answering.answer(core, exchanges, stops, self._scorers, wanted.max_new_tokens, heartbeat)

    def lm_eval(self, model: nn.Module, heartbeat: Heartbeat) -> dict[str, float]:
        assert isinstance(model, Network) and self._context.run
        with model.unpacked() as core:
            spread = functools.partial(lockstep.spread, core, heartbeat=heartbeat)
            return harness.score(core, self._tokenizer(), self._settings, self._context.run.workspace, spread)

    def export(self, model: nn.Module, weights: Mapping[str, Tensor], folder: Path) -> None:
        assert isinstance(model, Network)
        name, revision = exported.origin_of(self._base)
        card = Card(
            method=self._settings.model.method,
            base_model=name,
            revision=revision,
            base_folder=RunFolder(folder.parent).workspace.portable(self._base),
            trust_remote_code=self._trusted,
            data=self._details,
            model_class="" if self._layout.first_release else type(model.core).__name__.removeprefix("FSDP"),
            started_from=self._started_from(),
            embeddings=self._grown if self._grown > self._vocabulary else 0,
        )
        if card.method == "full":

            def read(name: str) -> Tensor:
                return weights[f"model.{name}"]

            exported.write_full(model.model, read, self._export_dtypes, self._tokenizer(), card, self._base, folder)
            return
        adapter = {key.removeprefix("model."): tensor for key, tensor in weights.items()}
        exported.write_adapter(model.model, adapter, self._tokenizer(), card, folder)
        if self._settings.lora.merge:
            exported.write_merged(self._base, self._tokenizer(), card, folder, self._context.report_progress)

    def load(self, folder: Path) -> nn.Module:
        """The merged model where there is one. That is what gets served, and after QLoRA it has another base."""
        if (folder / MERGED).is_dir():
            merged = models.load(folder / MERGED, trusted=self._trusted, **self._loading)
            return Network(merged, self._details.max_seq_length)
        return self._as_trained(folder)

    def unmerged(self, folder: Path) -> nn.Module | None:
        return self._as_trained(folder) if (folder / MERGED).is_dir() else None

    def _as_trained(self, folder: Path) -> nn.Module:
        model = exported.read(folder, self._context.device, self._context.dtype, **self._loading)
        return Network(model, self._details.max_seq_length)

    @staticmethod
    def predict(folder: Path, inputs: list[str], max_tokens: int = MAX_TOKENS) -> list[dict[str, Any]]:
        card = Card.load(folder / CARD)
        model = exported.read(folder, *models.inference_device())
        network = models.for_inference(Network(model, card.data.max_seq_length))
        tokenizer = load_tokenizer(folder, trusted=card.trust_remote_code)
        stops, room, found = exported.stop_ids(network.core, tokenizer, card.data), context_of(network.core), []
        for text in inputs:
            if not text.strip():
                raise InputError("The prompt is empty. Give the text to answer or continue.")
            prompt = encode_prompt(tokenizer, text, card.data)
            if len(prompt) >= room:
                raise InputError(f"The prompt has {len(prompt)} tokens, and the model's context is {room}. Shorten it.")
            limit = min(max_tokens, room - len(prompt))
            (ids,) = network.generate([prompt], stops, limit)
            found.append({"input": text, "output": tokenizer.decode(ids), "cut": len(ids) == limit})
        return found
