import gc
import os

import pytest
from hypothesis import settings

from tests.support import samples
from tests.support.kfp_server import KfpServer
from tests.support.web import Server
from trainlane.workspace import Workspace

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # idle threads would spin on cores that other tests need

# No client may go looking for a real endpoint.
os.environ.update(AWS_EC2_METADATA_DISABLED="true", HF_HUB_OFFLINE="1", KUBECONFIG=os.devnull, NO_PROXY="*")
os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_MODEL_CATALOG_URI="", ORT_DISABLE_TELEMETRY="1")
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1")
for variable in (
    *("KUBERNETES_SERVICE_HOST", "KFP_POD_NAME", "KF_PIPELINES_ENDPOINT", "TRAINLANE_TOKEN", "HF_TOKEN"),
    *("MLFLOW_TRACKING_URI", "MLFLOW_RUN_ID", "TRAINLANE_IMAGE"),
):
    os.environ.pop(variable, None)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make a million objects and no garbage, so the collector is kept from walking them, now and later."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture
def space(tmp_path):
    return Workspace.at(tmp_path / "workspace")


@pytest.fixture
def web():
    with Server() as server:
        yield server


@pytest.fixture
def kfp_server():
    with KfpServer() as server:
        yield server


@pytest.fixture(scope="session")
def digits(tmp_path_factory):
    """IDX files of 103 and 31 small images in 4 classes, which a model can learn."""
    return samples.idx_folder(tmp_path_factory.mktemp("digits"))
