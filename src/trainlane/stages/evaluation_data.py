"""The data for `trainlane evaluate`, and how it fits the model."""

from collections import Counter
from pathlib import Path

import numpy as np

from trainlane import console
from trainlane.data.shards import identity, store
from trainlane.data.shards.reader import SplitReader
from trainlane.errors import InputError
from trainlane.settings import Settings
from trainlane.stages import download, lineage, shard
from trainlane.stages.evaluation_plan import EvaluationPlan
from trainlane.stages.pointers import Downloads
from trainlane.stages.trained_model import TrainedModel
from trainlane.workspace import Workspace


def _shard(plan: EvaluationPlan, settings: Settings, workspace: Workspace, downloads: Downloads) -> store.Dataset:
    """A source that the user names is only scored. The model's own is split as in its run."""
    return shard.make_dataset(settings, workspace, downloads, evaluation_only=plan.names_source)


def prepare(plan: EvaluationPlan, settings: Settings, workspace: Workspace, base_model: str) -> store.Dataset:
    model = plan.model
    console.step("download")
    downloads = download.fetch_data(settings, workspace)
    downloads.base_model = base_model
    console.step("shard")
    if plan.names_source and not settings.data.pixel_range:
        settings = settings.replace(data={"pixel_range": model.pixel_range()})
    dataset = _shard(plan, settings, workspace, downloads)
    names, found = Settings.model_validate(model.settings).data.classes, dataset.manifest.classes
    if names and all(name.isdigit() and name not in names for name in found) and not settings.data.classes:
        console.warn(
            "this data's classes are only numbers, and are taken to be numbered as in training. "
            "If they are not, name them with data.classes or data.class_map"
        )
        dataset = _shard(plan, settings.replace(data={"classes": names}), workspace, downloads)
    if not plan.changes_data and dataset.manifest.digest != model.dataset_digest:
        console.warn(f"the dataset of {model.name} is gone, and its source now gives other samples than in its run")
    return dataset


def check_classes(dataset: store.Dataset, known: list[str], settings: Settings) -> None:
    """Classes go by name, so their number and their order do not matter."""
    names = dataset.manifest.classes
    if not known or set(names) <= set(known):
        return
    counts = Counter(names[label] for label in SplitReader(dataset.path, "eval").labels().tolist())
    unknown = sorted(counts.keys() - set(known))
    if len(unknown) == len(counts):
        raise InputError(
            f"The model knows none of the classes in {settings.data.source}, and classes are matched by name.",
            f"The data has {console.some(unknown)}. The model has {console.some(known)}.",
            "Rename the data's classes or, where it has only numbers, name them with data.classes or data.class_map.",
        )
    if not unknown:
        return
    samples = console.count(sum(counts[name] for name in unknown), "sample")
    what = f"does not know {console.some(unknown)} ({samples} of {counts.total():,})"
    if not settings.spec.can_predict:
        raise InputError(f"The model {what}, so the task {settings.task} has no label for them. Take them out.")
    console.warn(f"the model {what}; they count as mistakes, and leave the evaluation without a loss")


def trained_samples(dataset: Path, model: TrainedModel, settings: Settings) -> int:
    """How many of the samples to score the model was trained on. It warns of any."""
    trained, ids = model.trained_on(), identity.sample_ids(dataset, "eval")
    if seen := int(np.isin(ids, trained.ids).sum()):
        console.warn(f"the model was trained on {seen:,} of these {len(ids):,} samples, so its scores flatter it")
    if trained.unknown and seen < len(ids):
        console.warn(trained.caveat)
    for caveat in lineage.unmatched(settings, Settings.model_validate(model.settings)):
        console.warn(caveat)
    return seen
