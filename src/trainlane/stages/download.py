"""Brings the data and the starting weights onto the workspace. No rank ever downloads."""

import contextlib

from trainlane.data.sources import SYNTHETIC, credentials, fetch, tell
from trainlane.launch.kubernetes import here
from trainlane.settings import Settings
from trainlane.stages import adapters, stored
from trainlane.stages.pointers import Downloads
from trainlane.stages.step import step
from trainlane.workspace import Workspace


def download(ticket: str) -> str:
    with step("download", ticket) as current:
        return fetch_all(current.settings, current.workspace).as_parameter()


def secrets_of(settings: Settings, name: str) -> contextlib.AbstractContextManager[None]:
    """Provide a secret's keys as variables."""
    return credentials.provided(here.variables_of(settings, name))


def fetch_data(settings: Settings, workspace: Workspace) -> Downloads:
    data = settings.data
    if data.mix:
        parts = [fetch_data(settings.replace(data={"source": name, "mix": []}), workspace) for name in data.sources]
        return Downloads(data="", data_digest="", mix=parts)
    if data.source in (SYNTHETIC, ""):  # a user's script may need none
        downloads = Downloads(data=data.source, data_digest=data.source)
    else:
        with secrets_of(settings, data.secret):
            source = fetch(data.source, workspace, data.sha256, data.mirrors, unpack=data.format != "webdataset")
        tell(data.source, source)
        downloads = Downloads(data=workspace.portable(source.path), data_digest=source.digest)
    if data.eval_source:
        with secrets_of(settings, data.secret):
            fixed = fetch(data.eval_source, workspace, unpack=data.format != "webdataset")
        tell(data.eval_source, fixed)
        downloads.eval_data, downloads.eval_data_digest = workspace.portable(fixed.path), fixed.digest
    return downloads


def fetch_all(settings: Settings, workspace: Workspace) -> Downloads:
    return with_model(fetch_data(settings, workspace), settings, workspace)


def with_model(data: Downloads, settings: Settings, workspace: Workspace) -> Downloads:
    downloads = data.model_copy(update={"base_model": "", "base_model_digest": "", "adapter": ""})
    with secrets_of(settings, settings.model.secret):
        weights = settings.spec.preparation.download_model(settings, workspace)
    if weights:
        stored.check(workspace, weights.path)
        downloads.base_model, downloads.base_model_digest = workspace.portable(weights.path), weights.digest
    if weights and settings.model.adapter:
        with secrets_of(settings, settings.model.secret):
            downloads.adapter = workspace.portable(adapters.download(settings, workspace, weights))
    return downloads
