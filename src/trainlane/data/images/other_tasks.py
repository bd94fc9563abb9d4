"""Knows the data of other tasks than classification, so that it is refused by its name and not misread."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from trainlane.data.sources.local import entries
from trainlane.errors import InputError

_OWN_SCRIPT = "or train on it with your own script and data.kind=files"
_SEPARATORS = (r"\s*[|;,]\s*", r"\s+")
_COCO_KEYS = re.compile(rb'"(bbox|iscrowd|segmentation)"\s*:')
_PEEK = 1 << 16


def multi_label(finding: str) -> InputError:
    return InputError(
        f"{finding}, so this is multi-label data, and a classifier learns one class for each image. "
        f"Give each image one label, {_OWN_SCRIPT}."
    )


def detection(finding: str) -> InputError:
    return InputError(
        f"{finding}, so this is data for object detection or segmentation, and a classifier learns one class for "
        f"each whole image. Give each image one label, {_OWN_SCRIPT}."
    )


def _tagged(classes: Sequence[str], separator: str, *, is_expected: bool) -> str | None:
    """A name that is plainly a list of tags. Names like 'Tomato early blight' share words, but in fixed places."""
    parts = {name: re.split(separator, name.strip()) for name in classes}
    several = {name: words for name, words in parts.items() if len(words) > 1}
    if not several or is_expected:
        return next(iter(several), None)
    uses = Counter(word for words in parts.values() for word in set(words))
    mixed = {name: words for name, words in several.items() if all(uses[w] > 1 or w.isdigit() for w in words)}
    if 2 * len(mixed) < len(several):
        return None
    alone = {words[0] for words in parts.values() if len(words) == 1}
    last = {words[-1] for words in mixed.values()}
    sets = {frozenset(words) for words in parts.values()}
    lengths_vary = len({len(words) for words in parts.values()}) > 2
    for name, words in mixed.items():
        extends_another = lengths_vary and any(frozenset(words) - {word} in sets for word in words)
        if alone.issuperset(words) or words[0] in last or extends_another or all(map(str.isdigit, words)):
            return name
    return None


def refuse_tags(classes: Sequence[str], origin: Path, *, is_expected: bool = False) -> None:
    """Refuse classes that are combinations of tags. `is_expected` says that their column is named for tags."""
    lists = (name for name in classes if re.fullmatch(r"\[.+,.+\]", name))
    joined = (_tagged(classes, separator, is_expected=is_expected) for separator in _SEPARATORS)
    if name := next(lists, None) or next(filter(None, joined), None):
        raise InputError(
            f"The label '{name}' of {origin} may be several tags, or the name of one class.",
            "  If tags: this is multi-label data, and a classifier learns one class for each image. "
            f"Give each image one label, {_OWN_SCRIPT}.",
            "  If one class: list the classes in a file of 'class_name label_id' lines, and name it in data.class_map.",
        )


def is_coco(path: Path) -> bool:
    """Judged by its two ends, as such a file may have hundreds of megabytes."""
    with path.open("rb") as file:
        start = file.read(_PEEK)
        file.seek(max(path.stat().st_size - 16 * _PEEK, 0))
        text = start + file.read()
    return b'"images"' in start and b'"category_id"' in text and bool(_COCO_KEYS.search(text))


def _first_files(folder: Path, depth: int) -> Iterator[Path]:
    inside = entries(folder)
    yield from [path for path in inside if path.suffix.lower() in (".json", ".xml", ".txt") and path.is_file()][:5]
    for path in [path for path in inside[:1000] if path.is_dir()][:10] if depth else []:
        yield from _first_files(path, depth - 1)


def annotations_in(folder: Path) -> str:
    """Words for the first file of boxes or outlines near the top of a folder. Empty if there is none."""
    for path in _first_files(folder, 2):
        with path.open("rb") as file:
            start = file.read(_PEEK)
        kinds = {
            "COCO": path.suffix.lower() == ".json" and is_coco(path),
            "Pascal VOC": b"<bndbox>" in start,
            "YOLO": re.match(rb"\d+( [01]\.\d+){4}", start),
        }
        if kind := next((name for name, found in kinds.items() if found), None):
            return f"{path} has {kind} annotations"
    return ""
