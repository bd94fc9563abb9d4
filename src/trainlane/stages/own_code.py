"""A user's script, task or metrics: found and checked in planning, and copied into the run's folder for the nodes."""

import contextlib
import importlib.util
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from trainlane import console
from trainlane.data.sources import local_path
from trainlane.data.sources.local import entries, walk
from trainlane.errors import InputError
from trainlane.settings import Settings
from trainlane.workspace import RunFolder, Workspace, script_variables
from trainlane.workspace.files import sha256_of
from trainlane.workspace.records import Record

_LISTING = ".copied.json"
_MAX_FILES = 10_000
_MAX_BYTES = 200 * 10**6
_IN_THE_PVC = "In a pipeline on a cluster, the code must lie in the workspace's PVC or in the image."


class _Copied(Record):
    """Which files of the folder are ours. It is also the script's working folder."""

    files: dict[str, str]  # with their SHA-256


def locate(settings: Settings, workspace: Workspace, folders: Sequence[Path]) -> Settings:
    """Settle `train.code`, and name the script relative to it. Installed code leaves it empty."""
    train = settings.train
    if not settings.has_own_code and not settings.eval.functions:
        return settings
    script_variables.check(train.script)
    try:
        root = local_path(train.code, folders) if train.code else None
    except InputError as error:
        raise InputError(f"train.code: {error} {_IN_THE_PVC}") from None
    if root and not root.is_dir():
        raise InputError(f"train.code: {root} is a file. Name the folder that holds your code.")
    script = list(train.script)
    if script and script[0] != "-m":
        if file := _find_script(settings, [root, *folders] if root else folders):
            root = root or file.parent
            if not file.is_relative_to(root):
                raise InputError(f"train.script: {file} lies outside train.code, which is {root}.")
            script[0] = str(file.relative_to(root))
    else:
        for key, name in _modules(settings):  # the nodes get one folder, so the first that is found settles it
            root = _find_module(settings, key, name, [root] if root else folders) or root
    if root is None:
        if train.files:
            raise InputError("train.files are looked for in train.code, which is not set. Name that folder.")
        return settings
    settings = settings.replace(train={"code": workspace.portable(root), "script": script})
    _files(settings, workspace)
    return settings


def _find_script(settings: Settings, folders: Sequence[Path]) -> Path | None:
    name = settings.train.script[0]
    if re.fullmatch(r"torchrun|python[\d.]*|(ba)?sh|-.*", name):
        raise InputError(f"train.script starts with '{name}'. Give only the Python file and its own arguments.")
    try:
        file = local_path(name, folders)
    except InputError as error:
        if name.startswith("/") and settings.cluster.has_own_files:
            return None
        raise InputError(f"train.script: {error} {_IN_THE_PVC}") from None
    if not file.is_file() or file.suffix in (".sh", ".ipynb"):
        raise InputError(f"train.script: {file} is not a Python file. Name the file that torchrun would start.")
    _check_syntax(file)
    return file


def _modules(settings: Settings) -> list[tuple[str, str]]:
    """What the nodes will import, each with the setting that names it."""
    if script := settings.train.script:
        return [("train.script", "".join(script[1:2]))]
    return [("eval.metrics", name) for name in settings.eval.functions] or [("task", settings.task)]


def _find_module(settings: Settings, key: str, name: str, folders: Sequence[Path]) -> Path | None:
    """The folder from which the module can be imported."""
    script = settings.train.script
    module, _, attribute = name.partition(":")
    if not re.fullmatch(r"\w+(\.\w+)*", module):
        raise InputError("train.script: -m should be followed by a module's name, such as my_package.train.")
    package, stem = module.partition(".")[0], module.replace(".", "/")
    for folder in folders if package != "trainlane" else ():
        for file in (folder / f"{stem}.py", folder / stem / ("__main__.py" if script else "__init__.py")):
            if file.is_file():
                _check_syntax(file)
                # Importing it would take seconds, and the nodes' packages.
                if attribute and not re.search(rf"\b{attribute}\b|import \*", file.read_text(errors="replace")):
                    kind = "class" if key == "task" else "function"
                    raise InputError(f"{key}: {file} has no {kind} {attribute}. Check the name.")
                return folder.resolve()
    if module.endswith(".py") or not (settings.cluster.has_own_files or importlib.util.find_spec(package)):
        places = " or ".join(map(str, dict.fromkeys(folders)))
        raise InputError(
            f"{key}: the module {module} is not installed, and there is no {stem}.py in {places}. "
            f"Name it as `import` would, and its folder in train.code. {_IN_THE_PVC}"
        )
    return None


