"""Lets a command without `--name` find the batch job that it left behind, instead of paying for a second."""

import contextlib
from pathlib import Path

from trainlane.errors import InputError
from trainlane.launch.registry import DELEGATES
from trainlane.settings import Settings, dump
from trainlane.stages import plan
from trainlane.workspace import RunFolder, Workspace, activity
from trainlane.workspace.files import key_of, write_text


def run_for(space: Workspace, settings: Settings, name: str, recipe_file: Path | None) -> RunFolder:
    run = space.run(plan.run_name(name, recipe_file))
    delegate = DELEGATES.get(settings.cluster.launcher)
    if not delegate or run.name == name:
        return run
    latest = space.root / "runs/.latest" / key_of(name, dump(settings, brief=True))
    with contextlib.suppress(FileNotFoundError, UnicodeError, InputError):  # a damaged note names no run
        earlier = space.run(latest.read_text(encoding="utf-8"))
        if not activity.is_followed(earlier) and delegate.awaits_follower(earlier):
            return earlier
    latest.parent.mkdir(parents=True, exist_ok=True)
    write_text(latest, run.name)
    return run
