"""Writes the downloaded data as shards, unless the workspace already has them."""

import functools

from trainlane import console
from trainlane.data.images import prepare as images
from trainlane.data.shards.store import Dataset, publish
from trainlane.data.sources import Source
from trainlane.data.text import prepare as text
from trainlane.settings import Settings
from trainlane.settings.fields import TEXT
from trainlane.stages.pointers import DatasetPointer, Downloads
from trainlane.stages.step import step
from trainlane.workspace import Workspace


def shard(ticket: str, downloads: str) -> DatasetPointer:
    with step("shard", ticket) as current:
        dataset = make_dataset(current.settings, current.workspace, Downloads.model_validate_json(downloads))
        splits = dataset.manifest.splits
        return DatasetPointer(
            path=current.workspace.portable(dataset.path),
            digest=dataset.manifest.digest,
            reused=dataset.reused,
            train_samples=splits["train"].samples,
            eval_samples=splits["eval"].samples,
        )


def make_dataset(settings: Settings, workspace: Workspace, downloads: Downloads) -> Dataset:
    source = Source(workspace.root / downloads.data, downloads.data_digest)
    if settings.task == TEXT:
        model = workspace.root / downloads.base_model
        key, write = text.dataset_key(source, settings, model), functools.partial(text.write, source, settings, model)
    else:
        key, write = images.dataset_key(source, settings), functools.partial(images.write, source, settings)
    dataset = publish(workspace, key, write)
    manifest = dataset.manifest
    train, evaluation = manifest.splits["train"], manifest.splits["eval"]
    classes = f", {len(manifest.classes):,} classes" if manifest.classes else ""
    console.note(
        f"{'reusing' if dataset.reused else 'wrote'} {train.samples:,} training and {evaluation.samples:,} "
        f"evaluation samples{classes}, {console.size(train.bytes + evaluation.bytes)}"
    )
    for note in manifest.notes:
        console.note(note)
    for warning in manifest.warnings:
        console.warn(warning.replace("SOURCE", str(source.path)))
    return dataset
