"""The classes' names and numbers: the source's own, or those of `data.classes` or a mapping file."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trainlane import console
from trainlane.data.images.source import class_name, is_number
from trainlane.data.io.streams import lines
from trainlane.data.order import Ids
from trainlane.data.sources import local_path
from trainlane.errors import InputError
from trainlane.settings.sections.data import Data
from trainlane.workspace import Workspace

MAX_CLASSES = 1_000_000
_LONGEST_LINE = 4096
# The number comes last, so a name may hold spaces. Spreadsheets add quotes and empty cells.
_LINE = re.compile(r"""(?:"(?P<quoted>.+)"|(?P<name>.*?[^\s,;:|=]))[\s,;:|=]+"?(?P<label>[0-9]+)"?""")


def read_map(path: Path, encoding: str) -> dict[str, int]:
    """Lines of `class_name label_id`. Several names may share a number, which merges their classes."""
    if path.is_dir():
        raise InputError(f"data.class_map: {path} is a folder. Name a file of 'class_name label_id' lines.")
    mapping: dict[str, int] = {}
    may_be_header = True
    for number, line in enumerate(lines(path, encoding, _LONGEST_LINE), 1):
        text = line.strip().strip(",;|\x1a \t")
        match = _LINE.fullmatch(text)
        if not text or text.startswith("# " if match else "#"):
            continue
        is_header, may_be_header = may_be_header and not re.search("[0-9]", text), False
        if is_header and re.search("class|name|label", text, re.IGNORECASE):
            continue
        if not match or len(match["label"]) > 9 or int(match["label"]) >= MAX_CLASSES:
            raise InputError(
                f"{path}, line {number} is {text[:80]!r}. Write a class's name, a space and its number, "
                f"which is from 0 to {MAX_CLASSES - 1:,}."
            )
        name, label = class_name(match["quoted"] or match["name"]), int(match["label"])
        if mapping.setdefault(name, label) != label:
            raise InputError(f"{path}, line {number} gives '{name}' a second number. Keep {mapping[name]} or {label}.")
    if not mapping:
        raise InputError(f"{path} has no 'class_name label_id' line.")
    return mapping


@dataclass(frozen=True)
class Naming:
    """What the user says of the classes."""

    listed: list[str]
    mapping: dict[str, int]

    @classmethod
    def of(cls, data: Data, workspace: Workspace) -> "Naming":
        if data.classes and data.class_map:
            raise InputError("data.classes and data.class_map both name the classes. Remove one.")
        mapping = read_map(local_path(data.class_map, [workspace.root]), data.encoding) if data.class_map else {}
        return cls(data.classes, mapping)

    def _names(self) -> list[str]:
        names: list[list[str]] = [[] for _ in range(max(self.mapping.values(), default=-1) + 1)]
        for name, label in self.mapping.items():
            names[label].append(name)
        return self.listed or [" + ".join(group) or str(label) for label, group in enumerate(names)]

    def settle(self, found: list[str] | None, highest: int, origin: Path) -> tuple[list[str], Ids]:
        """The dataset's classes, and the final number for each of the source's, which go up to `highest`."""
        if found is not None and len(found) <= highest:
            raise InputError(f"{origin} has labels up to {highest}, but only {len(found)} classes are named.")
        own = [str(label) for label in range(highest + 1)] if found is None else found
        given, unknown = self._names(), [name for name in own if name not in self.mapping]
        if not given:
            return own, np.arange(len(own))
        if not unknown:
            return given, np.array([self.mapping[name] for name in own])
        if all(map(is_number, own)) and (found is None or len(unknown) == len(own)):
            labels = np.array(list(map(int, own)))
            if labels.max() >= len(given):
                raise InputError(f"{origin} has labels up to {labels.max()}, but only {len(given)} classes are named.")
            return given, labels
        if self.listed:
            raise InputError(f"data.classes does not apply, as {origin} names its own classes. Remove it.")
        lacking = some_classes(unknown)
        raise InputError(f"data.class_map lacks {lacking} of {origin}. Add a line for each, or remove them.")

    def renamed(self, found: list[str] | None, highest: int) -> list[str]:
        """The final name of each class of a held-out set. One that the user has not named keeps its own."""
        own, given = [str(label) for label in range(highest + 1)] if found is None else found, self._names()
        mapped = [name in self.mapping for name in own]
        if all(map(is_number, own)) and not (all(mapped) if found is None else any(mapped)):
            return [given[int(name)] if int(name) < len(given) else name for name in own]
        return [given[self.mapping[name]] if name in self.mapping else name for name in own]


def some_classes(names: list[str]) -> str:
    shown = ", ".join(f"'{name}'" for name in names[:5])
    return f"{console.count(len(names), 'class', 'classes')} ({shown}{', ...' if len(names) > 5 else ''})"


def review(classes: list[str], train: Ids, evaluation: Ids) -> list[str]:
    """Warnings about classes that a split lacks, or that may be one class spelt in two ways."""
    if len(classes) < 2:
        raise InputError(f"All images are of the class '{classes[0]}', and a classifier needs two or more.")
    trained, evaluated = (np.bincount(labels, minlength=len(classes)) > 0 for labels in (train, evaluation))
    spellings: dict[str, list[str]] = {}
    for name in classes:
        spellings.setdefault(name.casefold().strip(), []).append(name)
    groups = {
        "no training image for {}, whose evaluation images will count as errors": evaluated & ~trained,
        "no evaluation image for {}, which the accuracy therefore leaves out": trained & ~evaluated,
        "no image at all for {}": ~trained & ~evaluated,
    }
    found = {text: [classes[label] for label in np.flatnonzero(mask)] for text, mask in groups.items()}
    alike = [name for group in spellings.values() if len(set(group)) > 1 for name in group]
    found["{} differ only in case or spaces, and are kept apart"] = alike
    return [text.format(some_classes(names)) for text, names in found.items() if names]
