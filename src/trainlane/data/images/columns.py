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
TAGS = ("tags", "taglist", "attributeids")
BOXES = ("bbox", "bboxes", "box", "boxes", "objects", "xmin", "x1", "bboxx1", "xcenter", "encodedpixels")
# What tables say of an image besides its class.
_OTHER = re.compile(
    r"(unnamed\d*|index|fold|kfold|isvalid|(image|img)?(width|height|size)|channels|format|licen[sc]e|url|sha\d*|md5"
    r"|hash|date|text|captions?|prompt|description|masks?|.+filename)"
)


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def find(names: Iterable[str], usual: Iterable[str], wanted: str = "") -> str | None:
    """The column that is `wanted`, or else has a usual name, whatever its case and spacing."""
    plain = {_plain(name): name for name in reversed(list(names))}
    return next((plain[name] for name in ([_plain(wanted)] if wanted else usual) if name in plain), None)


def may_be_label(name: str) -> bool:
    return not (_plain(name) in (*SPLITS, *BOXES) or _OTHER.fullmatch(_plain(name)))
