"""DPO as a `Trainer`. The reference is the model at step 0, so training never holds a second one."""

import dataclasses
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainlane.data.shards.reader import Samples
from trainlane.evaluation import metrics
from trainlane.evaluation.predictions import Row
from trainlane.settings import Settings
from trainlane.tasks.base import Batch, Context, Seeds
from trainlane.tasks.causal_lm import footprint as language_model
from trainlane.tasks.causal_lm.documents import Documents
from trainlane.tasks.causal_lm.task import CausalLanguageModelling
from trainlane.tasks.footprint import Footprint

_REFERENCE = "reference"  # the export's copy of the adapter that the run started from


def footprint(settings: Settings, folder: Path, samples: int, dtype: torch.dtype) -> Footprint:
    """Each side of a pair may be as long as a sample."""
    doubled = settings.replace(train={"batch_size": 2 * settings.train.batch_size})
    return language_model.footprint(doubled, folder, 2 * samples, dtype)


def _without_dropout(model: nn.Module) -> nn.Module:
    """It would be noise in the comparison with the reference. An adapter's is there only if the user asked for it."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Dropout) and "lora_dropout" not in name:
            module.p = 0.0
        for attribute, value in vars(module).items():
            if "dropout" in attribute and isinstance(value, float):
                setattr(module, attribute, 0.0)
    return model


class DirectPreferenceOptimization:
    unit = "pairs"
    precomputed_name, precomputed_width = "the reference's log-probabilities", 2
    predict = staticmethod(CausalLanguageModelling.predict)

    def __init__(self, context: Context) -> None:
        self._beta, self._adapter = context.settings.dpo.beta, context.adapter
        settings = context.settings.replace(model={"router_aux_loss_coef": 0.0})
        self._language = CausalLanguageModelling(dataclasses.replace(context, settings=settings))
        # Embeddings that start afresh would make step 0 another model than the reference.
        self._language.set_layout({"first_release": False, "trained_tokens": []})

    def build(self) -> nn.Module:
        return _without_dropout(self._language.build())

    def collate(self, samples: Samples, seeds: Seeds | None) -> Batch:
        batch = self._language.collate(samples, seeds)
        return batch if samples.precomputed is None else batch | {"reference": torch.from_numpy(samples.precomputed)}

    def precompute(self, model: nn.Module, batch: Batch) -> Tensor:
        """The log-probabilities of each pair's chosen and rejected answer."""
        documents = Documents.of({name: tensor for name, tensor in batch.items() if name != "reference"})
        losses: Tensor = model(documents, each=True)
        # Not `index_add`, whose order of additions varies on a GPU.
        is_own = documents.document_ids == torch.arange(len(documents.lengths), device=losses.device)[:, None]
        return -torch.where(is_own, losses, 0).sum(1).view(-1, 2)

    def _rewards(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        rewards = self._beta * (self.precompute(model, batch) - batch["reference"])
        return rewards[:, 0], rewards[:, 1]

    def loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, int]:
        chosen, rejected = self._rewards(model, batch)
        return -functional.logsigmoid(chosen - rejected).sum(), len(chosen)

    def flops(self, model: nn.Module) -> Callable[[Batch], float]:
        return self._language.flops(model)

    def measure(self, model: nn.Module, batch: Batch) -> list[Row]:
        chosen, rejected = self._rewards(model, batch)
        columns = (column.tolist() for column in (chosen, rejected, -functional.logsigmoid(chosen - rejected)))
        return [
            {
                "chosen_reward": good,
                "rejected_reward": bad,
                "scores": {"reward_accuracy": float(good > bad), "reward_margin": good - bad, "loss": loss},
            }
            for good, bad, loss in zip(*columns, strict=True)
        ]

    def summarize(self, rows: list[Row]) -> dict[str, Any]:
        means = {name: sum(row[name] for row in rows) / len(rows) for name in ("chosen_reward", "rejected_reward")}
        return {"samples": len(rows), **metrics.values(rows), **means}

    def export(self, model: nn.Module, weights: Mapping[str, Tensor], folder: Path) -> None:
        self._language.export(model, weights, folder)
        if self._adapter:
            (folder / _REFERENCE).mkdir()
            for file in self._adapter.glob("adapter_*"):
                shutil.copyfile(file, folder / _REFERENCE / file.name)

    def load(self, folder: Path) -> nn.Module:
        return self._language.load(folder)

    def reference(self, folder: Path) -> nn.Module:
        return self._language.baseline(folder / _REFERENCE if (folder / _REFERENCE).is_dir() else None)
