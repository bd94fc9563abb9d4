"""Kubeflow Trainer's TrainJob: a runtime's pod, with as much of ours laid over it as the cluster's release allows."""

from dataclasses import dataclass

from trainlane import console
from trainlane.errors import InputError
from trainlane.launch.base import LaunchJob
from trainlane.launch.kubernetes import pod
from trainlane.launch.kubernetes.api import Api, Object, Refused

VERSION = "trainer.kubeflow.org/v1alpha1"
OWN_RUNTIME = "trainlane"

_NODE = "node"  # what a runtime must call both its trainer's job and its container
_STOCK_RUNTIME = "torch-distributed"
_IN_TRAINER = {"image": "image", "command": "command", "args": "args", "env": "env", "resources": "resourcesPerNode"}
_IN_FOLDER = ["sh", "-c", 'cd "$0" && exec "$@"']
_PATH_TO_POD = {
    "podTemplateOverrides": ["spec"],
    "runtimePatches": ["trainingRuntimeSpec", "template", "spec", "replicatedJobs", *["template", "spec"] * 2],
}
# Ours, not the user's: a job does its work without them.
_DISPENSABLE = (
    "automountServiceAccountToken",
    "enableServiceLinks",
    "terminationMessagePolicy",
    "terminationGracePeriodSeconds",
)
_SOURCES = {"envFrom": "cluster.secrets", "priorityClassName": "cluster.priority_class"}


@dataclass(frozen=True)
class _Form:
    """What a release lets a TrainJob say. The defaults are those of 2.3."""

    overrides: str = "runtimePatches"
    has_deadline: bool = True
    pod_fields: tuple[str, ...] = (
        *("affinity", "containers", "imagePullSecrets", "initContainers", "nodeSelector", "schedulingGates"),
        *("securityContext", "serviceAccountName", "terminationGracePeriodSeconds", "tolerations", "volumes"),
    )
    container_fields: tuple[str, ...] = ("name", "securityContext", "volumeMounts")


def _fields(schema: Object, *path: str) -> Object:
    for name in path:
        schema = schema["properties"][name]
        schema = schema.get("items", schema)
    return dict(schema["properties"])


def _form_of(schema: Object) -> _Form:
    spec = _fields(schema, "spec")
    overrides = next((name for name in reversed(_PATH_TO_POD) if name in spec), None)
    if overrides is None:
        raise InputError("This cluster's TrainJob is too old. Install Kubeflow Trainer 2.1 or later.")
    path = ("spec", overrides, *_PATH_TO_POD[overrides])
    return _Form(
        overrides, "activeDeadlineSeconds" in spec, (*_fields(schema, *path),), (*_fields(schema, *path, "containers"),)
    )


def _carried(fields: Object, allowed: tuple[str, ...], security: Object) -> Object:
    """The fields that a TrainJob can carry. One that the user asked for is never dropped."""
    for name, value in fields.items():
        if name not in (*allowed, *_DISPENSABLE) and (name, value) != ("securityContext", security):
            other = ", network.capabilities or the step's own user" if name == "securityContext" else ""
            source = _SOURCES.get(name, f"cluster.pod_patch{other}")
            raise InputError(
                f"A TrainJob cannot set {name}, which {source} asks for. "
                "Unset that, put the field in a TrainingRuntime, and name it in cluster.runtime."
            )
    return {name: value for name, value in fields.items() if name in allowed}


def runtime_spec() -> Object:
    """For what no TrainJob can say, or not in every release: pods that never restart singly, and have time to save."""
    container = {
        "name": _NODE,
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": pod.CONTAINER_SECURITY,
    }
    spec = {
        "containers": [container],
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 3600,  # the nodes themselves keep to cluster.grace_seconds
        "securityContext": pod.POD_SECURITY,
        "enableServiceLinks": False,
    }
    job = {
        "metadata": {"labels": {"trainer.kubeflow.org/trainjob-ancestor-step": "trainer"}},
        "spec": {"backoffLimit": 0, "template": {"spec": spec}},
    }
    return {
        "mlPolicy": {"numNodes": 1, "torch": {}},
        "template": {"spec": {"replicatedJobs": [{"name": _NODE, "template": job}]}},
    }


