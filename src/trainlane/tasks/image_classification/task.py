"""Image classification as a `Trainer`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional

from trainlane import console
from trainlane.data.images import codec
from trainlane.data.images.depth import PixelRange
from trainlane.data.images.source import read_file
from trainlane.data.images.survey import ImageDetails
from trainlane.data.shards.reader import Samples
from trainlane.data.sources import local_path
from trainlane.errors import InputError
from trainlane.evaluation import classes, metrics
from trainlane.evaluation.predictions import Row
from trainlane.settings.fields import IMAGE
from trainlane.tasks.ask import MAX_TOKENS
from trainlane.tasks.base import Batch, Context, Seeds
from trainlane.tasks.image_classification import CONFIG, models, pretraining
from trainlane.tasks.image_classification.batches import Batcher
from trainlane.tasks.image_classification.transforms import Normalise, Preprocessing
from trainlane.tasks.norms import statistics_for
from trainlane.workspace.records import Record


class Config(Record):
    """config.json, beside the exported weights."""

    task: str = IMAGE
    model: str
    pretrained: bool
    classes: list[str]
    preprocessing: Preprocessing
    pixel_range: PixelRange | None = None  # as which images of more than 8 bits were scaled
    max_side: int | None = None  # to which larger images were shrunk first

    def create(self) -> nn.Module:
        shape = self.preprocessing
        return models.create(self.model, shape.channels, len(self.classes), shape.size, pretrained=self.pretrained)


def _load(folder: Path) -> tuple[Config, nn.Module]:
    config = Config.load(folder / CONFIG)
    model = config.create()
    model.load_state_dict(load_file(folder / "model.safetensors"))
    return config, model.eval()


class ImageClassification:
    unit = "images"

    def __init__(self, context: Context) -> None:
        self._context = context
        settings = context.settings
        details = ImageDetails.model_validate(context.manifest.details)
        self._details = details
        self._known = pretraining.find(settings.model.name, context.base_model) if context.base_model else None
        self._continues = False
        self._labels = classes.told_apart(context.manifest.classes)
        config = Config(
            model=settings.model.name,
            pretrained=bool(context.base_model),
            classes=context.manifest.classes,
            preprocessing=Preprocessing.choose(settings, details, self._known),
            pixel_range=details.pixel_range,
            max_side=details.max_side,
        )
        self._adopt(config)

    def _adopt(self, config: Config) -> None:
        settings = self._context.settings
        self._config = config
        self._names = classes.told_apart(config.classes)
        self._numbers = {name: number for number, name in enumerate(self._names)}
        self._batcher = Batcher(config.preprocessing, self._details, settings.data, self._context.device)
        self.collates_at_once = self._batcher.at_once
        self.normalise = Normalise(config.preprocessing, channels_last=settings.train.channels_last)

    def _arrange(self, model: nn.Module) -> nn.Module:
        if self._context.settings.train.channels_last:
            model.to(memory_format=torch.channels_last)
        return model

    def layout(self) -> dict[str, Any]:
        return self._config.preprocessing.model_dump(mode="json")

    def set_layout(self, layout: dict[str, Any]) -> None:
        """A run keeps the preprocessing that it began with. Version 0.1 did not ask the weights."""
        kept = Preprocessing(**layout) if layout else Preprocessing.choose(self._context.settings, self._details)
        self._adopt(self._config.model_copy(update={"preprocessing": kept}))
        self._continues = True

    def _tell_input(self, known: pretraining.Pretraining) -> None:
        steps = self._config.preprocessing
        mean, std = (" ".join(f"{value:g}" for value in values) for values in (steps.mean, steps.std))
        console.note(
            f"the weights expect {known.size[1]}x{known.size[0]} px, mean {mean} and std {std}, {known.origin}"
        )
        if self._details.original_side and self._details.longest_side < max(steps.size):
            console.warn(
                f"data.max_side={self._details.max_side} is less than that, so the images are blurred. Raise it"
            )
        if steps.size != known.size and not self._context.settings.data.image_size:
            console.note(
                f"these small images stay at {steps.size[1]}x{steps.size[0]} px; "
                f"data.image_size={max(known.size)} is slower, and usually more accurate"
            )

    def build(self) -> nn.Module:
        model = self._config.create()
        if weights := self._context.base_model:
            theirs = self._known.classes if self._known else []
            how = models.load_starting_weights(model, weights, theirs, self._config.classes)
            if os.environ.get("RANK") == "0" and not self._continues:
                console.note(f"starting from model.weights{how}")
                if self._known:
                    self._tell_input(self._known)
        return self._arrange(model)

    def collate(self, samples: Samples, seeds: Seeds | None) -> Batch:
        return {"pixels": self._batcher(samples, seeds), "labels": torch.from_numpy(samples.labels)}

    def loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, int]:
        labels = batch["labels"]
        with statistics_for(model, len(labels)):
            logits = model(self.normalise(batch["pixels"]))
        smoothing = self._context.settings.train.label_smoothing
        return functional.cross_entropy(logits.float(), labels, reduction="sum", label_smoothing=smoothing), len(labels)

    def measure(self, model: nn.Module, batch: Batch) -> list[Row]:
        """The model may know other classes than the data has. A label that it does not know has no finite loss."""
        log_chances = model(self.normalise(batch["pixels"])).float().log_softmax(1).cpu()
        labels = [self._labels[label] for label in batch["labels"].tolist()]
        own = torch.tensor([self._numbers.get(label, -1) for label in labels])[:, None]
        losses = torch.where(own >= 0, -log_chances.gather(1, own.clamp(min=0)), torch.inf)[:, 0]
        in_top5 = (log_chances.topk(min(5, log_chances.shape[1])).indices == own).any(1)
        highest, best = log_chances.max(1)
        columns = (column.tolist() for column in (best, highest.exp(), losses, in_top5))
        return [
            {"label": label, "prediction": self._names[said], "confidence": sure, "loss": loss, "in_top5": top}
            for label, said, sure, loss, top in zip(labels, *columns, strict=True)
        ]

    def summarize(self, rows: list[Row]) -> dict[str, Any]:
        return {"samples": len(rows), **metrics.values(rows), **classes.tables(rows, self._names)}

    def export(self, model: nn.Module, weights: Mapping[str, Tensor], folder: Path) -> None:
        save_file({name: tensor.contiguous() for name, tensor in weights.items()}, folder / "model.safetensors")
        self._config.save(folder / CONFIG)

    def load(self, folder: Path) -> nn.Module:
        """From here on, batches are prepared as that model expects, whichever data it was trained on."""
        config, model = _load(folder)
        self._adopt(config)
        return self._arrange(model)

    @staticmethod
    def predict(folder: Path, inputs: list[str], max_tokens: int = MAX_TOKENS) -> list[dict[str, Any]]:
        config, model = _load(folder)
        normalise, answers = Normalise(config.preprocessing), []
        for name in inputs:
            path = local_path(name, [Path()])
            if path.is_dir():
                raise InputError(f"{name} is a folder. Name image files, as in {name}/*.jpg.")
            content, channels = read_file(str(path)), config.preprocessing.channels
            if config.max_side:  # so that the answer is the one that evaluation gives
                content = codec.encode(content, name, pixel_range=config.pixel_range, max_side=config.max_side).content
            image = codec.decode(content, name, channels, is_checked=False, pixel_range=config.pixel_range)
            pixels = config.preprocessing.fit(image)
            chances, labels = (
                model(normalise(torch.from_numpy(pixels.copy())[None]))[0].softmax(0).sort(descending=True)
            )
            top = {config.classes[label]: chance for label, chance in zip(labels[:5], chances.tolist(), strict=False)}
            answers.append({"input": name, "output": config.classes[labels[0]], "probabilities": top})
        return answers
