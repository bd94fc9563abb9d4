"""The versions of what the ranks will load, found without importing torch."""

import contextlib
import ctypes
import importlib.metadata
import importlib.util
import platform
import re
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from trainlane import __version__

Version = tuple[int, int, int]

# In a process of its own, since RCCL brings the whole GPU runtime with it. The empty name finds a preloaded one.
_ASK = """
import ctypes, sys
for name in sys.argv[2:]:
    try:
        code = ctypes.c_int()
        getattr(ctypes.CDLL(name or None), sys.argv[1])(ctypes.byref(code))
    except (OSError, AttributeError):
        continue
    print(code.value)
    break
"""


def dotted(version: Version) -> str:
    return ".".join(map(str, version))


def _files(package: str, pattern: str) -> list[Path]:
    spec = importlib.util.find_spec(package)
    folders = spec.submodule_search_locations or [] if spec else []
    return [path for folder in folders for path in sorted(Path(folder).glob(pattern))]


def _ask(function: str, names: list[str], environment: Mapping[str, str]) -> int | None:
    """The version that the first of these libraries gives, as the ranks would load it."""
    command = [sys.executable, "-I", "-S", "-c", _ASK, function, *names]
    try:
        return int(subprocess.run(command, env=environment, capture_output=True, timeout=20, check=False).stdout)
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return None


def torch_cuda() -> str:
    """The CUDA release that torch is built for, such as 13.0. Empty for a CPU or ROCm build."""
    found = (re.search(r"(?m)^cuda\b.*= *['\"]([\d.]+)", path.read_text()) for path in _files("torch", "version.py"))
    return next((match[1] for match in found if match), "")


def driver_cuda(environment: Mapping[str, str]) -> int | None:
    """The newest major release of CUDA that the driver's library runs."""
    code = _ask("cuDriverGetVersion", ["libcuda.so.1"], environment)
    return code // 1000 if code else None


def nccl_version(environment: Mapping[str, str]) -> Version | None:
    bundled = [*_files("torch", "lib/lib[nr]ccl.so*"), *_files("nvidia", "*/lib/libnccl.so*")]
    code = _ask("ncclGetVersion", ["", *map(str, bundled), "libnccl.so.2", "librccl.so.1"], environment)
    if code is None:
        return None
    major, rest = divmod(code, 10_000 if code >= 10_000 else 1000)  # the encoding grew a digit in 2.9
    return major, *divmod(rest, 100)


def has_verbs() -> bool:
    for name in ("libibverbs.so.1", "libibverbs.so"):
        with contextlib.suppress(OSError):
            return bool(ctypes.CDLL(name))
    return False


def versions() -> dict[str, str]:
    found = {"trainlane": __version__, "python": platform.python_version()}
    for package in ("torch", "torchvision", "transformers", "peft"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def configured(environment: Mapping[str, str]) -> dict[str, str]:
    """The values in NCCL's own files. They are the user's too, and a variable of ours would silently hide them."""
    own = environment.get("NCCL_CONF_FILE") or f"{environment.get('HOME', '')}/.nccl.conf"
    values: dict[str, str] = {}
    for path in (Path("/etc/nccl.conf"), Path(own)):
        with contextlib.suppress(OSError):
            pairs = (line.partition("=") for line in path.read_text(errors="replace").splitlines())
            values |= {name: value.strip() for name, _, value in pairs if name.startswith("NCCL_")}
    return {name: value for name, value in values.items() if value}
