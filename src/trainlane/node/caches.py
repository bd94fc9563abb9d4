"""Gives libraries somewhere to keep their caches, whatever the UID and however read-only the image."""

import contextlib
import os
import pwd
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

# Hugging Face and torch follow the first.
_UNDER_HOME = ("XDG_CACHE_HOME", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
# SQLite files, which jobs that share a home corrupt for one another.
_MIOPEN = ("MIOPEN_USER_DB_PATH", "MIOPEN_CUSTOM_CACHE_DIR")


def _is_writable(folder: Path) -> bool:
    existing = next(path for path in (folder, *folder.absolute().parents) if os.access(path, os.F_OK))
    return existing.is_dir() and os.access(existing, os.W_OK)


@contextlib.contextmanager
def provided(environment: Mapping[str, str], *, is_amd: bool) -> Iterator[dict[str, str]]:
    """Yields the environment variables to add. The folders are this node's and this job's alone, and go with it."""
    has_home = bool(environment.get("HOME")) and _is_writable(Path(environment["HOME"], ".cache"))
    wanted = [*(() if has_home else _UNDER_HOME), *(_MIOPEN if is_amd else ())]
    variables = {}
    try:
        pwd.getpwuid(os.getuid())
    except KeyError:  # torch names its compiler's cache after the user
        variables["USER"] = environment.get("USER") or f"uid{os.getuid()}"
    with contextlib.ExitStack() as stack:
        if missing := [name for name in wanted if not environment.get(name)]:
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="trainlane-", ignore_cleanup_errors=True))
            variables |= {name: f"{scratch}/{name.lower()}" for name in missing}
        for name in wanted:
            with contextlib.suppress(OSError):  # the user's own may be read-only on purpose
                Path(variables.get(name) or environment[name]).mkdir(parents=True, exist_ok=True)
        yield variables
