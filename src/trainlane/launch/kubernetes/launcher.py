"""Creates a job, reads its pods, and removes it.

It polls, with two requests whatever the number of nodes. Unlike a watch, that has nothing to expire or resume.
While all nodes run it asks seldom, as the first news of trouble comes through the workspace.
"""

import contextlib
import dataclasses
import functools
import json
import os
import time
from pathlib import Path
from typing import Protocol

from trainlane.errors import InputError, TrainlaneError
from trainlane.launch.base import JobStatus, LaunchJob, NodeStatus, Unreachable, Waiting, for_cluster, job_for
from trainlane.launch.follow import retry
from trainlane.launch.kubernetes import claims, here, pod, queues, states
from trainlane.launch.kubernetes.api import Api, Object, Refused, as_yaml, own_namespace
from trainlane.settings import Settings
from trainlane.workspace import RunFolder
from trainlane.workspace.records import Failure

_EVENT_SECONDS = 5
_CALM_SECONDS = 10
_IGNORED_SECONDS = 120


class NotQueued(InputError):
    """Kueue does not manage this kind of job here."""


class Kind(Protocol):
    kind: str
    version: str
    plural: str
    container: str
    operator: str

    def adapt(self, api: Api, job: LaunchJob) -> None:
        """Learn what this cluster's version of the kind accepts."""

    def spec(self, job: LaunchJob) -> Object: ...

    def suspension(self) -> Object:
        """What to merge into a job."""

    def is_ignored(self, resource: Object) -> bool:
        """Whether the operator has yet to show that it knows of the job."""

    def selector(self, job: LaunchJob) -> str:
        """Matches the labels of the job's nodes."""

    def node_of(self, metadata: Object) -> int: ...


