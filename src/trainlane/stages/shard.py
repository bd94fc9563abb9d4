"""Writes the downloaded data as shards, unless the workspace already has them."""

import functools

from trainlane import console
from trainlane.data.images import prepare
from trainlane.data.shards.store import Dataset, publish
from trainlane.data.sources import Source
from trainlane.settings import Settings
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
    key = prepare.dataset_key(source, settings)
    dataset = publish(workspace, key, functools.partial(prepare.write, source, settings))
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
