"""Image classification as a `Trainer`."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional

from trainlane import console
from trainlane.data.images import codec
from trainlane.data.images.source import read_file
from trainlane.data.images.survey import ImageDetails
from trainlane.data.shards.reader import Samples
from trainlane.data.sources import local_path
from trainlane.errors import InputError
from trainlane.evaluation import classes, metrics
from trainlane.evaluation.predictions import Row
from trainlane.tasks.ask import MAX_TOKENS
from trainlane.tasks.base import Batch, Context, Seeds
from trainlane.tasks.image_classification import (
    CONFIG,
    class_weights,
    exported,
    freezing,
    libraries,
    mixing,
    models,
    onnx_export,
    pretraining,
)
from trainlane.tasks.image_classification.batches import Batcher, evaluation_images
from trainlane.tasks.image_classification.exported import RECORD, Config
from trainlane.tasks.image_classification.libraries import logits
from trainlane.tasks.image_classification.transforms import Normalise, Preprocessing
from trainlane.tasks.norms import statistics_for

_MOST_FEATURES = 1 << 28  # each rank holds them all, in 1 GiB


class ImageClassification:
    unit = "images"
    precomputed_name = "features"

    def __init__(self, context: Context) -> None:
        self._context = context
        settings = context.settings
        details = ImageDetails.model_validate(context.manifest.details)
        self._details = details
        base = context.base_model
        self._library = libraries.of(base) if base and settings.has_library_model else None
        self._known: pretraining.Pretraining | None = None
        if base:
            self._known = (
                self._library.pretraining(base) if self._library else pretraining.find(settings.model.name, base)
            )
        self._frozen: list[nn.Module] = []
        self._head: list[str] = []
        self._class_weights: Tensor | None = None
        self.mixes_samples, self.precomputed_width = bool(settings.train.mixup or settings.train.cutmix), 0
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

    def _start(self) -> tuple[nn.Module, list[str], str]:
        """The model at step 0, the modules of its head, and words for where its weights are from."""
        base, theirs = self._context.base_model, self._known.classes if self._known else []
        if not (base and self._library):
            model = self._config.create()
            how = models.load_starting_weights(model, base, theirs, self._config.classes) if base else ""
            return model, [models.last_layer(model)], f"model.weights{how}"
        # DDP says so of a transformer's class token, whose strides differ only along a side of one.
        warnings.filterwarnings("ignore", "Grad strides do not match")
        with libraries.loading(base):
            model, head = self._library.create(base, self._names, self._config.preprocessing.size, with_weights=True)
        if theirs == self._names:
            return model, head, self._config.model
        for name, layer in model.named_modules():  # the libraries keep any head that has as many classes
            if name in head and isinstance(layer, nn.Linear | nn.Conv2d):
                layer.reset_parameters()
        return model, head, f"{self._config.model}, with a new head for these classes"

    def build(self) -> nn.Module:
        context, settings = self._context, self._context.settings
        model, self._head, origin = self._start()
        if context.base_model and os.environ.get("RANK") == "0" and not self._continues:
            console.note(f"starting from {origin}")
            if self._known:
                self._tell_input(self._known)
        self._frozen = freezing.freeze(model, settings.model.freeze, self._head)
        self.precomputed_width = self._feature_width(model)
        if settings.train.class_weights and context.dataset:
            weights = class_weights.of(settings.train.class_weights, context.dataset, context.manifest)
            self._class_weights = torch.tensor(weights, device=context.device)
        return self._arrange(model)

    @torch.no_grad()
    def _feature_width(self, model: nn.Module) -> int:
        """0 unless each image gives the head the same input in every epoch, and all of those can be kept."""
        settings, steps = self._context.settings, self._config.preprocessing
        is_fixed = settings.model.freeze is True and not (self._batcher.augments or self.mixes_samples)
        if not is_fixed or len(self._head) > 1 or settings.train.parallelism != "ddp":
            return 0
        found = freezing.features(
            model.eval(), model.get_submodule(self._head[0]), torch.zeros(1, steps.channels, *steps.size)
        )
        samples = sum(split.samples for split in self._context.manifest.splits.values())
        return found.numel() if found is not None and found.numel() * samples <= _MOST_FEATURES else 0

    def precompute(self, model: nn.Module, batch: Batch) -> Tensor:
        found = freezing.features(model, model.get_submodule(self._head[0]), self.normalise(batch["pixels"]))
        if found is None:  # NaN is equal to nothing
            raise InputError("The frozen model's output is not a number. Set train.precision to fp32 or bf16.")
        return found

    def collate(self, samples: Samples, seeds: Seeds | None) -> Batch:
        labels = torch.from_numpy(samples.labels)
        if samples.precomputed is not None:
            return {"features": torch.from_numpy(samples.precomputed), "labels": labels}
        batch = {"pixels": self._batcher(samples, seeds), "labels": labels}
        if samples.partners is not None and seeds is not None:
            drawn = mixing.draws(seeds, self._context.settings.train, self._config.preprocessing.size)
            batch |= {"partners": torch.from_numpy(samples.partners), "mixing": drawn}
        return batch

    def _module_and_input(self, model: nn.Module, batch: Batch) -> tuple[nn.Module, Tensor]:
        if "features" in batch:
            return model.get_submodule(self._head[0]), batch["features"]
        return model, self.normalise(batch["pixels"])

    def loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, int]:
        (module, inputs), targets = self._module_and_input(model, batch), batch["labels"]
        if "partners" in batch:
            inputs, targets = mixing.mixed(inputs, targets, batch["partners"], batch["mixing"], len(self._names))
        with freezing.as_in_evaluation(self._frozen), statistics_for(module, len(targets)):
            scores = logits(module(inputs)).float()
        smoothing = self._context.settings.train.label_smoothing
        loss = functional.cross_entropy(
            scores, targets, self._class_weights, reduction="sum", label_smoothing=smoothing
        )
        return loss, len(targets)

    def measure(self, model: nn.Module, batch: Batch) -> list[Row]:
        """The model may know other classes than the data has. A label that it does not know has no finite loss."""
        module, inputs = self._module_and_input(model, batch)
        log_chances = logits(module(inputs)).float().log_softmax(1).cpu()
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
        if self._frozen or self._library:  # frozen weights may be sharded or narrowed by now, so they are read again
            model = self._start()[0]
            model.load_state_dict(weights, strict=False)
            weights = model.state_dict()
        if self._library and self._context.base_model:
            self._library.save(model, self._context.base_model, self._names, self._config.preprocessing, folder)
            self._config.save(folder / RECORD)
        else:
            save_file({name: tensor.contiguous() for name, tensor in weights.items()}, folder / "model.safetensors")
            self._config.save(folder / CONFIG)
        if "onnx" in self._context.settings.export.formats and self._context.dataset:
            self._context.report_progress()
            onnx_export.write(folder, evaluation_images(self._context.dataset, self._config.preprocessing, 8))

    def load(self, folder: Path) -> nn.Module:
        """From here on, batches are prepared as that model expects, whichever data it was trained on."""
        config, model = exported.read(folder)
        self._adopt(config)
        return self._arrange(model)

    @staticmethod
    def predict(folder: Path, inputs: list[str], max_tokens: int = MAX_TOKENS) -> list[dict[str, Any]]:
        config, model = exported.read(folder)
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
            scores = logits(model(normalise(torch.from_numpy(pixels.copy())[None])))
            chances, labels = scores[0].softmax(0).sort(descending=True)
            top = {config.classes[label]: chance for label, chance in zip(labels[:5], chances.tolist(), strict=False)}
            answers.append({"input": name, "output": config.classes[labels[0]], "probabilities": top})
        return answers
