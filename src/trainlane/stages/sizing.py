"""Holds a run to its GPUs' memory and sizes its nodes', before any weights are fetched."""

from collections.abc import Sequence
from pathlib import Path

from trainlane import console
from trainlane.errors import InputError, Interrupted, TrainlaneError
from trainlane.settings import Settings
from trainlane.tasks.ask import ask
from trainlane.workspace import Workspace
from trainlane.workspace.estimates import Estimate

_SMALLEST_RANK = 200 << 20


def _can_be_estimated(settings: Settings) -> bool:
    return bool(settings.spec.footprint) and not settings.has_own_code


def estimate(settings: Settings, workspace: Workspace, folders: Sequence[Path], folder: Path | None = None) -> Estimate:
    """The accelerator must be settled. A local model is looked for in `folders`, unless its `folder` is known."""
    if not _can_be_estimated(settings):
        raise InputError(
            "This run cannot be estimated, as only your own task or script knows its model.",
            "Run a few steps and read their memory in the report, or estimate a like model with a built-in task.",
        )
    folder = folder or settings.spec.sizing.configuration(settings, workspace, folders, may_fetch=True)
    answer = ask("trainlane.training.estimation.advice:assess", settings.model_dump(mode="json"), str(folder))
    return Estimate.model_validate(answer)


def _has_ample_memory(settings: Settings, folder: Path | None) -> bool:
    """Most runs plainly do, and their planning is spared torch's seconds and memory."""
    cluster, most = settings.cluster, settings.spec.sizing.host_bytes_at_most(settings, folder)
    return most is not None and cluster.processes * (most + _SMALLEST_RANK) <= cluster.node_memory / 2


def _is_ours_to_size(settings: Settings) -> bool:
    cluster = settings.cluster
    is_in_options = cluster.launcher == "slurm" and any(
        option.startswith(("--mem=", "--mem ", "--mem-per")) for option in settings.slurm.options
    )
    return not (cluster.memory or cluster.launcher == "local" or "memory" in cluster.resources or is_in_options)


def _estimate_if_needed(
    settings: Settings, workspace: Workspace, folders: Sequence[Path], may_fetch: bool
) -> Estimate | None:
    cluster = settings.cluster
    if not _can_be_estimated(settings):
        return estimate(settings, workspace, folders) if cluster.gpu_memory else None  # it says why not
    if not (cluster.gpu_memory or cluster.memory or _is_ours_to_size(settings)):
        return None
    folder = settings.spec.sizing.configuration(settings, workspace, folders, may_fetch=False)
    if not cluster.gpu_memory and _has_ample_memory(settings, folder):
        return None
    if not (folder or may_fetch):
        raise InputError("The model's configuration is not here. `trainlane estimate` fetches it, as a run does.")
    return estimate(settings, workspace, folders, folder)


def sized(settings: Settings, workspace: Workspace, folders: Sequence[Path], *, may_fetch: bool = True) -> Settings:
    """Refuse a run that cannot fit, and give it more than the default of cluster.memory if it needs that."""
    cluster = settings.cluster
    try:
        found = _estimate_if_needed(settings, workspace, folders, may_fetch)
    except Interrupted:
        raise
    except TrainlaneError as error:  # a run that cannot be estimated may still train
        console.warn(f"memory is neither checked nor sized. {error.args[0]}")
        return settings
    if found is None:
        return settings
    if cluster.gpu_memory and not found.fits:
        raise InputError(*found.verdict())
    if cluster.gpu_memory or not found.fits:
        (console.note if found.fits else console.warn)(*found.verdict())
    if not _is_ours_to_size(settings) or found.node_memory == cluster.default_memory:
        return settings
    console.note(f"each node gets cluster.memory={found.node_memory >> 30}Gi, as it needs more than the default")
    return settings.replace(cluster={"memory": found.node_memory})
