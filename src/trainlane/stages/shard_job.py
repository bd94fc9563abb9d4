"""Sharding as a batch job, for sites whose login nodes are not for hours of work on many cores."""

import sys
from pathlib import Path

from trainlane import console
from trainlane.data.text import tokenizer
from trainlane.launch.registry import DELEGATES
from trainlane.settings import Settings
from trainlane.stages.shard import ShardSpec, make_dataset
from trainlane.workspace import Workspace


def _pass_on_progress(event: console.Event) -> None:
    """The command that follows the job sums the dataset up itself."""
    if event.kind == "progress":
        console.write(f"[trainlane progress] {event.text} {event.done}/{event.total} {event.detail}\n")


if __name__ == "__main__":
    tokenizer.load_without_torch()
    folder = Path(sys.argv[1])
    spec = ShardSpec.load(folder / "job.json")
    settings = Settings.model_validate(spec.settings)
    with DELEGATES[settings.cluster.launcher].inside(folder), console.sent_to(_pass_on_progress):
        workspace = Workspace(folder.parents[2])
        make_dataset(settings, workspace, spec.downloads, in_this_process=True, evaluation_only=spec.evaluation_only)
