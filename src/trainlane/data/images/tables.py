"""Images whose labels are in files: one table for all, one for each split, or tables beside class folders."""

import functools
import itertools
import os
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from trainlane import console
from trainlane.data.images import columns, folders, label_files, other_tasks, splits, table_search
from trainlane.data.images.label_files import Entry, LabelFile
from trainlane.data.images.source import ImageSource, class_name, in_order, is_image, labelled, named, optional_test
from trainlane.data.sources.local import walk
from trainlane.errors import InputError
from trainlane.settings.sections.data import Data

Labels = dict[str, str]  # each image's class

_PROBED_ROWS = 1000


class _Finder:
    """Tables name an image by its path from the table, or only by the path's end, even without the extension."""

    def __init__(self, root: Path) -> None:
        self._root = root

    @functools.cached_property
    def files(self) -> list[str]:
        return [file for file in walk(str(self._root), dead_links=True) if is_image(file)]

    @functools.cached_property
    def _by_name(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for file in self.files:
            name = unicodedata.normalize("NFC", file.rpartition("/")[2])
            for key in (name, name.rpartition(".")[0]):
                found.setdefault(key, []).append(file)
        return found

    def __call__(self, entry: Entry, table: Path) -> str:
        direct = os.path.join(table.parent, entry.image)  # noqa: PTH118 (a Path for each of millions is slow)
        if os.path.isfile(direct):  # noqa: PTH113
            return os.path.normpath(direct) if "../" not in entry.image else os.path.realpath(direct)
        name = unicodedata.normalize("NFC", entry.image.replace("\\", "/").removeprefix("./"))
        found = [
            file
            for file in self._by_name.get(name.rpartition("/")[2], [])
            if "/" not in name or f"/{name}" in unicodedata.normalize("NFC", file)
        ]
        if len(found) > 1:
            found = [file for file in found if file.startswith(f"{table.parent}/")] or found
        if len(found) > 1 and (role := splits.role(entry.split or table.name)):
            inside = len(str(self._root))
            found = [file for file in found if splits.role(file[inside:].rpartition("/")[0]) == role] or found
        if len(found) > 1:
            raise InputError(f"{entry.where}: '{entry.image}' may be {found[0]} or {found[1]}. Give its whole path.")
        return found[0] if found else direct  # which will be reported among the unreadable


def same_classes(listed: Labels, known: Labels) -> bool:
    """Whether each listed image is known, with the same class or with a number that stands for it."""
    pairs = {(label, known.get(file)) for file, label in listed.items()}
    if all(label == name for label, name in pairs):
        return True
    labels, names = (set(side) for side in zip(*pairs, strict=True))
    return None not in names and len(labels) == len(names) == len(pairs) and all(map(str.isdigit, labels))


class Tables:
    """The label files of one folder, or one such file."""

    def __init__(self, place: Path, data: Data) -> None:
        self.place, self._data = place, data
        self._root = place if place.is_dir() else place.parent
        self.find = _Finder(self._root)

    @functools.cached_property
    def _offered(self) -> list[list[LabelFile]]:
        levels = list(table_search.levels(self.place))
        if not self.place.is_dir() and self._data.format == "csv":  # whatever its name
            levels = [[self.place]]
        return [[LabelFile(path, self._data) for path in level] for level in levels]

    @property
    def offered(self) -> list[LabelFile]:
        return list(itertools.chain.from_iterable(self._offered))

    def names_images(self, table: LabelFile, *, labelled: bool) -> bool:
        """A table of other things, such as the classes, may have the same columns. So a row must name an image."""
        is_csv = table.kind == label_files.CSV
        rows = itertools.islice(table.images(labelled=labelled), None if is_csv and labelled else _PROBED_ROWS)
        try:
            return any(is_image(entry.image) or is_image(self.find(entry, table.path)) for entry in rows)
        except InputError:
            is_meant = table.path == self.place or (
                table.kind != label_files.LIST and label_files.is_named_for_labels(table.path)
            )
            if labelled and (is_meant or (is_csv and table in next(filter(None, self._offered)))):
                raise
            return False  # any JSON or text may lie beside the images

    @functools.cached_property
    def labelling(self) -> list[LabelFile]:
        """Those that label images. One nearer the top outranks the others of its split."""
        found: list[LabelFile] = []
        for level in self._offered:
            taken = {self._role(table) for table in found}
            if "" not in taken:
                wanted = (table for table in level if self._role(table) not in taken)
                found += [table for table in wanted if self.names_images(table, labelled=True)]
        return found

    def _role(self, table: LabelFile) -> str:
        """By its name, or else by its folder's."""
        return next(filter(None, map(splits.role, reversed(table.path.relative_to(self._root).parts))), "")

    def _read_table(self, table: LabelFile, role: str, groups: dict[str, Labels]) -> None:
        """Add each image with its label to its split."""
        for entry in table.entries():
            split = _split_of(entry) if entry.split is not None and role in ("", splits.TRAIN) else role
            if not entry.label and split == "test":
                continue  # competitions keep these labels to themselves
            if not entry.image or not entry.label:
                lacks = "label" if entry.image else "image"
                raise InputError(f"{entry.where} lacks its {lacks}. Fix or remove the row.")
            label = class_name(entry.label)
            if (earlier := groups.setdefault(split, {}).setdefault(self.find(entry, table.path), label)) != label:
                finding = f"{entry.where} labels {entry.image} '{label}', but an earlier row '{earlier}'"
                if table.has_boxes:
                    raise other_tasks.detection(f"{finding}, each with a box")
                raise InputError(
                    f"{finding}. Give it one label. If the table is multi-label on purpose, it needs your own script, "
                    "as a classifier learns one class for each image."
                )

    def _one_of(self, tables: list[LabelFile]) -> list[LabelFile]:
        """Of the tables for one split, the one to read, or one for each folder that has its own."""
        best = min(tables, key=lambda table: label_files.KINDS.index(table.kind))
        are_apart = len({table.path.parent for table in tables}) == len(tables)
        if are_apart and all(table.path.name in table_search.METADATA for table in tables):
            return tables
        for other in (table for table in tables if table is not best):
            if other.kind == best.kind or not same_classes(self._labels(other), self._labels(best)):
                raise InputError(
                    f"{best.path} and {other.path.name} both label images. Point data.source at one of them."
                )
        return [best]

    def _labels(self, table: LabelFile) -> Labels:
        groups: dict[str, Labels] = {}
        self._read_table(table, "test", groups)
        return groups.get("test", {})

    def _chosen(self, *, scoring: bool) -> dict[str, list[LabelFile]]:
        """The tables for training, under "" where they are not named for it, and those for evaluation."""
        roles: dict[str, list[LabelFile]] = {}
        for table in self.labelling:
            roles.setdefault(self._role(table), []).append(table)
        wanted = (next(filter(roles.get, names), None) for names in ((splits.TRAIN, ""), splits.HELD_OUT))
        chosen = {role: roles[role] for role in wanted if role is not None}
        is_held_out = len(self.labelling) > 1 and roles.keys() <= set(splits.HELD_OUT)
        if is_held_out and not scoring and not self._by_folders([splits.TRAIN]):
            first = self.labelling[0].path.name
            raise InputError(f"{self._root} has only evaluation files, such as {first}. Add those for training.")
        return {
            role: self._one_of(tables) if role in (splits.TRAIN, "") or len({t.kind for t in tables}) > 1 else tables
            for role, tables in chosen.items()
        }

    def _by_folders(self, roles: Sequence[str]) -> Labels:
        return folders.of_split(self._root, roles) if self.place.is_dir() else {}

    def _by_place(self, images: Labels, *, scoring: bool) -> dict[str, Labels]:
        """A table without splits may list images that lie in the folders of splits."""
        groups: dict[str, Labels] = {}
        role_of, inside = functools.cache(splits.role), len(str(self._root)) + 1
        for file, label in images.items():
            parts = file[inside:].split("/")[:-1][:2] if file.startswith(f"{self._root}/") else []
            groups.setdefault(next((role_of(part) for part in parts if part != label and role_of(part)), ""), {})[
                file
            ] = label
        is_split = "" not in groups and len(groups) > 1 and splits.TRAIN in groups
        is_held_out = groups.keys() <= set(splits.HELD_OUT) and (scoring or self._by_folders([splits.TRAIN]))
        return groups if is_split or is_held_out else {}

    def _test(self, groups: dict[str, Labels], used: list[LabelFile]) -> Labels:
        """Beside a validation split. Its tables are added to `used`."""
        if groups.get("test"):
            return groups["test"]
        tables = [table for table in self.labelling if self._role(table) == "test"]
        labels = {file: label for table in tables for file, label in self._labels(table).items()}
        used += tables
        return labels or self._by_folders(["test"])

    def read(self, *, scoring: bool = False) -> ImageSource:
        if not self.labelling:
            raise self.no_labels()
        chosen, groups = self._chosen(scoring=scoring), dict[str, Labels]()
        used = [table for tables in chosen.values() for table in tables]
        for role, tables in chosen.items():
            is_alone = len(chosen) == 1 and role in splits.HELD_OUT and not self._by_folders([splits.TRAIN])
            for table in tables:
                self._read_table(table, splits.TRAIN if is_alone and not scoring else role, groups)
        is_plain = (
            all(table.is_plain for table in used) and len({table.path.parent == self._root for table in used}) == 1
        )
        if groups.keys() == {""} and (placed := self._by_place(groups[""], scoring=scoring)):
            groups, is_plain = placed, False
        train, held_out = groups.get(splits.TRAIN) or groups.get("", {}), groups.get("val") or groups.get("test", {})
        notes = [f"labels from {', '.join(str(table.path.relative_to(self._root)) for table in used[:10])}"]
        warnings, has_val, has_class_folders = list[str](), bool(groups.get("val")), not train
        if not train:
            train = self._by_folders([splits.TRAIN])
        if not train and not (scoring and held_out):
            raise InputError(
                f"{used[0].path} has no row of the split 'train'. Add some, or rename the column of splits."
            )
        if train and has_class_folders:
            held_out, is_plain = _renamed(held_out, train, used[0].path), False
            notes = [f"the training classes are folders, with evaluation {notes[0]}"]
        elif not held_out:
            found = self._by_folders(splits.HELD_OUT)
            if found.keys().isdisjoint(train) and not set(found.values()).isdisjoint(train.values()):
                held_out, is_plain, has_val = found, False, bool(self._by_folders(["val"]))
                notes = [f"the evaluation classes are folders, with training {notes[0]}"]
        test: Labels = {}
        with optional_test(warnings):
            found = self._test(groups, used) if has_val else {}
            found = _renamed(found, train, used[-1].path) if train and has_class_folders else found
            test = {file: label for file, label in found.items() if file not in train and file not in held_out}
        listed = (train, held_out, test, *groups.values())
        if scoring:
            train, held_out = held_out or train, {}
        names = {*train.values(), *held_out.values()}
        classes = used[0].classes if names <= set(used[0].classes) else in_order(names)
        if unused := [table.path.name for table in self.offered if table not in used]:
            notes.append(f"not used: {', '.join(unused[:10])}")
        files = self.find.files if self.place.is_dir() else []
        if unlisted := [file for file in files if all(file not in group for group in listed)]:
            warnings.append(f"left out {console.count(len(unlisted), 'image')} without a label, such as {unlisted[0]}")
        warnings += _remarks(used[0], train, names)
        training, evaluation = (labelled(list(part), part.values(), classes) for part in (train, held_out))
        has_tags = bool(used[0].layout and columns.find([used[0].layout.label or ""], columns.TAGS))
        return ImageSource(
            training,
            evaluation if held_out else None,
            classes,
            warnings,
            notes,
            is_plain,
            has_tags,
            test=named(list(test), list(test.values())),
            eval_is_test=bool(held_out) and not has_val,
        )

    def no_labels(self) -> InputError:
        for table in self.offered:
            if table.kind == label_files.JSON and other_tasks.is_coco(table.path):
                return other_tasks.detection(f"{table.path} has COCO annotations")
            if self.names_images(table, labelled=False):
                names = list(next(table.rows()).fields)
                if boxes := columns.find(names, columns.BOXES):
                    return other_tasks.detection(f"{table.path} has boxes under '{boxes}', and no label for the image")
                if table.layout and table.layout.label:
                    return InputError(f"{table.path} lists images, but no row has its {table.layout.label}. Add those.")
                return InputError(
                    f"{table.path} lists images, but with no label in a column that is known for it. It has "
                    f"{', '.join(names[:20])}: name yours in data.image_field and data.label_field."
                    + (" If they are one-hot, keep only columns that have 0 or 1 in every row." if names[2:] else "")
                )
        return InputError(
            f"{self.place} has no rows with an image and its label. Name the columns path and label, or name yours in "
            "data.image_field and data.label_field. Paths are relative to the table."
        )


def _split_of(entry: Entry) -> str:
    if role := splits.role(entry.split or ""):
        return role
    raise InputError(f"{entry.where}: the split is '{entry.split}'. Write train, val or test, or rename the column.")


def _renamed(held_out: Labels, train: Labels, table: Path) -> Labels:
    """With the training folders' names, so that 7 is the class of the folder 00007."""
    classes = set(train.values())
    padded = {name.lstrip("0") or "0": name for name in classes if name.isdigit()}
    renamed = {file: label if label in classes else padded.get(label, label) for file, label in held_out.items()}
    if renamed and classes.isdisjoint(renamed.values()):
        raise InputError(
            f"{table} has labels such as '{next(iter(renamed.values()))}', and the training folders have names such as "
            f"'{min(classes)}'. Write the folders' names in it, or list the training images with such labels too."
        )
    return renamed


def _remarks(table: LabelFile, train: Labels, classes: set[str]) -> Iterator[str]:
    if table.has_boxes:
        yield f"{table.path} has boxes, as for object detection. Only their class is used, for the whole image"
    moved = [file for file, label in train.items() if label != file.rsplit("/", 2)[-2] in classes]
    if moved and not train[moved[0]].isdigit():
        yield (
            f"{console.count(len(moved), 'image')} in one class's folder got another class from the table, such as "
            f"{moved[0]}; data.format=folders goes by the folders"
        )