class TrainJob:
    kind = "TrainJob"
    version = VERSION
    plural = "trainjobs"
    container = _NODE
    operator = "Kubeflow Trainer (on OpenShift AI, the `trainer` component)"

    def __init__(self) -> None:
        self._form = _Form()
        self._runtime: Object = {}

    def adapt(self, api: Api, job: LaunchJob) -> None:
        if self._runtime:
            return
        # Unlike the CRD itself, its OpenAPI document is open to every account.
        schemas = (api.find(f"/openapi/v3/apis/{VERSION}") or {}).get("components", {}).get("schemas", {})
        if not (schema := schemas.get("org.kubeflow.trainer.v1alpha1.TrainJob")):
            raise Refused(404, "no schema")
        self._form = _form_of(schema)
        name = job.settings.cluster.runtime
        if api.find(api.path(VERSION, "trainingruntimes", name or OWN_RUNTIME)):
            self._runtime = {"kind": "TrainingRuntime", "name": name or OWN_RUNTIME}
            return
        self._runtime = _cluster_runtime(job)
        if not name and (job.settings.cluster.queue or "terminationGracePeriodSeconds" not in self._form.pod_fields):
            where = "in a queue" if job.settings.cluster.queue else "under this release of Kubeflow Trainer"
            console.warn(
                f"{where}, nodes have only 30 s to save when they are stopped; "
                "the runtime that `trainlane setup --trainjob` prints lifts that limit"
            )

    def spec(self, job: LaunchJob) -> Object:
        cluster, form = job.settings.cluster, self._form
        template = pod.template(job, _NODE)
        container, *others = template["spec"]["containers"]
        if others:
            raise InputError(
                f"A TrainJob cannot add the container '{others[0]['name']}' that cluster.pod_patch names. "
                f"The nodes' own is '{_NODE}'."
            )
        names = [mount["name"] for mount in container["volumeMounts"]]
        if twice := [mount["mountPath"] for mount in container["volumeMounts"] if names.count(mount["name"]) > 1]:
            raise InputError(
                f"A TrainJob cannot mount one volume twice, as at {twice[0]} and {twice[1]}. "
                "Use one of these paths, or cluster.launcher=pytorchjob."
            )
        if cluster.queue:  # Kueue drops it on admitting the job, and JobSet refuses that as a change
            template["spec"].pop("terminationGracePeriodSeconds", None)
        if folder := container.pop("workingDir", ""):  # no release has a field for it
            container["command"] = [*_IN_FOLDER, pod.literal(str(folder)), *container["command"]]
        trainer = {key: container.pop(name) for name, key in _IN_TRAINER.items() if name in container}
        template["spec"] = _carried(template["spec"], form.pod_fields, pod.POD_SECURITY) | {
            "containers": [_carried(container, form.container_fields, pod.CONTAINER_SECURITY)]
        }
        if form.overrides == "runtimePatches":
            jobs = {"replicatedJobs": [{"name": _NODE, "template": {"spec": {"template": template}}}]}
            patch: Object = {"manager": "trainlane/launcher", "trainingRuntimeSpec": {"template": {"spec": jobs}}}
        else:
            patch = {"targetJobs": [{"name": _NODE}], **template}
        return {
            "runtimeRef": self._runtime or _cluster_runtime(job),
            **({"activeDeadlineSeconds": cluster.deadline_seconds} if form.has_deadline else {}),
            "trainer": {"numNodes": cluster.nodes, "numProcPerNode": cluster.processes, **trainer},
            form.overrides: [patch],
        }

    def suspension(self) -> Object:
        return {"spec": {"suspend": True}}

    def is_ignored(self, resource: Object) -> bool:
        return False  # one that is attended to may have no status either

    def selector(self, job: LaunchJob) -> str:
        return f"jobset.sigs.k8s.io/jobset-name={job.name},jobset.sigs.k8s.io/replicatedjob-name={_NODE}"

    def node_of(self, metadata: Object) -> int:
        return int(metadata["annotations"]["batch.kubernetes.io/job-completion-index"])


def _cluster_runtime(job: LaunchJob) -> Object:
    return {"kind": "ClusterTrainingRuntime", "name": job.settings.cluster.runtime or _STOCK_RUNTIME}
