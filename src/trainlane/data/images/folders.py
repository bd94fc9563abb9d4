"""A folder for each class, with or without train, val and test folders above them."""

from pathlib import Path

import numpy as np

from trainlane import console
from trainlane.data.images.source import ImageSource, Labelled
from trainlane.data.sources.local import entries, walk
from trainlane.errors import InputError

EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif"),
    *(".tif", ".tiff", ".pgm", ".ppm"),
)
_TRAIN = ("train", "training")
_EVAL = ("val", "valid", "validation", "eval", "test", "testing")  # in order of preference


def detect(folder: Path) -> bool:
    return any(path.is_dir() for path in entries(folder))


def _classes(folder: Path, ignored: list[str]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for path in entries(folder):
        if not path.is_dir():
            if path.name.lower().endswith(EXTENSIONS):
                ignored.append(str(path))
            continue
        for file in walk(str(path)):
            (found.setdefault(path.name, []) if file.lower().endswith(EXTENSIONS) else ignored).append(file)
    return found


def read(folder: Path) -> ImageSource:
    named = {path.name.lower(): path for path in entries(folder) if path.is_dir()}
    train_folder = next((named[name] for name in _TRAIN if name in named), folder)
    others = [path for name, path in named.items() if name not in _TRAIN + _EVAL]
    if train_folder != folder and others and not detect(train_folder):
        train_folder = folder  # a class of trains, beside those of cars and ships
    ignored: list[str] = []
    warnings = []
    train = _classes(train_folder, ignored)
    if len(train) < 2:
        raise InputError(
            f"{train_folder} has {console.count(len(train), 'folder')} of images, and a classifier needs two "
            "or more. Lay the images out as CLASS/x.jpg, or as train/CLASS/x.jpg and val/CLASS/y.jpg."
        )
    held_out: dict[str, list[str]] = {}
    for path in (named[name] for name in _EVAL if name in named and train_folder != folder):
        unlabelled: list[str] = []
        if held_out := _classes(path, unlabelled):
            ignored += unlabelled
            if unknown := sorted(held_out.keys() - train.keys()):
                raise InputError(f"{path} has classes with no training images: {', '.join(unknown[:10])}.")
            break
        warnings.append(f"{path} has no class folders with images, so it is not used for evaluation")
    if ignored:
        count = console.count(len(ignored), "file")
        warnings.append(f"left out {count} without a class or an image's extension, such as {ignored[0]}")
    classes = sorted(train)

    def labelled(files: dict[str, list[str]]) -> Labelled:
        groups = [files.get(name, []) for name in classes]
        labels = np.repeat(np.arange(len(classes)), [len(group) for group in groups])
        return Labelled([file for group in groups for file in group], labels)

    return ImageSource(labelled(train), labelled(held_out) if held_out else None, classes, warnings)
