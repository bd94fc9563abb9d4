"""The fake API server, and a clock that the test turns."""

import time

import pytest

from tests.support.api_server import NAMESPACE, ApiServer
from tests.support.following import WORKFLOW
from trainlane.launch import follow, restarts, starting, watchdog
from trainlane.launch.kubernetes import api, launcher


class Clock:
    """Stands for the `time` module. Sleeping costs nothing, and sets off what the test has planned."""

    time = staticmethod(time.time)

    def __init__(self):
        self.now, self._planned = 0.0, []

    def monotonic(self):
        return self.now

    def at(self, seconds, action, *arguments):
        self._planned.append((seconds, action, arguments))
        self._planned.sort(key=lambda plan: plan[0])

    def sleep(self, seconds):
        self.now += seconds
        assert self.now < 7200, "the wait never ends"
        while self._planned and self._planned[0][0] <= self.now:
            _, action, arguments = self._planned.pop(0)
            action(*arguments)


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    for module in (api, follow, launcher, restarts, starting, watchdog):
        monkeypatch.setattr(module, "time", clock)
    return clock


@pytest.fixture
def server(tmp_path, monkeypatch, clock):
    with ApiServer(tmp_path / "kubeconfig") as server:
        monkeypatch.setenv("KUBECONFIG", str(server.kubeconfig))
        yield server


@pytest.fixture
def step(server, tmp_path, monkeypatch):
    """Makes this process a pipeline's step."""
    (tmp_path / "namespace").write_text(NAMESPACE)
    monkeypatch.setattr(api, "SERVICE_ACCOUNT", tmp_path)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KFP_POD_NAME", "step")
    mount = {"name": "v", "mountPath": str(tmp_path), "subPath": "ml"}
    pod = server.documents[f"/api/v1/namespaces/{NAMESPACE}/pods/step"] = {
        "metadata": {"name": "step", "uid": "7", "labels": {"pipeline/runid": "run-7"}, "ownerReferences": [WORKFLOW]},
        "spec": {
            "containers": [
                {"name": "wait", "image": "argo"},
                {"name": "main", "image": "ours", "volumeMounts": [mount]},
            ],
            "volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "work"}}],
            "imagePullSecrets": [{"name": "registry"}],
        },
    }
    return pod
