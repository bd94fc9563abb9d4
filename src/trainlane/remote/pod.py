"""A pod that mounts the PVC for one command.

It is a Job's, and ends when its connection does. So the cluster removes it even if we are killed.
"""

import contextlib
import os
import secrets
import signal
import sys
import time
from collections.abc import Iterator
from typing import Any

from trainlane import console, host
from trainlane.errors import InputError, TrainlaneError
from trainlane.launch.base import Unreachable
from trainlane.launch.follow import retry
from trainlane.launch.kubernetes import claims, pod, states
from trainlane.launch.kubernetes.api import Api, Object, Refused
from trainlane.remote.channel import Channel
from trainlane.settings.sections.cluster import Cluster
from trainlane.workspace.layout import MOUNT

IMAGE_VARIABLE = "TRAINLANE_IMAGE"

_CONTAINER, _SIGN = "access", "/tmp/agent"
_AGENT = ["python3", "-P", "-m", "trainlane.remote.agent"]
_START_SECONDS, _WORK_SECONDS = 1800, 14 * 86400


def _job(name: str, claim: Object, machine: str) -> Object:
    notes = claim["metadata"].get("annotations", {})
    if not (image := os.environ.get(IMAGE_VARIABLE) or notes.get(claims.IMAGE)):
        raise InputError(
            f"No image is known for a pod on the PVC {claim['metadata']['name']}. "
            f"Set {IMAGE_VARIABLE} to the Trainlane image, or apply `trainlane setup --image IMAGE` once."
        )
    container = {
        "name": _CONTAINER,
        "image": image,
        "command": [*_AGENT, "wait", _SIGN],
        "env": [{"name": key, "value": value} for key, value in pod.WRITABLE.items()],
        "resources": {"requests": {"cpu": "100m", "memory": "250M"}},
        "securityContext": pod.CONTAINER_SECURITY,
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [{"name": "workspace", "mountPath": MOUNT}, {"name": "tmp", "mountPath": "/tmp"}],
    }
    spec = {
        "containers": [container],
        "volumes": [
            {"name": "workspace", "persistentVolumeClaim": {"claimName": claim["metadata"]["name"]}},
            {"name": "tmp", "emptyDir": {}},
        ],
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 1,
        "securityContext": pod.POD_SECURITY,
        "enableServiceLinks": False,
        "serviceAccountName": notes.get(claims.ACCOUNT, "default"),  # for the pull secret, and for `stop`
    }
    labels = {"app.kubernetes.io/managed-by": "trainlane", "trainlane/access": name}
    template = {"metadata": {"labels": labels, "annotations": {"sidecar.istio.io/inject": "false"}}, "spec": spec}
    if machine:  # it may be a GPU's, and tainted
        template = pod.merge(pod.on_machine(template, machine), {"spec": {"tolerations": [{"operator": "Exists"}]}})
    limits = {"backoffLimit": 0, "activeDeadlineSeconds": _START_SECONDS, "ttlSecondsAfterFinished": 3}
    metadata = {"name": name, "labels": labels}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": limits | {"template": template}}


def _pods(api: Api, job: str) -> list[Object]:
    return retry(lambda: api.items("pods", labelSelector=f"trainlane/access={job}"), 30)


def _why_none(api: Api, job: str) -> None:
    with contextlib.suppress(Refused, Unreachable):
        for event in api.items("events", fieldSelector=f"involvedObject.name={job},type=Warning"):
            raise TrainlaneError(f"The cluster makes no pod for the PVC: {states.brief(event.get('message', ''))}")


def _started(api: Api, job: str) -> str:
    began, reason, since, told = time.monotonic(), "", 0.0, set[str]()
    pull_errors: dict[str, str] = {}
    while (now := time.monotonic()) - began < _START_SECONDS:
        if not (found := _pods(api, job)):
            _why_none(api, job)
        elif (status := states.node_status(found[0], 0, _CONTAINER)).state == "running":
            return str(found[0]["metadata"]["name"])
        elif status.state != "waiting":
            said = status.failure.message.splitlines() if status.failure else []
            raise TrainlaneError("The pod for the PVC has ended at once. Check that its image has this release.", *said)
        else:
            waiting = states.waiting(found[0], Cluster(), pull_errors)
            text = waiting.reason.replace("cluster.pull_secrets", "the service account's pull secret")
            reason, since = text, since if text == reason else now
            if waiting.certain_after is not None and now - since > waiting.certain_after:
                raise TrainlaneError(f"The pod for the PVC cannot start: {text}.", *filter(None, [waiting.detail]))
            if now - since > 5 and text not in told:
                told.add(text)
                console.note(f"the pod for the PVC is waiting: {text}")
        time.sleep(0.3)
    raise TrainlaneError(f"The pod for the PVC has not started in {_START_SECONDS} s: {reason or 'none was made'}.")


class _Exec:
    """The standard streams of a command in the pod. Only one thread may use a TLS connection."""

    def __init__(self, socket: Any) -> None:
        self._socket = socket

    def write(self, data: bytes) -> None:
        from websocket import WebSocketException

        self._socket.settimeout(300)
        try:
            self._socket.send_binary(b"\0" + data)
        except WebSocketException as error:
            raise BrokenPipeError from error

    def read(self, seconds: float) -> bytes | None:
        from websocket import WebSocketException, WebSocketTimeoutException

        while True:
            try:
                self._socket.settimeout(max(seconds, 1e-4))
                frame = self._socket.recv_data()[1]
            except WebSocketTimeoutException:
                return None
            except (WebSocketException, OSError):
                return b""
            stream, content = frame[:1], frame[1:]
            if stream == b"\2":
                sys.stderr.write(content.decode(errors="replace"))
            elif stream == b"\1" and content:
                return bytes(content)
            elif content or not frame:  # the command's exit status, or the connection's end
                return b""


def _remove(api: Api, job: str) -> None:
    with host.on_signals(lambda _: None, signal.SIGINT, signal.SIGTERM), contextlib.suppress(TrainlaneError):
        retry(lambda: api.request("DELETE", api.path("batch/v1", "jobs", job), {"propagationPolicy": "Background"}), 5)
        deadline = time.monotonic() + 15
        while _pods(api, job) and time.monotonic() < deadline:
            time.sleep(0.2)


@contextlib.contextmanager
def connected(claim_name: str) -> Iterator[Channel]:
    """In the namespace of the kubeconfig's context."""
    api = Api(advice="A pvc:// path needs the rights of the project's `edit` role.")
    claim = retry(lambda: api.find(api.path("v1", "persistentvolumeclaims", claim_name)), 30)
    if claim is None:
        raise InputError(f"There is no PVC '{claim_name}' in {api.namespace}, the namespace of your current context.")
    name = f"trainlane-access-{secrets.token_hex(4)}"
    job = _job(name, claim, "" if claims.is_shared(claim) else claims.machine(api, claim_name))
    try:
        api.request("POST", api.path("batch/v1", "jobs"), job)
        started = _started(api, name)
        api.request("PATCH", api.path("batch/v1", "jobs", name), {"spec": {"activeDeadlineSeconds": _WORK_SECONDS}})
        socket = api.execute(started, _CONTAINER, [*_AGENT, "serve", _SIGN])
        with contextlib.closing(socket):
            try:
                yield Channel(_Exec(socket))
            finally:
                socket.shutdown()  # `close` would wait for an answer
    except Unreachable as fault:
        raise TrainlaneError(f"The cluster cannot be reached: {fault}") from None
    finally:
        _remove(api, name)
