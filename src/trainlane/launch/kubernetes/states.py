"""Reads from a pod how its node is doing: why it waits, or what ended it."""

import re
import signal
from datetime import datetime

from trainlane.launch import diagnose
from trainlane.launch.base import NodeStatus, Waiting
from trainlane.launch.kubernetes.api import Object
from trainlane.settings.sections.cluster import Cluster
from trainlane.workspace.records import STOPPED_EARLY, Cause, Failure

_PASSING_PULL = re.compile(r"time(d )?out|toomanyrequests|too many requests|QPS|\b50[234]\b|EOF|reset by peer", re.I)
_BARE_BACK_OFF = re.compile(r'(Back-off pulling image "[^"]*")?')  # before Kubernetes 1.32 it omits the cause
# The runtime is still relabelling, or handing over, the files of a large PVC.
_PASSING_CREATION = re.compile("deadline exceeded|name is reserved")


def conditions(resource: Object) -> dict[str, Object]:
    return {condition["type"]: condition for condition in resource.get("status", {}).get("conditions") or []}


def _statuses(pod: Object, kind: str) -> list[Object]:
    return list(pod.get("status", {}).get(kind) or [])


def _states(pod: Object, kind: str) -> dict[str, Object]:
    return {status["name"]: status.get("state", {}) for status in _statuses(pod, kind)}


def _state(pod: Object, container: str) -> Object:
    """A TrainJob's runtime may have containers restart. They cannot rejoin, so the earlier end is what counts."""
    status = next((status for status in _statuses(pod, "containerStatuses") if status["name"] == container), {})
    return dict(status.get("lastState") or status.get("state") or {})


def is_abandoned(pod: Object) -> bool:
    """Deleted before its node ran. The operator's init container ignores SIGTERM, so that may linger for minutes."""
    return "deletionTimestamp" in pod["metadata"] and pod.get("status", {}).get("phase") == "Pending"


def has_restarted(pod: Object) -> bool:
    return any(status.get("restartCount") for status in _statuses(pod, "containerStatuses"))


def _unschedulable(message: str, cluster: Cluster) -> Waiting:
    why = re.sub(r" (no new claims to deallocate, )?preemption:.*", "", message).rstrip(".,")
    if missing := re.search(r'persistentvolumeclaim ".*?" not found', message):
        advice = "Create the PVC (`trainlane setup` prints one), or correct its name"
        return Waiting(f"{missing[0]}. {advice}", certain_after=10)
    if "unbound" in message:
        return Waiting(f"a PVC is unbound, so check that its storage class offers ReadWriteMany: {why}")
    if cluster.access_mode == "ReadWriteOnce":
        return Waiting(
            f"unschedulable on the step's own machine, the only one that can mount the ReadWriteOnce PVC: {why}. "
            "To have the steps run where the GPUs are, submit with cluster.access_mode=ReadWriteOnce and "
            "cluster.node_selector"
        )
    # The scheduler says this of a machine that would be too small even when empty.
    is_hopeless = re.search(r"0/(\d+) nodes are available: \1 Preemption is not helpful", message)
    if is_hopeless and "Insufficient" in why and not cluster.autoscaling:
        return Waiting(
            f"unschedulable, as no machine is large enough: {why}. Lower cluster.procs_per_node, cpus or memory, "
            "check tolerations, or set cluster.autoscaling=true if machines are added on demand",
            certain_after=15,
            is_for_a_machine=True,
        )
    return Waiting(f"unschedulable: {why}")


def _container_waits(state: Object, image: str, pull_errors: dict[str, str]) -> Waiting | None:
    reason, message = state.get("reason", ""), state.get("message", "")
    if reason == "ErrImagePull":
        pull_errors[image] = message
    elif reason == "ImagePullBackOff" and _BARE_BACK_OFF.fullmatch(message):
        message = pull_errors.get(image, "")
    if reason in ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName"):
        # Its two states take turns, so the message is not part of what has to last.
        return Waiting(
            f"the image {image} cannot be pulled. Check its name, and cluster.pull_secrets",
            certain_after=None
            if _PASSING_PULL.search(message) or (reason, message) == ("ImagePullBackOff", "")
            else 15,
            detail=message,
        )
    if reason == "CreateContainerError" and _PASSING_CREATION.search(message):
        return Waiting("the container runtime is busy, as when it relabels a PVC with many files", detail=message)
    if reason in ("CreateContainerConfigError", "CreateContainerError"):
        advice = ". The image needs a numeric USER other than 0" if "runAsNonRoot" in message else ""
        return Waiting(f"the container cannot be created{advice}", certain_after=15, detail=message)
    return None


