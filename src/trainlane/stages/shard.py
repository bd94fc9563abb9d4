"""Writes the downloaded data as shards, unless the workspace already has them."""

import dataclasses
from pathlib import Path
from typing import Any

from trainlane import console, host
from trainlane.data.shards import store
from trainlane.data.shards.format import DAMAGED, MANIFEST, Manifest
from trainlane.data.sources import Source
from trainlane.errors import InputError
from trainlane.launch.registry import DELEGATES
from trainlane.settings import Settings
from trainlane.settings.schema import FILES
from trainlane.stages import stored
from trainlane.stages.pointers import DatasetPointer, Downloads
from trainlane.stages.step import step
from trainlane.workspace import Workspace
from trainlane.workspace.files import exclusive
from trainlane.workspace.records import Record


class ShardSpec(Record):
    settings: dict[str, Any]
    downloads: Downloads


def shard(ticket: str, downloads: str) -> DatasetPointer:
    with step("shard", ticket) as current:
        fetched = Downloads.model_validate_json(downloads)
        if current.settings.kind == FILES:
            console.note("nothing to shard: the script reads its own data")
            return DatasetPointer(
                path=fetched.data, digest=fetched.data_digest, reused=True, train_samples=0, eval_samples=0
            )
        dataset = make_dataset(current.settings, current.workspace, fetched)
        splits = dataset.manifest.splits
        return DatasetPointer(
            path=current.workspace.portable(dataset.path),
            digest=dataset.manifest.digest,
            reused=dataset.reused,
            train_samples=splits["train"].samples,
            eval_samples=splits["eval"].samples,
        )


def _write_in_a_job(settings: Settings, workspace: Workspace, downloads: Downloads, key: str) -> bool:
    """Whether a job had to write the dataset. It belongs to no run, so whoever wants the same data attaches to it."""
    delegate = DELEGATES.get(settings.cluster.launcher)
    if not (delegate and delegate.shards_in_a_job(settings)):
        return False
    target, folder = workspace.datasets / key, workspace.datasets / ".jobs" / key
    with exclusive(folder, "sharding the same data"):
        if (target / MANIFEST).exists() and not (target / DAMAGED).exists():
            return False
        spec = ShardSpec(settings=settings.model_dump(mode="json"), downloads=downloads)
        delegate.shard(folder, settings, spec, host.python("trainlane.stages.shard_job", folder))
    return True


def make_dataset(
    settings: Settings, workspace: Workspace, downloads: Downloads, *, in_this_process: bool = False
) -> store.Dataset:
    if settings.kind == FILES:
        raise InputError(
            "There is nothing to shard, as the script reads its own data. Set data.source, and unset data.kind."
        )
    source = Source(workspace.root / downloads.data, downloads.data_digest)
    writer = settings.spec.preparation.dataset(source, workspace.root / downloads.base_model, settings, workspace)
    key = writer.key()

    def write_unchanged(into: Path) -> Manifest:
        with stored.unchanged(source, settings.data.source, workspace):
            manifest = writer.write(into)
        if writer.key() != key:  # a tokenizer, or images that a table names elsewhere
            raise stored.changed(source)
        return manifest

    is_new = not in_this_process and _write_in_a_job(settings, workspace, downloads, key)
    dataset = store.publish(workspace, key, write_unchanged)
    dataset = dataclasses.replace(dataset, reused=dataset.reused and not is_new)
    manifest = dataset.manifest
    train, evaluation = manifest.splits["train"], manifest.splits["eval"]
    classes = f", {len(manifest.classes):,} classes" if manifest.classes else ""
    packs = " packs" if manifest.details.get("packed") else ""
    console.note(
        f"{'reusing' if dataset.reused else 'wrote'} {train.samples:,} training{packs} and {evaluation.samples:,} "
        f"evaluation samples{classes}, {console.size(train.bytes + evaluation.bytes)}"
    )
    for note in manifest.notes:
        console.note(note)
    for warning in manifest.warnings:
        console.warn(warning.replace("SOURCE/", f"{source.folder}/"))
    return dataset
