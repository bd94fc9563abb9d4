"""The split that the name of a file or a folder stands for."""

import re
from collections.abc import Iterable
from pathlib import Path

from trainlane.data.splits import Parts, parts
from trainlane.errors import InputError

TRAIN = "train"
HELD_OUT = ("val", "test")  # in order of preference
_ROLES = {
    **dict.fromkeys(("train", "training", "trainset"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "valset", "eval", "evaluation", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "testset"), "test"),
}


def role(name: str) -> str:
    """The split that a word of the name stands for, if one does: seg_train is "train"."""
    return next((_ROLES[word] for word in re.findall("[a-z]+", name.lower()) if word in _ROLES), "")


def by_role(files: Iterable[Path], folder: Path, *, scoring: bool) -> tuple[Parts, list[Path]]:
    """The files by their use, and those that have none. The name nearest to a file decides."""
    files, named = list(files), dict[str, list[Path]]()
    for file in files:
        names = file.parts[len(folder.parts) :] if file.is_relative_to(folder) else file.parts[-2:]
        named.setdefault(next(filter(None, map(role, reversed(names))), "") if files[1:] else "", []).append(file)
    found = parts(named, scoring=scoring)
    if not found.train:
        raise InputError(f"{folder} has only evaluation files, such as {found.eval[0].name}. Add those for training.")
    used = {*found.train, *found.eval, *found.test}
    return found, [file for file in files if file not in used]
