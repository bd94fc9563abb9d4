"""Why Kueue or Volcano holds a job back."""

import contextlib

from trainlane.launch.base import Waiting
from trainlane.launch.kubernetes import states
from trainlane.launch.kubernetes.api import Api, Object, Refused

KUEUE_LABEL = "kueue.x-k8s.io/queue-name"
VOLCANO_ANNOTATION = "scheduling.volcano.sh/queue-name"

_VERSIONS = ("kueue.x-k8s.io/v1beta2", "kueue.x-k8s.io/v1beta1")


def is_suspended(resource: Object) -> bool:
    spec = resource.get("spec", {})
    return bool(spec.get("runPolicy", spec).get("suspend"))


def awaits_gang(resource: Object) -> bool:
    """The training operator notes this time only while it waits for a PodGroup."""
    return "lastReconcileTime" in resource.get("status", {})


def _workload(api: Api, resource: Object) -> Object:
    """Empty where we may not read it, as on OpenShift AI."""
    selector = f"kueue.x-k8s.io/job-uid={resource['metadata'].get('uid')}"
    with contextlib.suppress(Refused):
        for version in _VERSIONS:
            if found := api.find(api.path(version, "workloads"), labelSelector=selector):
                return dict(next(iter(found.get("items") or []), {}))
    return {}


def reason(api: Api, resource: Object, queue: str) -> Waiting:
    """For a job that is suspended."""
    if not queue:
        return Waiting("suspended", is_queued=True)
    workload = _workload(api, resource)
    if workload.get("spec", {}).get("active") is False:
        return Waiting(f"its Workload in {queue} has been deactivated", is_queued=True)
    quota = states.conditions(workload).get("QuotaReserved", {})
    message = quota.get("message", "") if quota.get("status") == "False" else ""
    if "doesn't exist" in message:
        return Waiting(f"{message}. Check cluster.queue", is_queued=True, certain_after=30)
    return Waiting(f"queued in {queue}", is_queued=True, detail=message)
