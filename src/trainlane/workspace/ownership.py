"""Tells the files that Trainlane wrote from those that a user has put among them."""

import re
from pathlib import Path

from trainlane.workspace.downloads import Download
from trainlane.workspace.files import files_in
from trainlane.workspace.layout import RunFolder, Workspace
from trainlane.workspace.records import Plan, RunState

_KEY = re.compile(r"[0-9a-f]{20}")
_TEMPORARY = r"(.*/)?\.[0-9a-f]{12}\.tmp"
_OF_DATASET = re.compile(rf"manifest\.json|DAMAGED|(train|eval)-\d{{6}}\.(tar|idx)|{_TEMPORARY}")
_OF_ATTEMPT = (
    r"(job|outcome|probe|metrics)\.json|save-and-stop|dump-stacks|\.?(node|rank)-\d+\..+|.+-(hwstat\.csv|metrics\.log)"
)
_OF_RUN = re.compile(
    "|".join(
        [
            r"settings\.yaml|result\.json|report\.html|metrics\.jsonl|\.state/.+|\.model\..+/.+",
            rf"logs/pipeline\.log|logs/(train|evaluate)-\d+/({_OF_ATTEMPT})",
            r"logs/slurm/(\d+\.log|job\.sh|(job|submission|ending|allocations)\.json)",
            r"checkpoints/(damaged-|\.)?step-\d{9}(-\d+|\..+)?/(\.metadata.*|__\d+_\d+\.distcp|complete\.json)",
            r"tensorboard/events\.out\.tfevents\..+\.trainlane-\w+",
            _TEMPORARY,
        ]
    ),
    re.DOTALL,
)


def datasets(workspace: Workspace) -> list[Path]:
    """Those that we wrote. A user may keep folders of their own beside them."""
    keyed = (path for path in sorted(workspace.datasets.glob("*")) if _KEY.fullmatch(path.name))
    return [path for path in keyed if not path.is_symlink() and (path / "train-000000.idx").is_file()]


def _foreign_in_run(run: RunFolder) -> list[str]:
    state, plan = RunState.peek(run.history), Plan.peek(run.plan)
    exported = state.model_files if state else None
    # What the run's own code wrote into the folders that it was given is the run's.
    has_script = bool(plan and plan.settings.get("train", {}).get("script"))
    whole = ("code/", *(["checkpoints/"] if has_script else []), *(["model/"] if exported is None else []))
    return [
        name
        for name in files_in(run.path)
        if not (_OF_RUN.fullmatch(name) or name.startswith(whole))
        and not (name.startswith("model/") and name.removeprefix("model/") in (exported or ()))
    ]


def foreign_files(workspace: Workspace, folder: Path) -> list[str]:
    """The files in one of our runs, datasets or downloads that we did not write."""
    if folder.parent == workspace.datasets:
        return [name for name in files_in(folder) if not _OF_DATASET.fullmatch(name)]
    if folder.parent == workspace.downloads:
        listing = Download(workspace, folder.name).listing()
        return [name for name in files_in(folder) if listing is None or name not in listing.files]
    return _foreign_in_run(RunFolder(folder))
