"""Images that each have their label in a file of the same name, as an unpacked WebDataset has them."""

import contextlib
import itertools
import os
from pathlib import Path

import numpy as np

from trainlane import console
from trainlane.data.images import in_place, splits
from trainlane.data.images.source import ImageSource, Labelled, Named, in_order, is_image, labelled, read_file
from trainlane.data.sources import tars
from trainlane.data.sources.local import walk
from trainlane.errors import InputError
from trainlane.settings.sections.data import Data

_PROBED = 60


def _label(image: str, data: Data) -> str | None:
    """None where the image has no such file."""
    folder, _, name = image.rpartition("/")
    stems = dict.fromkeys((name.rpartition(".")[0], name.partition(".")[0]))
    extensions = (data.label_field, "json") if data.label_field else ("cls", "json")
    for extension, stem in itertools.product(extensions, stems):
        if os.path.isfile(file := f"{folder}/{stem}.{extension}"):  # noqa: PTH113 (a Path for each of millions is slow)
            content = read_file(file)
            return in_place.label_of(tars.Sample(f"{folder}/{stem}", 0, content, {extension: (0, len(content))}), data)
    return None


def detect(place: Path, data: Data) -> bool:
    for image in filter(is_image, itertools.islice(walk(str(place), dead_links=True), _PROBED)):
        with contextlib.suppress(InputError):  # other programs keep a .json beside each image too
            if _label(image, data):
                return True
    return False


def read(place: Path, data: Data, *, scoring: bool) -> ImageSource:
    wanted = f".{data.image_field}" if data.image_field else ""
    images = [file for file in walk(str(place), dead_links=True) if is_image(file) and file.endswith(wanted)]
    labels = {file: label for file in images if (label := _label(file, data))}
    if not labels:
        raise InputError(f"{place} has no image with a label. Check data.image_field and data.label_field.")
    homes = sorted({file.rpartition("/")[0] for file in labels})
    used, unused = splits.by_role(map(Path, homes), place, scoring=scoring)

    def inside(chosen: list[Path]) -> list[str]:
        folders = set(map(str, chosen))
        return [file for file in labels if file.rpartition("/")[0] in folders]

    def split(files: list[str], classes: list[str] | None) -> Labelled:
        if classes is None:
            return Labelled(files, np.array([int(labels[file]) for file in files], np.int64))
        return labelled(files, map(labels.__getitem__, files), classes)

    train, held_out, tested = map(inside, (used.train, used.eval, used.test))
    classes, test = in_place.classes_of(in_order(labels[file] for file in train + held_out)), None
    if tested:
        own = in_place.classes_of(in_order(map(labels.__getitem__, tested)))
        test = Named(split(tested, own), own)
    missing = [file for file in images if file not in labels]
    warnings = [f"left out {console.count(len(missing), 'image')} without a label, such as {f}" for f in missing[:1]]
    notes = ["labels from the file beside each image"] + [f"not used: {path}" for path in unused[:1]]
    training, evaluation = split(train, classes), split(held_out, classes) if held_out else None
    return ImageSource(training, evaluation, classes, warnings, notes, test=test, eval_is_test=used.eval_is_test)
