"""What torch.compile needs from a node, looked for where Triton and inductor look. It needs no torch."""

import shutil
import sysconfig
from collections.abc import Mapping
from pathlib import Path


def lacking(environment: Mapping[str, str], *, for_gpus: bool) -> list[str]:
    """Triton builds its launchers in C, and inductor its CPU kernels in C++."""
    variable, usual = ("CC", ["gcc", "clang"]) if for_gpus else ("CXX", ["g++"])
    given, lacks = environment.get(variable), []
    if not any(shutil.which(name, path=environment.get("PATH")) for name in ([given] if given else usual)):
        lacks.append(f"the compiler {given} that {variable} names" if given else f"a compiler ({' or '.join(usual)})")
    # Debian's default scheme would lead to /usr/local.
    if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists():
        lacks.append("Python's headers (Python.h)")
    return lacks
