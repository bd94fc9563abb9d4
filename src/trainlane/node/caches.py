"""Gives libraries somewhere to keep their caches, whatever the UID and however read-only the image."""

import contextlib
import os
import pwd
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from trainlane.settings import Settings
from trainlane.workspace import RunFolder
from trainlane.workspace.files import staged

# Hugging Face and torch follow the first.
_UNDER_HOME = ("XDG_CACHE_HOME", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
# SQLite files, which jobs that share a home corrupt for one another.
_MIOPEN = ("MIOPEN_USER_DB_PATH", "MIOPEN_CUSTOM_CACHE_DIR")
# Their files appear by renaming, so an attempt that is killed leaves none half written.
_COMPILERS = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


def _is_writable(folder: Path) -> bool:
    existing = next(path for path in (folder, *folder.absolute().parents) if os.access(path, os.F_OK))
    return existing.is_dir() and os.access(existing, os.W_OK)


def kept_for(run: RunFolder, node: int, settings: Settings, *, has_gpus: bool) -> Path | None:
    """Where a node's compiled kernels outlast its pod, and go with the run. No two nodes share a folder."""
    return run.history.with_name("caches") / f"node-{node}" if has_gpus or settings.train.compile is True else None


def _runs_programs(folder: Path) -> bool:
    """The compilers load libraries from their caches, which a volume that is mounted `noexec` forbids."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return _is_writable(folder) and not os.statvfs(folder).f_flag & getattr(os, "ST_NOEXEC", 0)
    except OSError:
        return False


@contextlib.contextmanager
def _copied(kept: Path, local: Path) -> Iterator[None]:
    """SQLite is not safe on a network file system, so its files travel while no rank has them open."""
    try:
        shutil.copytree(kept, local, dirs_exist_ok=True, copy_function=shutil.copyfile)
    except OSError:  # there is none yet, and a part of one would be worse than none
        shutil.rmtree(local, ignore_errors=True)
    try:
        yield
    finally:
        with contextlib.suppress(OSError), staged(kept, is_obsolete=lambda _: True) as folder:
            shutil.copytree(local, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)


@contextlib.contextmanager
def provided(environment: Mapping[str, str], *, is_amd: bool, kept: Path | None = None) -> Iterator[dict[str, str]]:
    """Yields the environment variables to add. What is not in `kept` is this job's alone, and goes with it."""
    has_home = bool(environment.get("HOME")) and _is_writable(Path(environment["HOME"], ".cache"))
    wanted = [*(() if has_home else _UNDER_HOME), *(_MIOPEN if is_amd else ())]
    variables = {}
    try:
        pwd.getpwuid(os.getuid())
    except KeyError:  # torch names its compiler's cache after the user
        variables["USER"] = environment.get("USER") or f"uid{os.getuid()}"
    if kept and _runs_programs(kept):
        variables |= {name: str(kept / name.lower()) for name in _COMPILERS if not environment.get(name)}
    with contextlib.ExitStack() as stack:
        if missing := [name for name in wanted if not environment.get(name) and name not in variables]:
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="trainlane-", ignore_cleanup_errors=True))
            variables |= {name: f"{scratch}/{name.lower()}" for name in missing}
        for name in _MIOPEN:
            if kept and name in variables:
                stack.enter_context(_copied(kept / name.lower(), Path(variables[name])))
        for name in wanted:
            with contextlib.suppress(OSError):  # the user's own may be read-only on purpose
                Path(variables.get(name) or environment[name]).mkdir(parents=True, exist_ok=True)
        yield variables
