"""Which files of a source hold data, in what format, and for which split."""

import re
from dataclasses import dataclass
from pathlib import Path

from trainlane.data.io.streams import encoding_of, first_bytes
from trainlane.data.sources.local import unwrap, walk
from trainlane.data.splits import Parts, parts
from trainlane.data.text.rows import FORMATS
from trainlane.errors import InputError

_EXTENSIONS = {extension: name for name, known in FORMATS.items() for extension in known.extensions}
_COMPRESSED = re.compile(r"\.(gz|gzip|bz2|xz|zst|zstd)$")
_NOT_DATA = re.compile(
    r"(readme|licen[sc]e|copying|notice|changelog|citation|sha256sums)([-_]\w+)?(\.(md|txt|rst|cff))?"
    r"|(dataset_infos?|dataset_dict|state)\.json|cache-\w+\.arrow"
)
_SPLIT = re.compile(
    r"(?<![a-z])(?:(?P<train>train(ing)?)|(?P<val>val(id(ation)?)?|eval(uation)?|dev)|(?P<test>test(s|ing)?))"
    r"(?:set|data)?(?![a-z])"
)


@dataclass(frozen=True)
class Layout(Parts):
    formats: dict[Path, str]  # but for the test files, which need not be readable
    unused: list[str]  # relative to the source


def extension(path: Path) -> str:
    return Path(_COMPRESSED.sub("", path.name.lower())).suffix


def format_of(path: Path, wanted: str, encoding: str) -> str:
    if wanted != "auto":
        return wanted
    start = first_bytes(path)
    text = start.decode(encoding_of(start, encoding), "ignore")
    named = _EXTENSIONS.get(extension(path), "")
    if text.startswith("version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the data. Run 'git lfs pull'.")
    if start.startswith(b"PAR1"):
        return "parquet"
    if start.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        return "arrow"
    if not named.startswith("json") and re.match(r'\s*(\[\s*)?\{\s*"[^"]*"\s*:', text):
        return "jsonl"
    if not named:
        raise InputError(f"The format of {path} is not known. Set data.format to one of {', '.join(FORMATS)}.")
    return named


def _family(format_name: str) -> str:
    return "json" if format_name == "jsonl" else format_name


def _data_files(folder: Path, files: list[Path], wanted: str) -> list[Path]:
    kinds = {path: _family(_EXTENSIONS.get(extension(path), "")) for path in files}
    known = [path for path in files if kinds[path]]
    if wanted != "auto":
        chosen = [path for path in files if kinds[path] == _family(wanted)] or known or files
    else:  # text beside tables is notes, unless it is named as a split
        chosen = [path for path in known if kinds[path] != "text" or _SPLIT.match(path.name.lower())]
        chosen = chosen if any(kinds[path] != "text" for path in chosen) else known or files[: len(files) == 1]
    if not chosen:
        if any(path.name == "workbook.xml" or path.suffix.lower() in (".xlsx", ".xls") for path in files):
            raise InputError("The source is an Excel workbook, which is not read. Save its sheet as 'CSV UTF-8'.")
        holds = ", ".join(path.name for path in files[:5]) or "no data file"
        raise InputError(
            f"{folder} has no file in a known format ({', '.join(FORMATS)}). It holds {holds}. "
            "Check data.source, or set data.format."
        )
    return chosen


def _split_of(relative: Path, *, anywhere: bool) -> str:
    find = _SPLIT.search if anywhere else _SPLIT.match
    return next((str(found.lastgroup) for part in relative.parts if (found := find(part.lower()))), "")


def is_named_as_split(path: Path) -> bool:
    return bool(_SPLIT.search(path.name.lower()))


def _refuse_copies(folder: Path, train: list[Path]) -> None:
    """Training on one split in two formats, or on all of a hub dataset's configurations, is seldom meant."""
    seen: dict[tuple[Path, str], Path] = {}
    for path in train:
        stem = Path(_COMPRESSED.sub("", path.name)).stem
        if (other := seen.setdefault((path.parent, stem), path)) != path:
            raise InputError(f"{other} and {path.name} look like the same data twice. Remove one, or set data.format.")
    places = sorted({path.parent.relative_to(folder) for path in train if _SPLIT.match(path.name.lower())})
    if len(places) > 1 and not any(_split_of(place, anywhere=True) for place in places):
        raise InputError(
            f"{folder} has training files in several folders ({', '.join(map(str, places[:5]))}). "
            "Point data.source at one of them."
        )


def find(source: Path, wanted: str, encoding: str = "", *, scoring: bool = False) -> Layout:
    if not source.is_dir():
        return Layout(
            [source], [], [], eval_is_test=False, formats={source: format_of(source, wanted, encoding)}, unused=[]
        )
    folder = unwrap(source)
    files = [path for path in map(Path, walk(str(folder))) if not _NOT_DATA.fullmatch(path.name.lower())]
    data = _data_files(folder, files, wanted)
    # Beside wiki.train.txt, wiki.test.txt is a split. Among other documents, blood_test.txt is not.
    named = any(_split_of(path.relative_to(folder), anywhere=True) == "train" for path in data)
    splits: dict[str, list[Path]] = {"train": [], "val": [], "test": [], "": []}
    for path in data:
        splits[_split_of(path.relative_to(folder), anywhere=named)].append(path)
    used = parts(splits if len(data) > 1 else {"train": data}, scoring=scoring)
    if not used.train:
        raise InputError(f"{folder} has only evaluation files. Add a train file, or point data.source at one file.")
    _refuse_copies(folder, used.train)
    formats = {path: format_of(path, wanted, encoding) for path in used.train + used.eval}
    taken = {*formats, *used.test}
    unused = [str(path.relative_to(source)) for path in files if path not in taken]
    return Layout(used.train, used.eval, used.test, used.eval_is_test, formats, unused)
