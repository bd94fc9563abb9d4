"""Which column of a table holds the images, and which the labels."""

import re
from collections.abc import Iterable

# In order of preference.
IMAGES = (
    *("path", "paths", "filepath", "filepaths", "imagepath", "imgpath", "filename", "filenames", "file", "fname"),
    *("image", "images", "img", "imagename", "imagefile", "imageid", "imgid", "id"),
)
LABELS = ("label", "labels", "classname", "class", "category", "target", "classid", "labelid", "cls")
SPLITS = ("split", "set", "subset", "dataset", "partition")


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def find(names: Iterable[str], usual: Iterable[str], wanted: str = "") -> str | None:
    """The column that is `wanted`, or else has a usual name, whatever its case and spacing."""
    plain = {_plain(name): name for name in reversed(list(names))}
    return next((plain[name] for name in ([_plain(wanted)] if wanted else usual) if name in plain), None)
