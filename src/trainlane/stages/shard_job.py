"""Sharding as a Slurm job, for sites whose login nodes are not for hours of work on many cores."""

import dataclasses
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainlane import console, host
from trainlane.data.shards import store
from trainlane.data.shards.format import DAMAGED, MANIFEST, Manifest
from trainlane.launch.slurm import script
from trainlane.launch.slurm.batch import BatchJob
from trainlane.settings import Settings
from trainlane.stages.pointers import Downloads
from trainlane.workspace import Workspace
from trainlane.workspace.files import exclusive
from trainlane.workspace.records import Record


class ShardSpec(Record):
    settings: dict[str, Any]
    downloads: Downloads


def publish(
    settings: Settings, workspace: Workspace, downloads: Downloads, key: str, write: Callable[[Path], Manifest]
) -> store.Dataset:
    """Like `store.publish`, but where the settings ask for it, a job does the writing."""
    if settings.cluster.launcher != "slurm" or not settings.slurm.shard_partition:
        return store.publish(workspace, key, write)
    # The job belongs to the dataset and not to a run, so whoever wants the same data attaches to it.
    target, job = workspace.datasets / key, BatchJob(workspace.datasets / ".jobs" / key)
    with exclusive(job.folder, "sharding the same data"):
        is_there = (target / MANIFEST).exists() and not (target / DAMAGED).exists()
        if not is_there:
            _submit_and_follow(job, settings, downloads)
    return dataclasses.replace(store.publish(workspace, key, write), reused=is_there)


def _submit_and_follow(job: BatchJob, settings: Settings, downloads: Downloads) -> None:
    if job.has_succeeded():  # yet we are here, so the dataset has since been removed
        job.forget()
    if not job.attach():
        job.folder.mkdir(exist_ok=True)
        ShardSpec(settings=settings.model_dump(mode="json"), downloads=downloads).save(job.spec)
        job.submit(script.for_sharding(job.folder, settings, host.python(__name__, job.folder)))
    job.follow("To continue, run the same command again.", grace_seconds=0)


def _pass_on_progress(event: console.Event) -> None:
    """The command that follows the job sums the dataset up itself."""
    if event.kind == "progress":
        console.write(f"[trainlane progress] {event.text} {event.done}/{event.total} {event.detail}\n")


if __name__ == "__main__":
    from trainlane.stages.shard import make_dataset  # which imports this module

    own = BatchJob(Path(sys.argv[1]))
    with own.inside():
        spec = ShardSpec.load(own.spec)
        here = Settings.model_validate(spec.settings).replace(slurm={"shard_partition": ""})
        with console.sent_to(_pass_on_progress):
            make_dataset(here, Workspace(own.folder.parents[2]), spec.downloads)
