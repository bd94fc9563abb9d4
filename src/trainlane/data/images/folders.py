"""A folder for each class, with or without train, val and test folders above them."""

import itertools
from collections.abc import Iterable
from pathlib import Path

from trainlane import console
from trainlane.data.images import other_tasks, splits
from trainlane.data.images.source import ImageSource, Labelled, Named, class_name, is_image, labelled, optional_test
from trainlane.data.sources.local import entries, walk
from trainlane.data.splits import Parts, parts
from trainlane.errors import InputError

Classes = dict[str, list[str]]


def subfolders(folder: Path) -> list[Path]:
    return [path for path in entries(folder) if path.is_dir()]


def _classes(folder: Path, ignored: list[str]) -> Classes:
    found: Classes = {}
    for path in entries(folder):
        if path.is_dir():
            for file in walk(str(path), dead_links=True):
                (found.setdefault(class_name(path.name), []) if is_image(file) else ignored).append(file)
        elif path.is_symlink() and not path.exists() and not path.suffix:
            raise InputError(f"{path} is a link to nothing. Fix or remove it.")
        elif is_image(path.name):
            ignored.append(str(path))
    return found


def _inside(split: Path) -> Path:
    """Archives that were unpacked one by one leave train/train/CLASS, and some sets have train/images/CLASS."""
    inner = subfolders(split)
    wraps = len(inner) == 1 and (splits.role(inner[0].name) or inner[0].name.lower() in ("images", "data"))
    return inner[0] if wraps and subfolders(inner[0]) else split


def _has_images(folders: Iterable[Path]) -> bool:
    return any(is_image(file) for path in folders for file in walk(str(path), dead_links=True))


def _split_folders(folder: Path, *, scoring: bool) -> dict[str, list[Path]]:
    """The folders by their role. There are none where the names are those of classes, as with trains and ships."""
    named: dict[str, list[Path]] = {}
    for path in subfolders(folder):
        named.setdefault(splits.role(path.name), []).append(path)
    training = named.get(splits.TRAIN, [])
    others = named.get("", [])
    if scoring and not training and not _has_images(others):
        return named
    if training and (not others or all(len(subfolders(_inside(path))) > 1 for path in training)):
        if len(training) > 1:
            raise InputError(f"{training[0]} and {training[1].name} are both named for training. Keep one there.")
        beside = (file for path in others for file in walk(str(path), dead_links=True) if is_image(file))
        if named.keys().isdisjoint(splits.HELD_OUT) and (image := next(beside, None)):
            raise InputError(
                f"{training[0]} may be the training split, or a class beside that of {image}. If it is the split, "
                f"point data.source at it. If it is a class, move all the classes to a new folder named train."
            )
        return named
    classes = {path.name for path in others}
    for path in itertools.chain(*(named.get(name, []) for name in splits.HELD_OUT)):
        if classes & {inner.name for inner in subfolders(path)}:
            raise InputError(f"{path} looks like a split, but lies among the classes. Move those to {folder}/train.")
    return {}


def of_split(folder: Path, roles: Iterable[str]) -> dict[str, str]:
    """Each image's class, from the first folder in one of these roles that has class folders."""
    for role in roles:
        for path in subfolders(folder):
            if splits.role(path.name) == role and len(found := _classes(_inside(path), [])) > 1:
                return {file: name for name in sorted(found) for file in found[name]}
    return {}


def _no_classes(folder: Path, train_folder: Path, found: Classes) -> InputError:
    if annotations := other_tasks.annotations_in(folder):
        return other_tasks.detection(annotations)
    inner = [train_folder / name for name in found if (train_folder / name).is_dir()]
    hint = (
        f" If those in {inner[0]} are the classes, point data.source at that." if inner and subfolders(inner[0]) else ""
    )
    return InputError(
        f"{train_folder} has {console.count(len(found), 'folder')} of images, and a classifier needs two or more. "
        "Lay the images out as CLASS/x.jpg, or as train/CLASS/x.jpg and val/CLASS/y.jpg, or list them in a "
        f"CSV file with the columns path and label.{hint}"
    )


def _labelled(files: Classes, classes: list[str]) -> Labelled:
    names = sorted(files)
    images = [file for name in names for file in files[name]]
    return labelled(images, (name for name in names for _ in files[name]), classes)


def parts_of(folder: Path, *, scoring: bool) -> Parts:
    """At most one folder for each use. A held-out one must have images of a training class."""
    named = _split_folders(folder, scoring=scoring)
    train = named.get(splits.TRAIN, [folder])
    classes = {class_name(path.name) for path in subfolders(_inside(train[0]))} if named else set()

    def is_usable(split: Path) -> bool:
        return _has_images(path for path in subfolders(_inside(split)) if scoring or class_name(path.name) in classes)

    usable = {role: list(filter(is_usable, named.get(role, [])))[:1] for role in splits.HELD_OUT}
    return parts({splits.TRAIN: train, **usable}, scoring=scoring)


def training_folder(folder: Path, *, scoring: bool) -> Path:
    (path,) = parts_of(folder, scoring=scoring).train
    return folder if path == folder else _inside(path)


def read(folder: Path, *, scoring: bool = False) -> ImageSource:
    named, used = _split_folders(folder, scoring=scoring), parts_of(folder, scoring=scoring)
    train_folder = training_folder(folder, scoring=scoring)
    ignored: list[str] = []
    warnings, notes, unused = list[str](), [], list(named.get("", []))
    train = _classes(train_folder, ignored)
    if scoring and not train:
        raise InputError(f"{train_folder} has no images in class folders. Lay them out as CLASS/x.jpg.")
    if len(train) < 2 and not scoring:
        raise _no_classes(folder, train_folder, train)
    held_out, test = _classes(_inside(used.eval[0]), ignored) if used.eval else {}, None
    with optional_test(warnings):
        if used.test and (found := _classes(_inside(used.test[0]), ignored)):
            test = Named(_labelled(found, sorted(found)), sorted(found))
    is_settled = False
    for path in itertools.chain(*(named.get(name, []) for name in splits.HELD_OUT)):
        if path in (*used.train, *used.eval, *used.test):
            is_settled = True
        elif is_settled:
            unused.append(path)
        else:
            warnings.append(f"{path} has no folder of a training class, so it is not used for evaluation")
    if unused:
        notes.append(f"not used: {', '.join(path.name + '/' for path in unused[:10])}")
    if ignored:
        count = console.count(len(ignored), "file")
        warnings.append(f"left out {count} without a class or an image's extension, such as {ignored[0]}")
    classes = sorted(train.keys() | held_out.keys())  # as torchvision's ImageFolder numbers them
    training, evaluation = _labelled(train, classes), _labelled(held_out, classes) if held_out else None
    return ImageSource(training, evaluation, classes, warnings, notes, test=test, eval_is_test=used.eval_is_test)
