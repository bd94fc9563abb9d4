"""What a run would need, before there is one."""

import contextlib
from pathlib import Path

from trainlane import host
from trainlane.client.display import shown_on_stderr
from trainlane.client.request import Overrides, Recipe, in_workspace, settings_of
from trainlane.data.sources import SYNTHETIC, credentials, is_remote, local_path
from trainlane.data.sources.local import files_of
from trainlane.errors import InputError
from trainlane.launch.base import for_cluster
from trainlane.launch.registry import LAUNCHERS
from trainlane.settings import Settings
from trainlane.settings.load import find_recipe
from trainlane.stages import sizing
from trainlane.workspace import Workspace
from trainlane.workspace.estimates import Estimate

_COMPRESSED = (".gz", ".tgz", ".bz2", ".xz", ".zst", ".zip", ".parquet")


def _placed(settings: Settings, workspace: Workspace) -> Settings:
    """With the accelerator `auto` settled as a run from this machine would settle it."""
    cluster = settings.cluster
    if cluster.accelerator == "auto" and cluster.launcher in ("auto", "local") and host.has_gpu_driver():
        with contextlib.suppress(InputError):  # it is too large for this machine
            return LAUNCHERS["local"](settings).resolve(settings, workspace.run("estimate"))
    return for_cluster(settings, quiet=True)


def _shards(settings: Settings, folders: list[Path]) -> tuple[int | None, str]:
    """Their size, and a note on it."""
    data = settings.data
    sources = [source for source in (*data.sources, data.eval_source) if source]
    if not data.sources or any(map(is_remote, sources)):
        return None, f"the shards' size is not known {'without a download' if data.sources else 'without data.source'}"
    if data.source == SYNTHETIC:
        return 0, ""
    try:
        files = [Path(file) for source in sources for file in files_of(local_path(source, folders))]
    except InputError:  # it may lie only on the cluster
        return None, "the shards' size is not known, as the data is not on this machine"
    size = sum(file.stat().st_size for file in files if file.exists())
    more = "; a compressed source takes more" if any(file.suffix in _COMPRESSED for file in files) else ""
    less = "; data.max_samples or data.max_side makes them smaller" if data.max_samples or data.max_side else ""
    return settings.spec.sizing.shard_bytes(size), f"shards are judged by the source's size{more}{less}"


@in_workspace()
def estimate(recipe: Recipe, overrides: Overrides = (), *, workspace: str | Path = "workspace") -> Estimate:
    """Estimate a run's memory, traffic and disk. It needs the model's configuration, and no weights, data or GPU.

    Args:
        recipe: A shipped recipe's name, a YAML file, or YAML text.
        overrides: Settings that outrank the recipe's: a mapping such as `{"train.epochs": 3}`, or `key=value` items.
        workspace: The folder that keeps a fetched configuration.

    Returns:
        The estimate. A run that does not fit raises nothing.

    Raises:
        InputError: A setting or the model is wrong, or the run is of your own task or script.
    """
    space = Workspace.at(workspace)
    file = find_recipe(str(recipe), [Path.cwd(), space.root])
    folders = [Path.cwd(), *([file.parent] if file else []), space.root]
    settings, variables = credentials.separate(settings_of(recipe, overrides, [Path.cwd(), space.root]))
    with shown_on_stderr(), credentials.provided(variables):
        found = sizing.estimate(_placed(settings, space), space, folders)
    found.shard_bytes, note = _shards(settings, folders)
    found.notes += [note] if note else []
    if settings.cluster.accelerator == "auto" and found.accelerator == "cpu":
        found.notes.append("this is a run on CPUs; for GPUs, set cluster.accelerator to nvidia or amd")
    return found
