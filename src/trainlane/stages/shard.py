"""Writes the downloaded data as shards, unless the workspace already has them."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from trainlane import console, host
from trainlane.data import mix
from trainlane.data.shards import store
from trainlane.data.shards.format import DAMAGED, MANIFEST, Manifest
from trainlane.data.sources import Source
from trainlane.errors import InputError, RunConflict
from trainlane.launch.registry import DELEGATES
from trainlane.settings import Settings
from trainlane.settings.schema import FILES
from trainlane.stages import continuation, stored
from trainlane.stages.pointers import DatasetPointer, Downloads
from trainlane.stages.step import step
from trainlane.tasks.spec import DatasetWriter, SupportsEarlierKeys, SupportsReview
from trainlane.workspace import RunFolder, Workspace
from trainlane.workspace.files import exclusive
from trainlane.workspace.records import JobSpec, Record


class ShardSpec(Record):
    settings: dict[str, Any]
    downloads: Downloads
    evaluation_only: bool = False


class Begun(NamedTuple):
    """The dataset that a continued run has trained on."""

    digest: str
    keys: set[str]  # under which its jobs found it


def _begun(run: RunFolder) -> Begun | None:
    basis, jobs = continuation.earlier(run), map(JobSpec.peek, run.logs.glob("train-*/job.json"))
    return Begun(basis.dataset_digest, {Path(job.dataset).name for job in jobs if job}) if basis else None


def shard(ticket: str, downloads: str) -> DatasetPointer:
    with step("shard", ticket) as current:
        fetched = Downloads.model_validate_json(downloads)
        if current.settings.kind == FILES:
            console.note("nothing to shard: the script reads its own data")
            return DatasetPointer(
                path=fetched.data, digest=fetched.data_digest, reused=True, train_samples=0, eval_samples=0
            )
        dataset = make_dataset(current.settings, current.workspace, fetched, begun=_begun(current.run))
        return pointer_to(dataset, current.workspace)


def pointer_to(dataset: store.Dataset, workspace: Workspace) -> DatasetPointer:
    return DatasetPointer(
        path=workspace.portable(dataset.path),
        digest=dataset.manifest.digest,
        reused=dataset.reused,
        train_samples=dataset.manifest.splits["train"].samples,
        eval_samples=dataset.manifest.splits["eval"].samples,
    )


def _write_in_a_job(settings: Settings, workspace: Workspace, spec: ShardSpec, key: str) -> bool:
    """Whether a job had to write the dataset. It belongs to no run, so whoever wants the same data attaches to it."""
    delegate = DELEGATES.get(settings.cluster.launcher)
    if not (delegate and delegate.shards_in_a_job(settings)):
        return False
    target, folder = workspace.datasets / key, workspace.datasets / ".jobs" / key
    with exclusive(folder, "sharding the same data"):
        if (target / MANIFEST).exists() and not (target / DAMAGED).exists():
            return False
        delegate.shard(folder, settings, spec, host.python("trainlane.stages.shard_job", folder))
    return True


def _key(writer: DatasetWriter, workspace: Workspace, earlier_keys: list[str], begun_on: str) -> str:
    """A run that a release began keeps its dataset, even where the same source is now read otherwise or refused."""

    def is_the_runs(key: str) -> bool:
        manifest = Manifest.peek(workspace.datasets / key / MANIFEST)
        return bool(manifest and manifest.digest == begun_on and not (workspace.datasets / key / DAMAGED).exists())

    if (earlier := next(filter(is_the_runs, earlier_keys), None)) is None:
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


@contextlib.contextmanager
def _naming_the_setting(source: Source, fixed: Source | None) -> Iterator[None]:
    """The readers' advice names data.source, whichever source they read."""
    try:
        yield
    except InputError as error:
        first, *rest = error.args
        if not fixed or str(fixed.path) not in first or str(fixed.path) in str(source.path) or "eval_source" in first:
            raise
        lines = (f"data.eval_source: {first}", *rest)
        raise InputError(*(line.replace("data.source", "data.eval_source") for line in lines)) from None


