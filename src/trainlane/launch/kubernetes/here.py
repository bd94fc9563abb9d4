"""What a step or a workbench can learn from the pod that it runs in."""

import base64
import os
import socket
from pathlib import Path, PurePosixPath

from trainlane.errors import InputError
from trainlane.launch.follow import retry
from trainlane.launch.kubernetes import states
from trainlane.launch.kubernetes.api import Api, Object, Refused, own_namespace
from trainlane.settings import Settings

_IDENTITY = ("runAsUser", "runAsGroup", "fsGroup", "supplementalGroups")


def is_step() -> bool:
    return "KFP_POD_NAME" in os.environ


def own_pod(api: Api) -> Object | None:
    """None outside a pod of the job's namespace, and in a workbench that may not read itself."""
    if own_namespace() != api.namespace:
        return None
    try:
        return api.find(api.path("v1", "pods", os.environ.get("KFP_POD_NAME") or socket.gethostname()))
    except Refused:
        if is_step():
            raise
        return None


def is_disrupted(pod: Object) -> bool:
    """Taken away by a drain, the kubelet or the scheduler."""
    return states.conditions(pod).get("DisruptionTarget", {}).get("status") == "True"


def _with_identity(patch: Object, pod: Object, container: Object) -> Object:
    """Nodes must write where the step has. OpenShift gives every pod of a project the same user by itself."""
    given = pod["spec"].get("securityContext", {}) | container.get("securityContext", {})
    identity = {key: given[key] for key in _IDENTITY if key in given}
    if not identity or given.get("runAsUser") == 0 or "openshift.io/scc" in pod["metadata"].get("annotations", {}):
        return patch
    spec = patch.get("spec", {})
    if not isinstance(spec, dict) or not isinstance(own := spec.get("securityContext", {}), dict):
        return patch
    return patch | {"spec": spec | {"securityContext": identity | own}}


def _claim_of(pod: Object, container: Object, workspace: Path) -> tuple[str, str]:
    """The PVC that holds the workspace, and the workspace's folder in it."""
    mounts = [mount for mount in container.get("volumeMounts", []) if workspace.is_relative_to(mount["mountPath"])]
    if not mounts:
        return "", ""
    mount = max(mounts, key=lambda mount: len(mount["mountPath"]))
    volume = next(volume for volume in pod["spec"]["volumes"] if volume["name"] == mount["name"])
    folder = PurePosixPath(mount.get("subPath", ""), workspace.relative_to(mount["mountPath"]))
    return volume.get("persistentVolumeClaim", {}).get("claimName", ""), "/".join(folder.parts)


def inherit(settings: Settings, workspace: Path) -> Settings:
    """Fill in the image, the PVC, the user and the pull secrets that the settings leave open."""
    cluster = settings.cluster
    api = Api(cluster.namespace)
    found: dict[str, object] = {"namespace": api.namespace}
    if pod := retry(lambda: own_pod(api), 60):
        containers = pod["spec"]["containers"]
        container = next((c for c in containers if c["name"] == "main"), containers[0])  # Argo's `wait` comes first
        claim, folder = _claim_of(pod, container, workspace)
        if claim and cluster.volume not in ("", claim):
            raise InputError(f"cluster.volume is {cluster.volume}, but the workspace is on the PVC {claim}. Unset it.")
        if claim:
            found |= {"volume": claim, "volume_path": folder}
        found["pull_secrets"] = [secret["name"] for secret in pod["spec"].get("imagePullSecrets", [])]
        if is_step():  # a workbench's image is Jupyter's, not ours
            found["image"] = container["image"]
        settings = settings.replace(cluster={"pod_patch": _with_identity(cluster.pod_patch, pod, container)})
    settings = settings.replace(cluster={key: getattr(cluster, key) or value for key, value in found.items()})
    if not settings.cluster.image:
        raise InputError("cluster.image is not set. Name the Trainlane image that the nodes are to run.")
    if not settings.cluster.volume:
        raise InputError(
            f"The nodes need the workspace {workspace}, and no PVC is known to hold it. "
            "Keep it on a PVC, and name that in cluster.volume."
        )
    return settings


def variables_of(settings: Settings, secret: str) -> dict[str, str]:
    """Empty off a cluster, where the same recipe uses the variables that are set."""
    cluster = settings.cluster
    return secret_variables(cluster.namespace, secret) if secret and (is_step() or cluster.on_kubernetes) else {}


def secret_variables(namespace: str, name: str) -> dict[str, str]:
    """Read through the API, as old pipeline servers cannot mount a secret that is optional or a parameter."""
    api = Api(namespace)
    secret = retry(lambda: api.find(api.path("v1", "secrets", name)), 60)
    if secret is None:
        raise InputError(f"There is no secret '{name}' in {api.namespace}. Check data.secret and model.secret.")
    return {
        key: base64.b64decode(text).decode(errors="replace").strip() for key, text in secret.get("data", {}).items()
    }