def waiting(pod: Object, cluster: Cluster, pull_errors: dict[str, str]) -> Waiting:
    """`pull_errors` keeps the last one of each image from call to call."""
    if pod["spec"].get("schedulingGates"):
        return Waiting("queued behind a scheduling gate", is_queued=True)
    scheduled = conditions(pod).get("PodScheduled", {})
    if scheduled.get("status") == "False":
        return _unschedulable(scheduled.get("message", ""), cluster)
    if not pod["spec"].get("nodeName"):
        return Waiting("for the scheduler")
    for kind in ("initContainerStatuses", "containerStatuses"):
        for status in _statuses(pod, kind):
            if found := _container_waits(status.get("state", {}).get("waiting", {}), status["image"], pull_errors):
                return found
    if any("running" in state for state in _states(pod, "initContainerStatuses").values()):
        return Waiting("for the master's pod")
    return Waiting("pulling the image and mounting volumes")


def brief(message: str) -> str:
    """An API server that refuses a change quotes the whole object before it gives the cause."""
    return message if len(message) <= 500 else f"{message[:200]} ... {message[-250:]}"


def warning(event: Object) -> Waiting | None:
    """Some causes show in no status."""
    reason, message = event.get("reason", ""), event.get("message", "")
    if missing := re.search(r"cannot find a network-attachment-definition \(.*?\) in namespace \(.*?\)", message):
        return Waiting(f"Multus {missing[0]}. Check network.attachments", certain_after=10)
    if reason in ("FailedMount", "FailedAttachVolume", "FailedCreatePodSandBox"):
        return Waiting(f"a pod cannot be set up ({reason})", detail=message)
    if not reason.startswith("FailedCreate") and not reason.endswith("CreationFailed"):
        return None
    if "exceeded quota" in message:
        return Waiting("for room in the namespace's quota", detail=message)
    if re.search("forbidden|invalid|denied", message):
        return Waiting("the cluster refuses its pods", certain_after=10, detail=brief(message))
    return None


def _failure(pod: Object, container: str) -> tuple[Cause, str, Object] | None:
    status = pod.get("status", {})
    ended = _state(pod, container).get("terminated", {})
    code, message = ended.get("exitCode", 0), ended.get("message", "")
    if ended.get("reason") == "OOMKilled":
        return "host-memory", "its container was killed at its limit (OOMKilled)", ended
    if (disruption := conditions(pod).get("DisruptionTarget", {})).get("reason") == "PreemptionByScheduler":
        return "preempted", f"was pre-empted: {disruption.get('message', '')}", ended
    if reason := status.get("reason") or disruption.get("reason"):
        return "lost", f"was evicted ({reason}): {status.get('message') or disruption.get('message', '')}", ended
    for name, state in _states(pod, "initContainerStatuses").items():
        if state.get("terminated", {}).get("exitCode"):
            if name == "init-pytorch":
                return "unstarted", "gave up waiting for the master's pod to start", state["terminated"]
            return "error", f"its init container {name} failed: {state['terminated'].get('message', '')}", ended
    if ended.get("reason") in ("StartError", "ContainerCannotRun") or "No module named 'trainlane" in message:
        detail = message.strip().rpartition("\n")[2]
        return "fatal", f"The image cannot run the node command: {detail}\nUse an image from `make image`.", ended
    if code == STOPPED_EARLY:
        return None
    if code - 128 in signal.valid_signals():
        return "lost", f"was killed by {signal.strsignal(code - 128)} (exit code {code})", ended
    known = diagnose.from_log(0, message or f"its pod exited with code {code}")
    return known.cause, known.message, ended


def node_status(pod: Object, node: int, container: str) -> NodeStatus:
    state = _state(pod, container)
    if state.get("terminated", {}).get("exitCode") == 0:
        return NodeStatus("succeeded")
    if "terminated" not in state and pod.get("status", {}).get("phase") != "Failed":
        return NodeStatus("running" if "running" in state else "waiting")
    if not (found := _failure(pod, container)):
        return NodeStatus("failed")
    cause, message, ended = found
    when = datetime.fromisoformat(ended["finishedAt"]).timestamp() if ended.get("finishedAt") else 0
    host = " on ".join(filter(None, (pod["metadata"]["name"], pod["spec"].get("nodeName"))))
    return NodeStatus("failed", Failure(cause=cause, message=message, node=node, host=host, time=when))
