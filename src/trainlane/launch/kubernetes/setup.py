"""What a namespace needs once: the workspace's claim, and the least that the steps must be allowed."""

from collections.abc import Sequence

from trainlane.launch.kubernetes.api import Object

_NAME = "trainlane"


def objects(
    *, namespace: str, volume: str, size: str, storage_class: str, accounts: Sequence[str], secrets: Sequence[str]
) -> list[Object]:
    """Without `accounts`, the Role is bound to a new one. Only the named secrets can be read."""

    def made(version: str, kind: str, name: str, **fields: object) -> Object:
        metadata = {"name": name} | ({"namespace": namespace} if namespace else {})
        return {"apiVersion": version, "kind": kind, "metadata": metadata, **fields}

    def rule(group: str, resource: str, *verbs: str) -> Object:
        return {"apiGroups": [group], "resources": [resource], "verbs": list(verbs)}

    claim: Object = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": size}}}
    if storage_class:
        claim["storageClassName"] = storage_class
    rules = [
        rule("kubeflow.org", "pytorchjobs", "create", "get", "patch", "delete"),
        rule("", "pods", "get", "list"),
        rule("", "pods/log", "get"),
        rule("", "events", "list"),
    ]
    if secrets:
        rules.append(rule("", "secrets", "get") | {"resourceNames": list(secrets)})
    rbac = "rbac.authorization.k8s.io"
    return [
        made("v1", "PersistentVolumeClaim", volume, spec=claim),
        *([] if accounts else [made("v1", "ServiceAccount", _NAME)]),
        made(f"{rbac}/v1", "Role", _NAME, rules=rules),
        made(
            f"{rbac}/v1",
            "RoleBinding",
            _NAME,
            roleRef={"apiGroup": rbac, "kind": "Role", "name": _NAME},
            subjects=[{"kind": "ServiceAccount", "name": account} for account in accounts or [_NAME]],
        ),
    ]
