"""The SHA-256 of each file of a model, taken when it is exported and checked whenever it is used."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from trainlane.workspace.files import files_in, sha256_of

CARD = "README.md"  # a published version gets its own
OF_EMPTY_FILE = hashlib.sha256().hexdigest()


def _hashed(folder: Path, names: Iterable[str], report_progress: Callable[[], None] = lambda: None) -> dict[str, str]:
    def hashed(name: str) -> tuple[str, str]:
        digest = sha256_of(folder / name)
        report_progress()
        return name, digest

    with ThreadPoolExecutor(8) as pool:
        return dict(pool.map(hashed, names))


def _followed(folder: Path) -> Iterator[str]:
    """A script may link to its files or folders, and what is published is what they hold."""
    for name in files_in(folder):
        if (path := folder / name).is_file():
            yield name
        elif path.is_dir() and not path.parent.resolve().is_relative_to(path.resolve()):
            yield from (f"{name}/{inner}" for inner in files_in(path) if (path / inner).is_file())


def of_model(folder: Path, report_progress: Callable[[], None] = lambda: None) -> dict[str, str]:
    return _hashed(folder, (name for name in _followed(folder) if name != CARD), report_progress)


def damage(folder: Path, expected: Mapping[str, str]) -> str:
    """What is wrong with the first of these files that is not as it was. Empty when all are."""
    if missing := next((name for name in expected if not (folder / name).is_file()), None):
        return f"{folder / missing} is missing"
    found = _hashed(folder, expected)
    changed = (name for name, digest in expected.items() if found[name] != digest)
    return next((f"{folder / name} has changed, and fails its checksum" for name in changed), "")
