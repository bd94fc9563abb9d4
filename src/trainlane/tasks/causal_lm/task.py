"""Causal language modelling as a `Trainer`."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainlane.data.shards.reader import Samples
from trainlane.data.text import sample
from trainlane.data.text.encode import encode_prompt
from trainlane.data.text.model_folder import context_length, read_config
from trainlane.data.text.sample import TextDetails
from trainlane.data.text.tokenizer import Tokenizer, load_tokenizer
from trainlane.errors import InputError
from trainlane.tasks.ask import MAX_TOKENS
from trainlane.tasks.base import Batch, Context, Seeds, Totals
from trainlane.tasks.causal_lm import documents, exported, models
from trainlane.tasks.causal_lm.documents import Documents
from trainlane.tasks.causal_lm.exported import CARD, Card
from trainlane.tasks.causal_lm.models import Model
from trainlane.tasks.causal_lm.network import Network
from trainlane.workspace import RunFolder

_SHOWN_TOKENS = 64


def _room(model: Model) -> int:
    return context_length(model.config.to_dict()) or 2**31


class CausalLanguageModelling:
    unit = "tokens"

    def __init__(self, context: Context) -> None:
        assert context.base_model
        self._context, self._settings, self._base = context, context.settings, context.base_model
        self._details = TextDetails.model_validate(context.manifest.details)
        self._trusted = context.settings.model.trust_remote_code
        config = read_config(self._base)
        self._vocabulary = (config.get("text_config") or config).get("vocab_size", math.inf)

    def _tokenizer(self) -> Tokenizer:
        return load_tokenizer(self._base, self._settings.data.chat_template, trusted=self._trusted)

    def _base_model(self) -> Model:
        four_bit = (self._context.device, self._context.dtype) if self._settings.model.method == "qlora" else None
        return models.load(self._base, trusted=self._trusted, four_bit=four_bit)

    def build(self) -> nn.Module:
        model, settings = self._base_model(), self._settings
        if settings.train.gradient_checkpointing:
            models.recompute_activations(model)
        is_full = settings.model.method == "full"
        model = model.requires_grad_(True) if is_full else models.with_adapters(model, settings.lora)
        return Network(model, self._details.max_seq_length, verbose=os.environ.get("RANK", "0") == "0")

    def baseline(self) -> nn.Module:
        return Network(self._base_model(), self._details.max_seq_length)

    def collate(self, samples: Samples, seeds: Seeds | None) -> Batch:
        tokens = np.hstack([sample.decode(samples.content(row)) for row in range(len(samples))])
        if (highest := tokens[:2].max()) >= self._vocabulary:
            raise InputError(
                f"The data holds the token id {highest}, but the model has embeddings for only {self._vocabulary} "
                "tokens. If tokens were added to its tokenizer, save the model after resize_token_embeddings()."
            )
        return documents.collate(tokens)

    def loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, int]:
        return model(Documents.of(batch)), len(batch["targets"])

    def measure(self, model: nn.Module, batch: Batch) -> Totals:
        loss, count = self.loss(model, batch)
        return {
            "loss": loss,
            "tokens": loss.new_full((), count),
            "samples": loss.new_full((), len(batch["cpu_lengths"])),
        }

    def summarize(self, totals: Totals) -> dict[str, Any]:
        loss = (totals["loss"] / totals["tokens"]).item()
        counts = {name: int(totals[name]) for name in ("samples", "tokens")}
        return {**counts, "loss": loss, "perplexity": math.exp(min(loss, 700))}

    def generate(self, model: nn.Module, batch: Batch) -> list[dict[str, Any]]:
        assert isinstance(model, Network)
        tokenizer, exchanges = self._tokenizer(), Documents.of(batch).exchanges()
        prompts = [prompt for prompt, _ in exchanges]
        limit = min(_SHOWN_TOKENS, _room(model.core) - max(map(len, prompts)))
        outputs = model.generate(prompts, exported.stop_ids(model.core, tokenizer, self._details), limit)
        return [
            {
                name: tokenizer.decode(ids, skip_special_tokens=True)
                for name, ids in (("prompt", prompt), ("reference", reference), ("output", output))
            }
            for (prompt, reference), output in zip(exchanges, outputs, strict=True)
        ]

    def export(self, model: nn.Module, weights: dict[str, Tensor], folder: Path) -> None:
        name, revision = exported.origin_of(self._base)
        card = Card(
            method=self._settings.model.method,
            base_model=name,
            revision=revision,
            base_folder=RunFolder(folder.parent).workspace.portable(self._base),
            trust_remote_code=self._trusted,
            data=self._details,
        )
        tokenizer, own = self._tokenizer(), {key.removeprefix("model."): tensor for key, tensor in weights.items()}
        exported.write(model.model, own, tokenizer, card, folder)
        if self._settings.lora.merge:
            exported.write_merged(self._base, tokenizer, card, folder)

    def load(self, folder: Path) -> nn.Module:
        return Network(exported.read(folder, self._context.device, self._context.dtype), self._details.max_seq_length)

    @staticmethod
    def predict(folder: Path, inputs: list[str], max_tokens: int = MAX_TOKENS) -> list[dict[str, Any]]:
        card = Card.load(folder / CARD)
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        is_narrow = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        dtype = torch.bfloat16 if is_narrow else torch.float32
        network = Network(exported.read(folder, device, dtype), card.data.max_seq_length).eval()
        for parameter in network.parameters():  # and not the buffers, whose rotary angles need their precision
            parameter.data = parameter.data.to(dtype) if parameter.is_floating_point() else parameter.data
        network.to(device)
        tokenizer = load_tokenizer(folder, trusted=card.trust_remote_code)
        stops, room, answers = exported.stop_ids(network.core, tokenizer, card.data), _room(network.core), []
        for text in inputs:
            if not text.strip():
                raise InputError("The prompt is empty. Give the text to answer or continue.")
            prompt = encode_prompt(tokenizer, text, card.data)
            if len(prompt) >= room:
                raise InputError(f"The prompt has {len(prompt)} tokens, and the model's context is {room}. Shorten it.")
            limit = min(max_tokens, room - len(prompt))
            (ids,) = network.generate([prompt], stops, limit)
            output = tokenizer.decode(ids, skip_special_tokens=True)
            answers.append({"input": text, "output": output, "cut": len(ids) == limit})
        return answers