def _check_syntax(file: Path) -> None:
    try:
        compile(file.read_bytes(), file, "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        line = f", line {number}" if (number := getattr(error, "lineno", None)) else ""
        raise InputError(f"{file}{line} is not valid Python: {getattr(error, 'msg', error)}.") from None


def _python_files(folder: Path, workspace: Workspace, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Only folders that hold Python files are entered, since a dataset may well lie beside the code."""
    if folder.resolve() in above or (folder / "pyvenv.cfg").exists():
        return
    inside = entries(folder)
    files = [path for path in inside if path.suffix == ".py" and path.is_file()]
    yield from files
    if files or not above or (folder.name.isidentifier() and len(above) == 1 and len(inside) < 100):
        for path in inside:
            if path.is_dir() and path not in (workspace.root, workspace.root / "runs", workspace.downloads):
                with contextlib.suppress(PermissionError):
                    yield from _python_files(path, workspace, above | {folder.resolve()})


def _files(settings: Settings, workspace: Workspace) -> dict[str, Path]:
    """What the nodes get: Python files, `train.files`, and files that the script's command line names."""
    train, root = settings.train, workspace.root / settings.train.code
    words = [word.rpartition("=")[2] for word in train.script]
    named = [Path(os.path.normpath(root / word)) for word in words if not word.startswith("/")]
    chosen = [path for path in named if path.is_relative_to(root) and os.path.isfile(path)]  # noqa: PTH113 (any text)
    for name in train.files:
        path = Path(os.path.normpath(root / name))
        if not path.is_relative_to(root) or not path.exists() or workspace.root.is_relative_to(path):
            raise InputError(
                f"train.files: '{name}' should be a file or a folder in {root}, and not hold the workspace."
            )
        chosen += map(Path, walk(str(path))) if path.is_dir() else [path]
    files = {str(path.relative_to(root)): path for path in (*chosen, *_python_files(root, workspace))}
    size = sum(path.stat().st_size for path in files.values())
    if len(files) > _MAX_FILES or size > _MAX_BYTES:
        raise InputError(
            f"The code in {root} comes to {console.count(len(files), 'file')} and {console.size(size)}, too much to "
            "copy into each run. Give it a folder of its own, and name data and weights by absolute paths."
        )
    return files


def _digests(settings: Settings, workspace: Workspace) -> dict[str, str]:
    return {name: sha256_of(path) for name, path in _files(settings, workspace).items()}


def is_outdated(settings: Settings, run: RunFolder) -> bool:
    """Whether the run's copy is missing, or was made from other files."""
    if not settings.train.code:
        return False
    earlier = _Copied.peek(run.code / _LISTING)
    return earlier is None or earlier.files != _digests(settings, run.workspace)


def copied(run: RunFolder) -> dict[str, Path]:
    """The files that the run's nodes were given, by name."""
    listing = _Copied.peek(run.code / _LISTING)
    return {name: run.code / name for name in (listing.files if listing else ()) if (run.code / name).is_file()}


def copy(settings: Settings, run: RunFolder) -> None:
    earlier = _Copied.peek(run.code / _LISTING)
    for name in earlier.files if earlier else ():
        (run.code / name).unlink(missing_ok=True)
    run.code.mkdir(exist_ok=True)
    files = _files(settings, run.workspace)
    for name, path in files.items():
        (run.code / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, run.code / name)
    _Copied(files={name: sha256_of(run.code / name) for name in files}).save(run.code / _LISTING)
