"""Creates a job, reads its pods, and removes it.

It polls, with two requests whatever the number of nodes. Unlike a watch, that has nothing to expire or resume.
While all nodes run it asks seldom, as the first news of trouble comes through the workspace.
"""

import contextlib
import functools
import os
import time
from typing import Protocol

from trainlane.errors import InputError, TrainlaneError
from trainlane.launch.base import JobStatus, LaunchJob, NodeStatus, Waiting, for_cluster, job_for
from trainlane.launch.follow import retry
from trainlane.launch.kubernetes import here, pod, states
from trainlane.launch.kubernetes.api import Api, Object, Refused, as_yaml
from trainlane.settings import Settings
from trainlane.workspace import RunFolder
from trainlane.workspace.records import Failure

_EVENT_SECONDS = 5
_CALM_SECONDS = 10


class Kind(Protocol):
    kind: str
    version: str
    plural: str
    container: str
    operator: str

    def adapt(self, api: Api, job: LaunchJob) -> None:
        """Learn what this cluster's version of the kind accepts."""

    def spec(self, job: LaunchJob) -> Object: ...

    def selector(self, job: LaunchJob) -> str:
        """Matches the labels of the job's nodes."""

    def node_of(self, metadata: Object) -> int: ...


class KubernetesLauncher:
    poll_seconds = 1.0

    def __init__(self, kind: Kind, namespace: str) -> None:
        self.name = kind.kind.lower()
        self._kind, self._namespace = kind, namespace
        self._started: dict[tuple[str, int], str] = {}  # the UID of each node's pod, once it has run
        self._warnings: list[Waiting] = []
        self._events_due = float("inf")
        self._pods: dict[int, Object] = {}  # as `status` last saw them
        self._calm_until: dict[str, float] = {}

    @functools.cached_property
    def _api(self) -> Api:
        return Api(self._namespace)

    def _path(self, name: str = "") -> str:
        return self._api.path(self._kind.version, self._kind.plural, name)

    def manifest(self, job: LaunchJob) -> Object:
        cluster = job.settings.cluster
        metadata = {
            "name": job.name,
            "namespace": cluster.namespace,
            "labels": pod.labels(job) | ({"kueue.x-k8s.io/queue-name": cluster.queue} if cluster.queue else {}),
            "annotations": cluster.annotations,
        }
        return {
            "apiVersion": self._kind.version,
            "kind": self._kind.kind,
            "metadata": {key: value for key, value in metadata.items() if value},
            "spec": self._kind.spec(job),
        }

    def render(self, job: LaunchJob) -> str:
        return as_yaml(self.manifest(job))

    def _ownership(self) -> Object:
        """The one addition to what `render` shows: the step's pod takes its job with it."""
        if not here.is_step() or not (own := here.own_pod(self._api)):
            return {}
        metadata = own["metadata"]
        owner = {"apiVersion": "v1", "kind": "Pod", "name": metadata["name"], "uid": metadata["uid"]}
        run_id = {key: value for key, value in metadata.get("labels", {}).items() if key == "pipeline/runid"}
        return {"metadata": {"ownerReferences": [owner | {"blockOwnerDeletion": False}], "labels": run_id}}

    def _create(self, job: LaunchJob, extra: Object, **query: object) -> None:
        try:
            self._kind.adapt(self._api, job)
            manifest = pod.merge(self.manifest(job), extra)
            self._api.request("POST", self._path(), manifest, fieldValidation="Strict", **query)
        except Refused as refusal:
            if refusal.status == 404 and refusal.kind != "namespaces":
                raise TrainlaneError(f"This cluster has no {self._kind.kind}. Install {self._kind.operator}.") from None
            if refusal.status in (400, 422):
                raise InputError(
                    *str(refusal).splitlines(), "Check the cluster settings; `trainlane render` shows the job."
                ) from None
            raise

    def resolve(self, settings: Settings, run: RunFolder) -> Settings:
        settings = here.inherit(for_cluster(settings), run.workspace.root)
        try:
            retry(lambda: self._create(job_for(run.attempt("train-1"), settings), {}, dryRun="All"), 60)
        except Refused as refusal:
            if refusal.status != 409:
                raise
        return settings

    def submit(self, job: LaunchJob) -> None:
        ownership = self._ownership()
        try:
            self._create(job, ownership)
        except Refused as refusal:
            if refusal.status != 409:
                raise
            if ownership:  # or the job would go with the pod of the step that died
                self._api.request("PATCH", self._path(job.name), ownership)
        self._warnings, self._events_due = [], time.monotonic() + _EVENT_SECONDS

    def status(self, job: LaunchJob) -> JobStatus | None:
        folder = job.folder
        has_news = folder.failures() or folder.save_request.exists() or folder.outcome.exists()
        if time.monotonic() < self._calm_until.get(job.name, 0) and not has_news:
            return JobStatus([NodeStatus("running")] * job.settings.cluster.nodes)
        self._calm_until = {}
        return self._ask(job)

    def _find_pods(self, job: LaunchJob) -> dict[int, Object]:
        """Where a pod has been replaced, the first one tells what happened."""
        found = self._api.items("pods", labelSelector=self._kind.selector(job))
        found.sort(key=lambda item: item["metadata"]["creationTimestamp"], reverse=True)
        return {self._kind.node_of(item["metadata"]): item for item in found}

    def _ask(self, job: LaunchJob) -> JobStatus | None:
        resource = self._api.find(self._path(job.name))
        pods = self._pods = self._find_pods(job)
        if resource is None and all(states.is_abandoned(item) for item in pods.values()):
            self._started = {key: uid for key, uid in self._started.items() if key[0] != job.name}
            return None
        files = set(os.listdir(job.folder.path)) if job.folder.path.exists() else set()  # noqa: PTH208
        nodes = [self._node(job, node, pods.get(node), files) for node in range(job.settings.cluster.nodes)]
        conditions = {name: c for name, c in states.conditions(resource or {}).items() if c["status"] == "True"}
        waiting = [pods.get(index) for index, node in enumerate(nodes) if node.state == "waiting"]
        spec = (resource or {}).get("spec", {})
        is_suspended = "Suspended" in conditions or spec.get("runPolicy", spec).get("suspend")
        failure = None
        # While all nodes still run they may be saving, and must be left to finish.
        if {node.state for node in nodes} != {"running"}:
            failure = _job_failure(job, resource, conditions.get("Failed"), nodes)
        elif resource:
            self._calm_until = {job.name: time.monotonic() + _CALM_SECONDS}
        if waiting and is_suspended:
            queue = job.settings.cluster.queue
            return JobStatus(nodes, [Waiting(f"queued in {queue}" if queue else "suspended", is_queued=True)], failure)
        return JobStatus(nodes, self._reasons(job, resource, waiting) if waiting and resource else [], failure)

    def _node(self, job: LaunchJob, node: int, found: Object | None, files: set[str]) -> NodeStatus:
        if job.folder.done(node).name in files:
            return NodeStatus("succeeded")
        started = self._started.get((job.name, node))
        if started and (found is None or found["metadata"]["uid"] != started):
            return NodeStatus("failed", Failure(cause="lost", message="lost its pod, which was deleted", node=node))
        status = states.node_status(found, node, self._kind.container) if found else NodeStatus("waiting")
        if found and status.state != "waiting":
            self._started[job.name, node] = found["metadata"]["uid"]
        return status

    def _reasons(self, job: LaunchJob, resource: Object, pods: list[Object | None]) -> list[Waiting]:
        if time.monotonic() > self._events_due:
            self._events_due = time.monotonic() + _EVENT_SECONDS
            self._warnings = self._events(resource["metadata"])
            if None in pods and not self._warnings:
                self._warnings = [Waiting(f"for pods; if none come, check that {self._kind.operator} is running")]
        reasons = [states.waiting(item, job.settings.cluster) for item in pods if item]
        warnings = [warning for warning in self._warnings if None in pods or warning.certain_after is None]
        return list({waiting.reason: waiting for waiting in (*reasons, *warnings)}.values())

    def _events(self, metadata: Object) -> list[Waiting]:
        """OpenShift AI's runner may not read events, which must do no harm."""
        events = []
        with contextlib.suppress(Refused):
            events = self._api.items("events", fieldSelector="type=Warning")
        ours = (
            event
            for event in events
            if f"{event['involvedObject'].get('name')}-".startswith(f"{metadata['name']}-")
            and event["metadata"]["creationTimestamp"] >= metadata["creationTimestamp"]  # not of an earlier namesake
        )
        return list(filter(None, map(states.warning, ours)))

    def logs(self, job: LaunchJob, node: int) -> str:
        if not (found := self._pods.get(node)):
            return ""
        path = self._api.path("v1", "pods", f"{found['metadata']['name']}/log")
        query = {"container": self._kind.container, "tailLines": 2000, "previous": states.has_restarted(found)}
        return self._api.request("GET", path, None, **query).decode(errors="replace")

    def cancel(self, job: LaunchJob) -> None:
        self._calm_until = {}
        try:
            self._api.request("DELETE", self._path(job.name), {"propagationPolicy": "Background"})
        except Refused as refusal:
            if refusal.status != 404:
                raise


def _job_failure(
    job: LaunchJob, resource: Object | None, failed: Object | None, nodes: list[NodeStatus]
) -> Failure | None:
    if resource is None:
        return Failure(cause="fatal", message=f"Somebody deleted the job {job.name}.")
    if failed is None:
        return None
    if failed.get("reason") == "DeadlineExceeded" or "specified deadline" in failed.get("message", ""):
        limit = job.settings.cluster.deadline_seconds
        return Failure(cause="fatal", message=f"The job ran into cluster.deadline_seconds={limit}. Run it again.")
    if any(node.state == "failed" for node in nodes):
        return None
    return Failure(cause="error", message=f"the operator says: {failed.get('message') or failed.get('reason')}")
