"""Checks what the workspace holds against its digests, before it is sharded, scored, published or applied."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from trainlane.data.sources import SYNTHETIC, Source
from trainlane.data.sources.local import content_digest, files_of
from trainlane.errors import InputError
from trainlane.workspace import RunFolder, Workspace, digests
from trainlane.workspace.downloads import Download
from trainlane.workspace.files import stamp_of
from trainlane.workspace.models import PROVENANCE, ModelFolder, Provenance
from trainlane.workspace.records import Result


def recorded_files(run: RunFolder) -> dict[str, str] | None:
    """The digests of a run's model. Version 0.1 kept them only in the version that the run published."""
    state = run.state()
    result = Result.peek_brief(run.result) if state.model_files is None else None
    if result and result.gate and result.gate.published:
        made = Provenance.peek(run.workspace.root / result.gate.published / PROVENANCE)
        return made.files if made and (made.run, made.steps) == (run.name, state.trained_steps) else None
    return state.model_files


def check_exported(run: RunFolder, files: dict[str, str]) -> None:
    if problem := digests.damage(run.model, files):
        raise InputError(
            f"The model of the run {run.name} is damaged: {problem}. Run the same name again to have it made anew."
        )


def exported_files(run: RunFolder) -> dict[str, str]:
    """The digests of a run's model, once it has been found to have them."""
    files = run.state().model_files
    if files is None:
        return digests.of_model(run.model)
    check_exported(run, files)
    return files


def check(workspace: Workspace, path: Path) -> None:
    """Refuse starting weights that lie in a damaged model: a run's, a published one, or a copy of that."""
    for folder in (path, *path.parents[:2]):  # as far up as from merged/model.safetensors
        models = ModelFolder(workspace, folder.parent.name)
        if folder.name == "model" and (run := RunFolder(folder.parent)).plan.is_file():
            check_exported(run, recorded_files(run) or {})
        elif models.path == folder.parent and models.exists() and folder.name in models.versions():
            models.verified(folder.name)
        elif (made := Provenance.peek(folder / PROVENANCE)) and (problem := digests.damage(folder, made.files)):
            raise InputError(f"The model in {folder} cannot be used: {problem}. Copy it again.")


def check_base_model(workspace: Workspace, path: Path) -> None:
    """For an adapter's base, which nothing is about to fetch again."""
    check(workspace, path)
    if (download := Download.holding(workspace, path)) and (problem := download.damage()):
        raise InputError(
            f"The adapter's base model is damaged: {problem}. "
            "Fetch it again with `trainlane prepare` and the run's settings.yaml."
        )


def changed(source: Source) -> InputError:
    return InputError(
        f"{source.path} changed after its digest was taken, so no dataset was kept. Run again when it is at rest."
    )


def _check_source(source: Source, address: str, files: list[str], workspace: Workspace) -> None:
    if not source.path.is_relative_to(workspace.downloads) or workspace.root / address == source.path:
        if content_digest(source.path, workspace) != source.digest:
            raise changed(source)
    elif (download := Download.holding(workspace, source.path)) is None:
        return  # version 0.1 fetched it for a job that was still queued
    elif problem := download.damage():
        raise InputError(f"The download is damaged: {problem}. Run again to have it fetched afresh.")
    elif listing := download.listing():
        unlisted = (file for file in files if file.removeprefix(f"{download.path}/") not in listing.files)
        real = download.path.resolve()  # an archive's links give some of its files a second name
        others = (file for file in unlisted if os.path.relpath(os.path.realpath(file), real) not in listing.files)
        if added := next(others, None):
            raise InputError(f"{added} is no part of the download, and would be taken for data. Move it elsewhere.")


@contextlib.contextmanager
def unchanged(source: Source, address: str, workspace: Workspace) -> Iterator[None]:
    """Fail unless the source has its digest from before the block until after it."""
    if source.digest == SYNTHETIC:
        yield
        return
    files = files_of(source.path)
    before = stamp_of("", files)
    _check_source(source, address, files, workspace)
    yield
    if stamp_of("", files_of(source.path)) != before:
        raise changed(source)
