"""Writes the downloaded data as shards, unless the workspace already has them."""

from pathlib import Path

from trainlane import console
from trainlane.data.shards.format import Manifest
from trainlane.data.shards.store import Dataset
from trainlane.data.sources import Source
from trainlane.errors import InputError
from trainlane.settings import Settings
from trainlane.settings.schema import FILES
from trainlane.stages import shard_job, stored
from trainlane.stages.pointers import DatasetPointer, Downloads
from trainlane.stages.step import step
from trainlane.workspace import Workspace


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


def make_dataset(settings: Settings, workspace: Workspace, downloads: Downloads) -> Dataset:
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

    dataset = shard_job.publish(settings, workspace, downloads, key, write_unchanged)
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
