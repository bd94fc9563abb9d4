"""What a namespace needs once: the workspace's PVC, and the least that the steps must be allowed."""

import re
from collections.abc import Mapping, Sequence

from trainlane.errors import InputError
from trainlane.launch.kubernetes import claims, pod, trainjob
from trainlane.launch.kubernetes.api import Object

_NAME = "trainlane"
_LABEL = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"


def _check(namespace: str, size: str, names: Mapping[str, Sequence[str]]) -> None:
    """`kubectl apply` would refuse one object, and leave the others applied."""
    dotted = rf"{_LABEL}(\.{_LABEL})*"
    wrong = [(flag, name) for flag in names for name in names[flag] if not re.fullmatch(dotted, name)]
    if namespace and not re.fullmatch(_LABEL, namespace):
        wrong.append(("--namespace", namespace))
    if wrong:
        raise InputError(f"{wrong[0][0]} is '{wrong[0][1]}'. Kubernetes takes lower-case letters, digits and '-'.")
    if not re.fullmatch(r"\d+(\.\d+)?([KMGTP]i|[kMGTP])", size):
        raise InputError(f"--size is '{size}'. Write it as Kubernetes does, such as 200Gi or 2T.")


def _preparation(volume: str, image: str) -> Object:
    """A new PVC often belongs to root alone, and KFP gives its steps no fsGroup. One that is in use is left as it is.

    The pod names no user, so it is root's except on OpenShift, which makes the PVC writable in its own way.
    """
    script = 'cd /workspace && { [ -n "$(ls -A | grep -vx lost+found)" ] || chmod 2777 . || [ -w . ]; }'
    container = {
        "name": "prepare",
        "image": image,
        "command": ["sh", "-c", pod.literal(script)],
        "resources": {"limits": {"cpu": "100m", "memory": "64Mi"}},
        "securityContext": pod.CONTAINER_SECURITY,
        "volumeMounts": [{"name": "workspace", "mountPath": "/workspace"}],
    }
    spec = {
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "containers": [container],
        "volumes": [{"name": "workspace", "persistentVolumeClaim": {"claimName": volume}}],
    }
    template = {"metadata": {"annotations": {"sidecar.istio.io/inject": "false"}}, "spec": spec}
    return {"backoffLimit": 1, "activeDeadlineSeconds": 3600, "ttlSecondsAfterFinished": 600, "template": template}


def objects(
    *,
    namespace: str,
    volume: str,
    size: str,
    storage_class: str,
    accounts: Sequence[str],
    secrets: Sequence[str],
    runtime: bool = False,
    shell_image: str,
    image: str = "",
    access_mode: str = claims.MANY,
) -> list[Object]:
    """Without `accounts`, the Role is bound to a new one. Only the named secrets can be read.

    The TrainingRuntime comes only on request, as a cluster without Kubeflow Trainer would refuse it.
    """
    _check(namespace, size, {"--volume": [volume], "--service-account": accounts, "--secret": secrets})

    def made(version: str, kind: str, name: str, **fields: object) -> Object:
        metadata = {"name": name} | ({"namespace": namespace} if namespace else {})
        return {"apiVersion": version, "kind": kind, "metadata": metadata, **fields}

    def rule(group: str, resource: str, *verbs: str) -> Object:
        return {"apiGroups": [group], "resources": [resource], "verbs": list(verbs)}

    if access_mode not in (claims.MANY, claims.ONCE):
        raise InputError(f"--access-mode is '{access_mode}'. It should be {claims.MANY} or {claims.ONCE}.")
    notes = {claims.ACCOUNT: next(iter(accounts), _NAME)} | ({claims.IMAGE: image} if image else {})
    claim: Object = {"accessModes": [access_mode], "resources": {"requests": {"storage": size}}}
    if storage_class:
        claim["storageClassName"] = storage_class
    rules = [
        rule("kubeflow.org", "pytorchjobs", "create", "get", "patch", "delete"),
        rule("trainer.kubeflow.org", "trainjobs", "create", "get", "patch", "delete"),
        rule("trainer.kubeflow.org", "trainingruntimes", "get"),
        rule("", "pods", "get", "list"),
        rule("", "pods/log", "get"),
        rule("", "persistentvolumeclaims", "get"),
        rule("", "events", "list"),
        rule("kueue.x-k8s.io", "workloads", "list"),
    ]
    if secrets:
        rules.append(rule("", "secrets", "get") | {"resourceNames": list(secrets)})
    runtimes = [made(trainjob.VERSION, "TrainingRuntime", trainjob.OWN_RUNTIME, spec=trainjob.runtime_spec())]
    rbac = "rbac.authorization.k8s.io"
    return [
        pod.merge(made("v1", "PersistentVolumeClaim", volume, spec=claim), {"metadata": {"annotations": notes}}),
        made("batch/v1", "Job", f"prepare-{volume}"[:52].rstrip(".-"), spec=_preparation(volume, shell_image)),
        *([] if accounts else [made("v1", "ServiceAccount", _NAME)]),
        made(f"{rbac}/v1", "Role", _NAME, rules=rules),
        made(
            f"{rbac}/v1",
            "RoleBinding",
            _NAME,
            roleRef={"apiGroup": rbac, "kind": "Role", "name": _NAME},
            subjects=[{"kind": "ServiceAccount", "name": account} for account in accounts or [_NAME]],
        ),
        *(runtimes if runtime else []),
    ]