class KubernetesLauncher:
    poll_seconds = 1.0

    def __init__(self, kind: Kind, namespace: str) -> None:
        self.name = kind.kind.lower()
        self._kind, self._namespace = kind, namespace
        self._started: dict[tuple[Path, int], str] = {}  # the UID of each attempt's pods, once they have run
        self._attempt_of: dict[str, dict[str, Path]] = {}  # by the job's name and the pod's UID
        self._pull_errors: dict[str, str] = {}
        self._warnings: list[Waiting] = []
        self._queued: tuple[float, Waiting] | None = None  # with when it was asked for
        self._events_due = float("inf")
        self._pods: dict[int, Object] = {}  # as `status` last saw them
        self._calm_until: dict[str, float] = {}
        self._is_disrupted = False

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
            "labels": pod.labels(job) | ({queues.KUEUE_LABEL: cluster.queue} if cluster.queue else {}),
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
        """The step's workflow takes the job with it. The step's own pod may go at any time, and Retry deletes it."""
        if not here.is_step() or not (own := here.own_pod(self._api)):
            return {}
        metadata = own["metadata"]
        owners = [
            owner | {"blockOwnerDeletion": False, "controller": False} for owner in metadata.get("ownerReferences", [])
        ]
        run_id = {key: value for key, value in metadata.get("labels", {}).items() if key == "pipeline/runid"}
        return {"metadata": {"ownerReferences": owners or None, "labels": run_id}}

    def is_evicting_us(self) -> bool:
        """KFP's Terminate leaves the pod in place. If we cannot tell, stopping loses nothing."""
        if not here.is_step() or own_namespace() != self._api.namespace:
            return False
        with contextlib.suppress(Unreachable, Refused):
            own = here.own_pod(self._api)
            self._is_disrupted = own is not None and here.is_disrupted(own)
            return own is None or self._is_disrupted or "deletionTimestamp" in own["metadata"]
        return False

    def disown(self, job: LaunchJob) -> None:
        """A failed workflow is removed within a day. A pod that was simply deleted may be going with its workflow."""
        if self._is_disrupted:
            self._api.request("PATCH", self._path(job.name), {"metadata": {"ownerReferences": None}})
        self._delete(_placeholder(job))

    def has_spare_node(self, job: LaunchJob) -> bool:
        """Steps may not read the machines, so the scheduler is asked: with a job of one node that does nothing."""
        spare = _placeholder(job)
        if self._api.find(self._path(spare.name)) is None:
            self._create(spare, self._additions(spare))
        pods = self._api.items("pods", labelSelector=self._kind.selector(spare))
        return any(item["spec"].get("nodeName") for item in pods)

    def _additions(self, job: LaunchJob) -> Object:
        """To what `render` shows. Only Kueue can start a job that is made suspended."""
        return self._ownership() | (self._kind.suspension() if job.settings.cluster.queue else {})

    def _create(self, job: LaunchJob, extra: Object, **query: object) -> Object:
        if job.settings.cluster.access_mode == claims.ONCE and (own := here.own_pod(self._api)):
            job = dataclasses.replace(job, machine=own["spec"]["nodeName"])
        try:
            self._kind.adapt(self._api, job)
            manifest = pod.merge(self.manifest(job), extra)
            return dict(
                json.loads(self._api.request("POST", self._path(), manifest, fieldValidation="Strict", **query))
            )
        except Refused as refusal:
            if refusal.status == 404 and refusal.kind != "namespaces":
                raise TrainlaneError(f"This cluster has no {self._kind.kind}. Install {self._kind.operator}.") from None
            if refusal.status in (400, 422):
                raise InputError(
                    *str(refusal).splitlines(), "Check the cluster settings; `trainlane render` shows the job."
                ) from None
            raise

    def resolve(self, settings: Settings, run: RunFolder) -> Settings:
        settings = claims.settled(here.inherit(for_cluster(settings), run.workspace.root))
        job = job_for(run.attempt("train-1"), settings)
        trial = dataclasses.replace(job, name=f"{job.name.removesuffix('-1')}-0")  # no attempt has this name
        accepted = retry(lambda: self._create(trial, {}, dryRun="All"), 60)
        if settings.cluster.queue and not queues.is_suspended(accepted):
            raise NotQueued(
                f"Kueue does not manage a {self._kind.kind} in {self._api.namespace}, so the job would bypass the "
                f"queue {settings.cluster.queue}.",
                "Have Kueue's integration for that kind turned on for this namespace, or unset cluster.queue.",
            )
        return settings

    def submit(self, job: LaunchJob) -> None:
        additions = self._additions(job)
        try:
            self._create(job, additions)
        except Refused as refusal:
            if refusal.status != 409:
                raise
            if "metadata" in additions:  # it may have been another run's, or nobody's
                self._api.request("PATCH", self._path(job.name), {"metadata": additions["metadata"]})
        self._warnings, self._events_due = [], time.monotonic() + _EVENT_SECONDS
        self._calm_until, self._queued = {}, None

    def status(self, job: LaunchJob) -> JobStatus | None:
        folder = job.folder
        has_news = folder.failures() or folder.save_request.exists() or folder.outcome.exists()
        if time.monotonic() < self._calm_until.get(job.name, 0) and not has_news:
            return JobStatus([NodeStatus("running")] * job.settings.cluster.nodes)
        self._calm_until = {}
        return self._ask(job)

    def _find_pods(self, job: LaunchJob) -> dict[int, Object]:
        """Where a pod has been replaced, the first one tells what happened.

        A job that its queue has suspended may still have the pods of its earlier attempt."""
        found, attempt = self._api.items("pods", labelSelector=self._kind.selector(job)), job.folder.path
        owners = self._attempt_of.setdefault(job.name, {})
        found = [item for item in found if owners.setdefault(item["metadata"]["uid"], attempt) == attempt]
        found.sort(key=lambda item: item["metadata"]["creationTimestamp"], reverse=True)
        return {self._kind.node_of(item["metadata"]): item for item in found}

    def _ask(self, job: LaunchJob) -> JobStatus | None:
        resource = self._api.find(self._path(job.name))
        pods = self._pods = self._find_pods(job)
        if resource is None and all(states.is_abandoned(item) for item in pods.values()):
            self._started = {key: uid for key, uid in self._started.items() if key[0] != job.folder.path}
            return None
        files = set(os.listdir(job.folder.path)) if job.folder.path.exists() else set()  # noqa: PTH208
        nodes = [self._node(job, node, pods.get(node), files) for node in range(job.settings.cluster.nodes)]
        conditions = {name: c for name, c in states.conditions(resource or {}).items() if c["status"] == "True"}
        waiting = [pods.get(index) for index, node in enumerate(nodes) if node.state == "waiting"]
        is_suspended = bool(resource) and ("Suspended" in conditions or queues.is_suspended(resource or {}))
        failure = None
        # While all nodes still run they may be saving, and must be left to finish.
        if {node.state for node in nodes} != {"running"}:
            failure = _job_failure(job, resource, conditions.get("Failed"), nodes)
        elif resource:
            self._calm_until = {job.name: time.monotonic() + _CALM_SECONDS}
        reasons = []
        if waiting and resource:
            reasons = [self._in_queue(job, resource)] if is_suspended else self._reasons(job, resource, waiting)
        return JobStatus(nodes, reasons, failure, is_suspended and "Failed" not in conditions)

    def _in_queue(self, job: LaunchJob, resource: Object) -> Waiting:
        if self._queued is None or time.monotonic() - self._queued[0] > _CALM_SECONDS:
            self._queued = time.monotonic(), queues.reason(self._api, resource, job.settings.cluster.queue)
        return self._queued[1]

    def _node(self, job: LaunchJob, node: int, found: Object | None, files: set[str]) -> NodeStatus:
        if job.folder.done(node).name in files:
            return NodeStatus("succeeded")
        started = self._started.get((job.folder.path, node))
        if started and (found is None or found["metadata"]["uid"] != started):
            return NodeStatus("failed", Failure(cause="lost", message="lost its pod, which was deleted", node=node))
        status = states.node_status(found, node, self._kind.container) if found else NodeStatus("waiting")
        if found and status.state != "waiting":
            self._started[job.folder.path, node] = found["metadata"]["uid"]
        return dataclasses.replace(status, machine=found["spec"].get("nodeName", "") if found else "")

    def _reasons(self, job: LaunchJob, resource: Object, pods: list[Object | None]) -> list[Waiting]:
        if time.monotonic() > self._events_due:
            self._events_due = time.monotonic() + _EVENT_SECONDS
            events = self._events(resource["metadata"])
            self._warnings = events or ([self._without_pods(resource, events is not None)] if None in pods else [])
        reasons = [states.waiting(item, job.settings.cluster, self._pull_errors) for item in pods if item]
        warnings = [w for w in self._warnings if None in pods or w.certain_after is None or "Multus" in w.reason]
        return list({waiting.reason: waiting for waiting in (*reasons, *warnings)}.values())

    def _without_pods(self, resource: Object, has_no_events: bool) -> Waiting:
        """An operator whose pods are refused writes only an event, and no status."""
        if queues.awaits_gang(resource) and not self._pods:
            return Waiting("for the gang scheduler to admit the job's PodGroup", is_queued=True)
        is_ignored = has_no_events and not self._pods and self._kind.is_ignored(resource)
        return Waiting(
            f"for pods; if none come, check that {self._kind.operator} is running, or choose another cluster.launcher",
            certain_after=_IGNORED_SECONDS if is_ignored else None,
        )

    def _events(self, metadata: Object) -> list[Waiting] | None:
        """None where we may not read them, as on OpenShift AI."""
        try:
            events = self._api.items("events", fieldSelector="type=Warning")
        except Refused:
            return None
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
        self._delete(job)
        if job.settings.cluster.min_nodes:
            self._delete(_placeholder(job))

    def _delete(self, job: LaunchJob) -> None:
        try:
            self._api.request("DELETE", self._path(job.name), {"propagationPolicy": "Background"})
        except Refused as refusal:
            if refusal.status != 404:
                raise


def _placeholder(job: LaunchJob) -> LaunchJob:
    settings = job.settings.replace(cluster={"nodes": 1, "min_nodes": None})
    return dataclasses.replace(job, name=f"{job.name}-spare", settings=settings, is_placeholder=True)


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
    return Failure(
        cause="error", message=f"the operator says: {states.brief(failed.get('message') or failed.get('reason', ''))}"
    )
