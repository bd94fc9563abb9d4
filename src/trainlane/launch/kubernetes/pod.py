"""The pod that runs a node. It passes the restricted policy under any UID, and installs nothing."""

import json
import re
from typing import Any

from trainlane.errors import InputError
from trainlane.launch.base import LaunchJob
from trainlane.launch.kubernetes.api import Object
from trainlane.settings import Settings
from trainlane.workspace.layout import MOUNT

POD_SECURITY = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
CONTAINER_SECURITY = {
    "allowPrivilegeEscalation": False,
    "readOnlyRootFilesystem": True,
    "capabilities": {"drop": ["ALL"]},
}

_GPUS = {"nvidia": "nvidia.com/gpu", "amd": "amd.com/gpu"}
# An arbitrary UID has no home and no name, and the root is read-only.
_WRITABLE = {
    "HOME": "/tmp",
    "USER": "trainlane",
    "XDG_CACHE_HOME": "/tmp/cache",
    "HF_HOME": "/tmp/cache/huggingface",
    "TRITON_CACHE_DIR": "/tmp/cache/triton",
}


def labels(job: LaunchJob) -> dict[str, str]:
    run = re.sub(r"[^\w.-]+", "-", job.folder.run.name, flags=re.ASCII)[:63].strip("-_.")
    return {**job.settings.cluster.labels, "app.kubernetes.io/managed-by": "trainlane", "trainlane/run": run}


def _literal(text: str) -> str:
    """Kubernetes expands $(NAME) in commands and values."""
    return text.replace("$", "$$")


def _quantity(size: int) -> str:
    return next(
        f"{size >> shift}{unit}" for shift, unit in ((30, "Gi"), (20, "Mi"), (0, "")) if size % (1 << shift) == 0
    )


