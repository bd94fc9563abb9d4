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
from trainlane.stages import continuation, stored
from trainlane.stages.pointers import DatasetPointer, Downloads
from trainlane.stages.step import step
from trainlane.tasks.spec import DatasetWriter, SupportsEarlierKeys, SupportsReview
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
        basis = continuation.earlier(current.run)
        begun_on = basis.dataset_digest if basis else ""
        dataset = make_dataset(current.settings, current.workspace, fetched, begun_on=begun_on)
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


def _key(writer: DatasetWriter, workspace: Workspace, begun_on: str) -> str:
    """A run that a release began keeps its dataset, even where the same source is now read otherwise or refused."""

    def is_the_runs(key: str) -> bool:
        manifest = Manifest.peek(workspace.datasets / key / MANIFEST)
        return bool(manifest and manifest.digest == begun_on and not (workspace.datasets / key / DAMAGED).exists())

    keys = writer.earlier_keys() if begun_on and isinstance(writer, SupportsEarlierKeys) else ()
    if (earlier := next(filter(is_the_runs, keys), None)) is None:
        return writer.key()
    try:
        reasons = [] if writer.key() == earlier else ["A new run reads the source anew."]
    except InputError as error:
        reasons = ["A new run is refused:", *error.args]
    if reasons:
        console.warn(
            f"this run keeps the dataset that it began on, which an earlier version may have misread. {reasons[0]}",
            *reasons[1:],
        )
    return earlier


def make_dataset(
    settings: Settings, workspace: Workspace, downloads: Downloads, *, in_this_process: bool = False, begun_on: str = ""
) -> store.Dataset:
    """`begun_on` is the digest of the dataset that a continued run has trained on."""
    source = Source(workspace.root / downloads.data, downloads.data_digest)
    writer = settings.spec.preparation.dataset(source, workspace.root / downloads.base_model, settings, workspace)
    key = _key(writer, workspace, begun_on)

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
    packs = " pack" + "s" * (train.samples != 1) if manifest.details.get("packed") else ""
    size = console.size(train.bytes + evaluation.bytes)
    console.note(
        f"{'reusing' if dataset.reused else 'wrote'} {train.samples:,} training{packs} and "
        f"{console.count(evaluation.samples, 'evaluation sample')}{classes}, {size}"
    )
    for note in manifest.notes:
        console.note(note)
    for warning in manifest.warnings:
        console.warn(warning.replace("SOURCE/", f"{source.folder}/"))
    if isinstance(writer, SupportsReview):
        writer.review(dataset.path, manifest)
    return dataset
