"""Decides whether a run may continue under new settings: only where its result would stay the same."""

from pathlib import Path

from trainlane.errors import RunConflict
from trainlane.settings import Settings
from trainlane.settings.schema import FILES
from trainlane.workspace import RunFolder
from trainlane.workspace.records import ResumeFingerprint


def _fixed(settings: Settings) -> dict[str, object]:
    return {entry.key: entry.value for entry in settings.entries() if not entry.free}


def earlier(run: RunFolder) -> ResumeFingerprint | None:
    return run.state().basis if run.has_progress() or run.submission.exists() else None  # a job may save yet


def _fetched_no_model(basis: ResumeFingerprint, settings: Settings) -> bool:
    """Version 0.1 left model.name to a script that reads its own files."""
    return settings.kind == FILES and not basis.base_model_digest


def _sources(settings: Settings) -> str:
    parts = ", ".join(f"{part.source} at {part.weight:g}" for part in settings.data.mix)
    return f"data.mix is now {parts}" if parts else f"data.source is now {settings.data.source}"


def _refuse(run: RunFolder, differences: list[str]) -> None:
    if differences:
        raise RunConflict(
            f"The run {run.name} cannot continue, because these changes would alter its result:",
            *(f"  {difference}" for difference in differences),
            f"Restore them, or choose another name. The run's own are in {run.settings}, which serves as a recipe.",
        )


def check_settings(run: RunFolder, settings: Settings) -> int:
    """Refuse settings that contradict the run's checkpoints. Gives the global batch to train with."""
    train = settings.train
    wanted = train.global_batch(settings.cluster.world_size)
    basis = earlier(run)
    if basis is None:
        return wanted
    # A setting that is newer than the run had, in effect, its default.
    before, now = _fixed(Settings()) | basis.settings, _fixed(settings)
    if _fetched_no_model(basis, settings) and Path(str(before["model.name"])).name == Path(settings.model.name).name:
        before["model.name"] = settings.model.name  # a folder's path is now written in full
    differences = [f"{key}: {before[key]!r} -> {value!r}" for key, value in now.items() if before[key] != value]
    # With only the number of processes changed, the global batch is kept by accumulation or uneven shares.
    only_resized = not train.global_batch_size and train.global_batch(1) == basis.batch_per_process
    if wanted != basis.global_batch and not only_resized:
        differences.append(
            f"the global batch: {basis.global_batch} -> {wanted} "
            f"(train.global_batch_size={basis.global_batch} keeps it at any train.batch_size)"
        )
    _refuse(run, differences)
    return basis.global_batch


def check(
    run: RunFolder, settings: Settings, dataset_digest: str, base_model_digest: str, adapter_digest: str = ""
) -> ResumeFingerprint:
    """Also compare the data and the starting weights, by content. Gives the basis to record."""
    basis = ResumeFingerprint(
        settings=_fixed(settings),
        dataset_digest=dataset_digest,
        base_model_digest=base_model_digest,
        adapter_digest=adapter_digest,
        global_batch=check_settings(run, settings),
        batch_per_process=settings.train.global_batch(1) if not settings.train.global_batch_size else 0,
    )
    if begun := earlier(run):
        weights = base_model_digest if _fetched_no_model(begun, settings) else begun.base_model_digest
        compared = (
            (f"the data ({_sources(settings)})", begun.dataset_digest, dataset_digest),
            ("the starting weights", weights, base_model_digest),
            (
                f"the adapter (model.adapter is now {settings.model.adapter or 'unset'})",
                begun.adapter_digest,
                adapter_digest,
            ),
        )
        _refuse(
            run,
            [f"{what}: {old[:12] or 'none'} -> {new[:12] or 'none'}" for what, old, new in compared if old != new],
        )
        basis.batch_per_process = basis.batch_per_process or begun.batch_per_process
    return basis
