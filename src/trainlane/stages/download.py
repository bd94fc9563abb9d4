"""Brings the data and the starting weights onto the workspace. No rank ever downloads."""

from trainlane.data.sources import SYNTHETIC, fetch, tell
from trainlane.settings import Settings
from trainlane.stages import base_model
from trainlane.stages.pointers import Downloads
from trainlane.stages.step import step
from trainlane.workspace import Workspace


def download(ticket: str) -> str:
    with step("download", ticket) as current:
        return fetch_all(current.settings, current.workspace).model_dump_json()


def fetch_all(settings: Settings, workspace: Workspace) -> Downloads:
    data = settings.data
    if data.source == SYNTHETIC:
        downloads = Downloads(data=SYNTHETIC, data_digest=SYNTHETIC)
    else:
        source = fetch(data.source, workspace, data.sha256, data.mirrors)
        tell(data.source, source)
        downloads = Downloads(data=workspace.portable(source.path), data_digest=source.digest)
    if weights := base_model.download(settings, workspace):
        downloads.base_model, downloads.base_model_digest = workspace.portable(weights.path), weights.digest
    return downloads
