"""Sharding as a Slurm job, for sites whose login nodes are not for hours of work on many cores."""

import sys
from pathlib import Path
from typing import Any

from trainlane import host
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


def is_wanted(settings: Settings) -> bool:
    return settings.cluster.launcher == "slurm" and bool(settings.slurm.shard_partition)


def submit_and_follow(settings: Settings, workspace: Workspace, downloads: Downloads, key: str) -> None:
    """The job belongs to the dataset and not to a run, so whoever wants the same data attaches to it."""
    job = BatchJob(workspace.datasets / ".jobs" / key)
    with exclusive(job.folder, "sharding the same data"):
        if job.has_succeeded():  # yet we are here, so the dataset has since been removed
            job.forget()
        if not job.attach():
            job.folder.mkdir(exist_ok=True)
            here = settings.replace(slurm={"shard_partition": ""})
            ShardSpec(settings=here.model_dump(mode="json"), downloads=downloads).save(job.spec)
            job.submit(script.for_sharding(job.folder, settings, host.python(__name__, job.folder)))
        job.follow("To continue, run the same command again.", grace_seconds=0)


if __name__ == "__main__":
    from trainlane.stages.shard import make_dataset

    own = BatchJob(Path(sys.argv[1]))
    with own.inside():
        spec = ShardSpec.load(own.spec)
        make_dataset(Settings.model_validate(spec.settings), Workspace(own.folder.parents[2]), spec.downloads)
