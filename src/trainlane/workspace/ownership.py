"""Tells the files that Trainlane wrote from those that a user has put among them."""

import re
from collections.abc import Collection
from pathlib import Path

from trainlane.workspace.downloads import Download
from trainlane.workspace.files import files_in
from trainlane.workspace.layout import CHECKPOINT_FILES, RunFolder, Workspace
from trainlane.workspace.records import Plan, RunState

_KEY = re.compile(r"[0-9a-f]{20}")
_TEMPORARY = r"(.*/)?\.[0-9a-f]{12}\.tmp"
_OF_DATASET = re.compile(rf"manifest\.json|DAMAGED|(train|eval|test)(-\d{{6}}\.(tar|idx)|\.ids|\.names)|{_TEMPORARY}")
DATASET_MARKS = ("train-000000.idx", "eval-000000.idx")  # one that is only for evaluation has no training split
_OF_ATTEMPT = (
    r"(job|outcome|exported|evaluated|probe|metrics)\.json|predictions\.jsonl|save-and-stop|dump-stacks"
    r"|\.?(node|rank)-\d+\..+|.+-(hwstat\.csv|metrics\.log)"
)
_OF_RUN = re.compile(
    "|".join(
        [
            r"settings\.yaml|result\.json|report\.html|metrics\.jsonl|\.state/.+|\.model\..+/.+",
            r"(test-|current-)?predictions\.jsonl",
            rf"logs/pipeline\.log|logs/(train|evaluate)-\d+/({_OF_ATTEMPT})",
            r"logs/slurm/(\d+\.log|job\.sh|(job|submission|ending|allocations)\.json)",
            rf"checkpoints/(damaged-|\.)?step-\d{{9}}(-\d+|\..+)?/({CHECKPOINT_FILES})",
            r"tensorboard/events\.out\.tfevents\..+\.trainlane-\w+",
            _TEMPORARY,
        ]
    ),
    re.DOTALL,
)

# For a run that has no list of its exported files.
_OF_EXPORT = re.compile(
    r"(merged/)?((adapter_)?model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?|chat_template\.jinja|merges\.txt"
    r"|((adapter_|generation_|tokenizer_|preprocessor_)?config|trainlane|tokenizer|special_tokens_map|added_tokens|vocab)\.json"
    r"|tokenizer\.model)"
)


def is_exported(name: str, listed: Collection[str] | None) -> bool:
    """Whether our loop wrote this file of a run's model."""
    return bool(_OF_EXPORT.fullmatch(name)) if listed is None else name in listed


def datasets(workspace: Workspace) -> list[Path]:
    """Those that we wrote. A user may keep folders of their own beside them."""
    keyed = (path for path in sorted(workspace.datasets.glob("*")) if _KEY.fullmatch(path.name))
    return [path for path in keyed if not path.is_symlink() and any((path / m).is_file() for m in DATASET_MARKS)]


def _foreign_in_run(run: RunFolder) -> list[str]:
    state, plan = RunState.peek(run.history), Plan.peek(run.plan)
    exported = state.model_files if state else None
    # What the run's own code wrote into the folders that it was given is the run's.
    has_script = bool(plan and plan.settings.get("train", {}).get("script"))
    whole = ["code/"]
    if has_script:
        whole += ["checkpoints/"] if exported is not None else ["checkpoints/", "model/"]
    return [
        name
        for name in files_in(run.path)
        if not (_OF_RUN.fullmatch(name) or name.startswith(tuple(whole)))
        and not (name.startswith("model/") and is_exported(name.removeprefix("model/"), exported))
    ]


def foreign_files(workspace: Workspace, folder: Path) -> list[str]:
    """The files in one of our runs, datasets or downloads that we did not write."""
    if folder.parent == workspace.datasets:
        return [name for name in files_in(folder) if not _OF_DATASET.fullmatch(name)]
    if folder.parent == workspace.downloads:
        listing = Download(workspace, folder.name).listing()
        return [name for name in files_in(folder) if listing is None or name not in listing.files]
    return _foreign_in_run(RunFolder(folder))
