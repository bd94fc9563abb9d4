"""The model's folder of a run whose script fills it, and finds it again as it was when it runs once more."""

import contextlib
import stat
import time

from trainlane import console
from trainlane.workspace import RunFolder, digests, script_variables
from trainlane.workspace.files import files_in, stamp_of


def stamp(run: RunFolder) -> str:
    return stamp_of(run.model, files_in(run.model))


def set_aside_changed(run: RunFolder, files: dict[str, str]) -> None:
    """A script may skip saving what it finds there, and the damaged file would then pass for its work."""
    aside = run.path / f"damaged-model-{int(time.time())}"
    for name, digest in files.items():
        if (run.model / name).is_file() and digests.damage(run.model, {name: digest}):
            (aside / name).parent.mkdir(parents=True, exist_ok=True)
            (run.model / name).rename(aside / name)
            console.warn(f"{name} has changed since the script wrote it, and is kept as {aside / name}")


def collect(run: RunFolder, *, is_stale: bool) -> dict[str, str]:
    """The digests of the model that the script's metrics describe. A stale folder holds an earlier one."""
    if is_stale:
        if any(run.model.iterdir()):
            console.warn(f"the script reported new metrics, but saved nothing new in {script_variables.OUTPUT}")
        return {}
    shared = run.model.stat().st_mode & (stat.S_IRGRP | stat.S_IWGRP)
    for path in (run.model / name for name in files_in(run.model)):
        if not path.is_symlink():
            with contextlib.suppress(OSError):  # safetensors, for one, makes its files private
                path.chmod(path.stat().st_mode | shared)
    return digests.of_model(run.model)
