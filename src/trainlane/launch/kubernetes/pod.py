"""The pod that runs a node. It passes the restricted policy under any UID, and installs nothing."""

import json
import re
from typing import Any

from trainlane.errors import InputError
from trainlane.launch.base import LaunchJob
from trainlane.launch.kubernetes.api import Object
from trainlane.settings import Settings

POD_SECURITY = {
    "runAsNonRoot": True,
    "seccompProfile": {"type": "RuntimeDefault"},
    "fsGroupChangePolicy": "OnRootMismatch",  # by default each pod's start changes the group of every file on the PVC
}
CONTAINER_SECURITY = {
    "allowPrivilegeEscalation": False,
    "readOnlyRootFilesystem": True,
    "capabilities": {"drop": ["ALL"]},
}

_CONTAINER_NAMES = ("pytorch", "node")  # what PyTorchJob and TrainJob call the container that trains
MOUNT_OPTIONS = ("subPath", "subPathExpr", "readOnly", "recursiveReadOnly", "mountPropagation")
GPUS = {"nvidia": "nvidia.com/gpu", "amd": "amd.com/gpu"}
# An arbitrary UID has no home and no name, and the root is read-only.
WRITABLE = {
    "HOME": "/tmp",
    "USER": "trainlane",
    "XDG_CACHE_HOME": "/tmp/cache",
    "HF_HOME": "/tmp/cache/huggingface",
    "TRITON_CACHE_DIR": "/tmp/cache/triton",
}
# For the shard cache. A LimitRange may add a limit, so it is asked of the kubelet, which gives the node's without one.
_STORAGE_LIMIT = {
    "name": "TRAINLANE_STORAGE_LIMIT",
    "valueFrom": {"resourceFieldRef": {"resource": "limits.ephemeral-storage"}},
}


def labels(job: LaunchJob) -> dict[str, str]:
    run = re.sub(r"[^\w.-]+", "-", job.folder.run.name, flags=re.ASCII)[:63].strip("-_.")
    return {**job.settings.cluster.labels, "app.kubernetes.io/managed-by": "trainlane", "trainlane/run": run}


def literal(text: str) -> str:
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
        amounts[GPUS[cluster.accelerator]] = str(cluster.processes)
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
    workspace = cluster.mount_path
    wanted: dict[str, Object] = {
        workspace: {"persistentVolumeClaim": {"claimName": cluster.volume}, "subPath": cluster.volume_path},
        "/dev/shm": {"emptyDir": {"medium": "Memory", "sizeLimit": shm}},
        "/tmp": {"emptyDir": {}},
    }
    if workspace in cluster.volumes:
        raise InputError(
            f"cluster.volumes cannot mount {workspace}, which is the workspace. "
            "Set cluster.volume instead, or move the workspace with cluster.mount_path."
        )
    names = {workspace: "workspace", "/dev/shm": "shm", "/tmp": "tmp"}
    volumes: list[Object] = []
    mounts = []
    for path, given in (wanted | cluster.volumes).items():
        options: Object = {key: given[key] for key in MOUNT_OPTIONS if key in given}
        source = {key: value for key, value in given.items() if key not in options}
        # The kubelet waits for ever for a PVC that a pod names twice.
        same = [v for v in volumes if source.keys() & {"persistentVolumeClaim", "name"} and source.items() <= v.items()]
        numbered = sum(volume["name"].startswith("volume-") for volume in volumes)
        name = same[0]["name"] if same else str(source.get("name") or names.get(path, f"volume-{numbered + 1}"))
        if not same:
            if any(volume["name"] == name for volume in volumes):
                raise InputError(f"cluster.volumes: two different volumes have the name '{name}'. Rename one.")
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


def _containers(pod: Object) -> list[Object]:
    """Empty unless they are a list of mappings."""
    spec = pod.get("spec")
    containers = spec.get("containers") if isinstance(spec, dict) else None
    return containers if isinstance(containers, list) and all(isinstance(item, dict) for item in containers) else []


def _patch_for(patch: Object, container_name: str) -> Object:
    """Either kind's name for our container will do, as a recipe need not know which kind a cluster has."""
    containers = _containers(patch)
    for index, item in enumerate(containers):
        is_sidecar = container_name == "pytorch" and "image" in item  # a TrainJob can have none
        if item.get("name") in _CONTAINER_NAMES and not is_sidecar:
            if any(other.get("name") == container_name for other in containers):
                break
            renamed = [*containers[:index], item | {"name": container_name}, *containers[index + 1 :]]
            return patch | {"spec": patch["spec"] | {"containers": renamed}}
    return patch


def _variables(settings: Settings, patch: Object, container_name: str) -> list[Object]:
    """A default of ours gives up its place to the patch's entry, as $(NAME) sees only the variables before it."""
    entries = next((item.get("env") for item in _containers(patch) if item.get("name") == container_name), None)
    patched = [entry.get("name") for entry in entries if isinstance(entry, dict)] if isinstance(entries, list) else []
    values = {name: value for name, value in WRITABLE.items() if name not in patched} | settings.cluster.env
    ours = [] if _STORAGE_LIMIT["name"] in (*values, *patched) else [_STORAGE_LIMIT]
    return [*ours, *({"name": name, "value": literal(value)} for name, value in values.items())]


def _check_patched(pod: Object, container_name: str) -> None:
    """Only the API server would notice these, and only once the operator makes a pod."""
    containers = _containers(pod)
    if stray := pod.keys() - {"metadata", "spec"}:
        raise InputError(f"cluster.pod_patch has '{min(stray)}'. A pod template has only `metadata` and `spec`.")
    if not containers or not all("name" in item for item in containers):
        raise InputError(f"cluster.pod_patch must give spec.containers as a list, like [{{name: {container_name}}}].")
    if bare := [item["name"] for item in containers if not item.get("image") and item["name"] != container_name]:
        raise InputError(
            f"cluster.pod_patch adds a container '{bare[0]}' with no image. The nodes' own is '{container_name}'."
        )


def _requiring(pod: Object, operator: str, machines: tuple[str, ...]) -> Object:
    """A machine need match only one term, so each gets the condition. A field's selector takes one value."""
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    ours = [{"key": "metadata.name", "operator": operator, "values": [machine]} for machine in machines]
    terms = pod["spec"].get("affinity", {}).get("nodeAffinity", {}).get(required, {}).get("nodeSelectorTerms") or [{}]
    terms = [term | {"matchFields": [*term.get("matchFields", []), *ours]} for term in terms]
    return dict(merge(pod, {"spec": {"affinity": {"nodeAffinity": {required: {"nodeSelectorTerms": terms}}}}}))


def on_machine(pod: Object, machine: str) -> Object:
    return _requiring(pod, "In", (machine,))


def template(job: LaunchJob, container_name: str) -> Object:
    settings, cluster = job.settings, job.settings.cluster
    volumes, mounts = _volumes(settings)
    patch = _patch_for(cluster.pod_patch, container_name)
    folder = f"{cluster.mount_path}/{job.folder.run.workspace.portable(job.folder.path)}"
    program = ["-c", "pass"] if job.is_placeholder else ["-m", "trainlane.node", literal(folder)]
    container = {
        "name": container_name,
        "image": cluster.image,
        "command": ["python3", "-P", "-u", *program],
        "env": _variables(settings, patch, container_name),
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
    pod: Object = merge({"metadata": metadata, "spec": _given(spec)}, patch)
    _check_patched(pod, container_name)
    if job.machine:
        return on_machine(pod, job.machine)
    return _requiring(pod, "NotIn", job.avoided) if job.avoided else pod