def _resources(settings: Settings) -> Object:
    cluster = settings.cluster
    millis = round(cluster.node_cpus * 1000)
    amounts = {"cpu": f"{millis}m" if millis % 1000 else str(millis // 1000), "memory": _quantity(cluster.node_memory)}
    if cluster.has_gpus:
        amounts[_GPUS[cluster.accelerator]] = str(cluster.processes)
    for name, _, count in (resource.partition("=") for resource in settings.network.rdma_resource):
        amounts[name] = count or "1"
    amounts = {name: amount for name, amount in (amounts | cluster.resources).items() if amount != "0"}
    return {"requests": amounts, "limits": dict(amounts)}  # the ranks size their thread pools by the limit


def _networks(attachments: list[str]) -> dict[str, str]:
    selected = []
    for attachment in attachments:
        match = re.fullmatch(r"(?:(?P<namespace>[\w.-]+)/)?(?P<name>[\w.-]+)(?:@(?P<interface>[\w.-]+))?", attachment)
        if not match:
            raise InputError(f"network.attachments has '{attachment}'. Write [NAMESPACE/]NAME[@INTERFACE].")
        selected.append({key: match[key] for key in ("name", "namespace", "interface") if match[key]})
    return {"k8s.v1.cni.cncf.io/networks": json.dumps(selected)} if selected else {}


def _volumes(settings: Settings) -> tuple[list[Object], list[Object]]:
    cluster = settings.cluster
    shm = _quantity(cluster.shm or cluster.processes * 2 << 30)
    wanted: dict[str, Object] = {
        MOUNT: {"persistentVolumeClaim": {"claimName": cluster.volume}, "subPath": cluster.volume_path},
        "/dev/shm": {"emptyDir": {"medium": "Memory", "sizeLimit": shm}},
        "/tmp": {"emptyDir": {}},
    }
    if MOUNT in cluster.volumes:
        raise InputError(f"cluster.volumes cannot mount {MOUNT}, which is the workspace. Set cluster.volume instead.")
    names = {MOUNT: "workspace", "/dev/shm": "shm", "/tmp": "tmp"}
    volumes: list[Object] = []
    mounts = []
    for path, given in (wanted | cluster.volumes).items():
        options: Object = {key: given[key] for key in ("subPath", "readOnly") if key in given}
        source = {key: value for key, value in given.items() if key not in options}
        # The kubelet waits for ever for a PVC that a pod names twice.
        same = [v for v in volumes if "persistentVolumeClaim" in source and source.items() <= v.items()]
        name = same[0]["name"] if same else names.get(path, f"volume-{len(volumes) - len(names) + 1}")
        if not same:
            volumes.append({"name": name, **source})
        mounts.append(_given({"name": name, "mountPath": path, **options}))
    return volumes, mounts


def _given(fields: Object) -> Object:
    return {key: value for key, value in fields.items() if value not in ("", [], {})}


def merge(base: Any, patch: Any) -> Any:
    """Like a strategic merge patch: mappings merge, so do lists of named things, and null removes."""
    if isinstance(patch, dict):
        old = base if isinstance(base, dict) else {}
        merged = old | {key: merge(old.get(key), value) for key, value in patch.items()}
        return {key: value for key, value in merged.items() if value is not None}
    lists = isinstance(base, list) and isinstance(patch, list)
    for key in ("mountPath", "name") if lists and patch else ():  # one volume may be mounted twice
        if all(isinstance(item, dict) and key in item for item in (*base, *patch)):
            return [*merge(*({str(item[key]): item for item in items} for items in (base, patch))).values()]
    return patch


def _check_patched(pod: Object, container_name: str) -> None:
    """Only the API server would notice these, and only once the operator makes a pod."""
    spec = pod.get("spec")
    containers = spec.get("containers") if isinstance(spec, dict) else None
    if stray := pod.keys() - {"metadata", "spec"}:
        raise InputError(f"cluster.pod_patch has '{min(stray)}'. A pod template has only `metadata` and `spec`.")
    is_named = isinstance(containers, list) and all(isinstance(item, dict) and "name" in item for item in containers)
    if not containers or not is_named:
        raise InputError(f"cluster.pod_patch must give spec.containers as a list, like [{{name: {container_name}}}].")
    if bare := [item["name"] for item in containers if not item.get("image") and item["name"] != container_name]:
        raise InputError(
            f"cluster.pod_patch adds a container '{bare[0]}' with no image. The nodes' own is '{container_name}'."
        )


def template(job: LaunchJob, container_name: str) -> Object:
    settings, cluster = job.settings, job.settings.cluster
    volumes, mounts = _volumes(settings)
    folder = f"{MOUNT}/{job.folder.run.workspace.portable(job.folder.path)}"
    container = {
        "name": container_name,
        "image": cluster.image,
        "command": ["python3", "-P", "-u", "-m", "trainlane.node", _literal(folder)],
        "env": [{"name": name, "value": _literal(value)} for name, value in (_WRITABLE | cluster.env).items()],
        "envFrom": [{"secretRef": {"name": name}} for name in cluster.secrets],
        "resources": _resources(settings),
        "volumeMounts": mounts,
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": merge(CONTAINER_SECURITY, {"capabilities": {"add": settings.network.capabilities or None}}),
    }
    spec = {
        "containers": [_given(container)],
        "volumes": volumes,
        "terminationGracePeriodSeconds": cluster.grace_seconds + 5,
        "securityContext": POD_SECURITY,
        "automountServiceAccountToken": bool(cluster.service_account),
        "enableServiceLinks": False,
        "serviceAccountName": cluster.service_account,
        "imagePullSecrets": [{"name": name} for name in cluster.pull_secrets],
        "priorityClassName": cluster.priority_class,
        "nodeSelector": cluster.node_selector,
        "tolerations": cluster.tolerations,
        "affinity": cluster.affinity,
    }
    # A mesh's sidecar would sit in the ranks' traffic, and keep the pod from ever succeeding.
    annotations = {"sidecar.istio.io/inject": "false", **_networks(settings.network.attachments), **cluster.annotations}
    metadata = {"labels": labels(job), "annotations": annotations}
    pod: Object = merge({"metadata": metadata, "spec": _given(spec)}, cluster.pod_patch)
    _check_patched(pod, container_name)
    return pod