def _describe(dataset: store.Dataset, source: Source) -> None:
    manifest = dataset.manifest
    counts = [console.count(manifest.splits["eval"].samples, "evaluation sample")]
    if train := manifest.splits.get("train"):
        packs = " pack" + "s" * (train.samples != 1) if manifest.details.get("packed") else ""
        counts.insert(0, f"{train.samples:,} training{packs}")
    test = f", {console.count(manifest.splits['test'].samples, 'test sample')}" if "test" in manifest.splits else ""
    classes = f", {console.count(len(manifest.classes), 'class', 'classes')}" if manifest.classes else ""
    size = console.size(sum(split.bytes for split in manifest.splits.values()))
    console.note(f"{'reusing' if dataset.reused else 'wrote'} {' and '.join(counts)}{test}{classes}, {size}")
    for note in manifest.notes:
        console.note(note)
    for warning in manifest.warnings:
        console.warn(warning.replace("SOURCE/", f"{source.folder}/"))


def _mixed(settings: Settings, workspace: Workspace, downloads: Downloads, *, in_this_process: bool) -> store.Dataset:
    """Each source is sharded as it would be alone, so that other runs and mixes share it."""
    parts = []
    for part, fetched in zip(settings.data.mix, downloads.mix, strict=True):
        console.note(f"{part.source}:")
        alone = settings.replace(data={"source": part.source, "mix": []}, train={"class_weights": {}})
        fetched = fetched.model_copy(update={"base_model": downloads.base_model})
        dataset = make_dataset(alone, workspace, fetched, in_this_process=in_this_process)
        parts.append(mix.Part(part.source, part.weight, dataset))
    dataset = store.publish(workspace, mix.key(parts), lambda into: mix.write(parts, into))
    console.note(f"mixing {dataset.manifest.splits['train'].samples:,} samples an epoch", *dataset.manifest.notes)
    for warning in dataset.manifest.warnings:
        console.warn(warning)
    return dataclasses.replace(dataset, reused=all(part.dataset.reused for part in parts))


def make_dataset(
    settings: Settings,
    workspace: Workspace,
    downloads: Downloads,
    *,
    in_this_process: bool = False,
    begun: Begun | None = None,
    evaluation_only: bool = False,
) -> store.Dataset:
    """With `evaluation_only`, it holds the held-out splits of `data.source`, or else all of it as one."""
    if downloads.mix:
        return _mixed(settings, workspace, downloads, in_this_process=in_this_process)
    source, fixed = Source(workspace.root / downloads.data, downloads.data_digest), None
    if downloads.eval_data and not evaluation_only:
        fixed = Source(workspace.root / downloads.eval_data, downloads.eval_data_digest)
    writer = settings.spec.preparation.dataset(
        source, workspace.root / downloads.base_model, settings, workspace, fixed, evaluation_only=evaluation_only
    )
    earlier = list(writer.earlier_keys()) if begun and not fixed and isinstance(writer, SupportsEarlierKeys) else []
    with _naming_the_setting(source, fixed):
        key = _key(writer, workspace, earlier, begun.digest if begun else "")

    def write_unchanged(into: Path) -> Manifest:
        with (
            stored.unchanged(source, settings.data.source, workspace),
            stored.unchanged(fixed, settings.data.eval_source, workspace) if fixed else contextlib.nullcontext(),
            _naming_the_setting(source, fixed),
        ):
            manifest = writer.write(into)
        if writer.key() != key:  # a tokenizer, or images that a table names elsewhere
            raise stored.changed(source)
        return manifest

    spec = ShardSpec(settings=settings.model_dump(mode="json"), downloads=downloads, evaluation_only=evaluation_only)
    is_new = not in_this_process and _write_in_a_job(settings, workspace, spec, key)
    dataset = store.publish(workspace, key, write_unchanged)
    dataset = dataclasses.replace(dataset, reused=dataset.reused and not is_new)
    if begun and begun.digest != dataset.manifest.digest and (lost := begun.keys.intersection(earlier) - {key}):
        raise RunConflict(
            f"This run began on {workspace.datasets / min(lost)}, which is damaged or gone. An earlier version wrote "
            "it, and this one splits or reads the same source otherwise, so it cannot be written again.",
            "Restore that folder from a copy to continue the run, or choose another name to start afresh.",
        )
    _describe(dataset, source)
    if isinstance(writer, SupportsReview):
        writer.review(dataset.path, dataset.manifest)
    return dataset
