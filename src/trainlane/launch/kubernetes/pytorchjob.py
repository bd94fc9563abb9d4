"""The training operator's PyTorchJob."""

from trainlane.launch.base import LaunchJob
from trainlane.launch.kubernetes import pod, queues
from trainlane.launch.kubernetes.api import Api, Object

_LABEL = "training.kubeflow.org"


class PyTorchJob:
    kind = "PyTorchJob"
    version = "kubeflow.org/v1"
    plural = "pytorchjobs"
    container = "pytorch"
    operator = "the Kubeflow Training Operator (on OpenShift AI, the `trainingoperator` component)"

    def adapt(self, api: Api, job: LaunchJob) -> None:
        """There is only one form of it."""

    def _template(self, job: LaunchJob) -> Object:
        """The operator gives workers an init container that runs as root, unless the pod is given a UID."""
        template = pod.template(job, self.container)
        spec = template["spec"]
        shared = dict(spec.get("securityContext", {}))
        if "runAsUser" not in shared and shared.pop("runAsNonRoot", False):
            spec["securityContext"] = shared
            for kind in spec.keys() & {"containers", "initContainers"}:
                spec[kind] = [pod.merge({"securityContext": {"runAsNonRoot": True}}, item) for item in spec[kind]]
        return template

    def spec(self, job: LaunchJob) -> Object:
        cluster = job.settings.cluster
        # Containers that restart one by one miss each other at the rendezvous, so we replace whole jobs.
        replicas = {
            role: {"replicas": count, "restartPolicy": "Never", "template": self._template(job)}
            for role, count in (("Master", 1), ("Worker", cluster.nodes - 1))
            if count
        }
        # The operator makes Volcano's PodGroup from this, and not from the pods.
        gang = {"queue": cluster.annotations.get(queues.VOLCANO_ANNOTATION), "priorityClass": cluster.priority_class}
        return {
            "nprocPerNode": str(cluster.processes),
            "runPolicy": {
                "cleanPodPolicy": "Running",  # by default, workers keep their GPUs after the job has ended
                "activeDeadlineSeconds": cluster.deadline_seconds,
                "ttlSecondsAfterFinished": 86400,
                **({"schedulingPolicy": {key: value for key, value in gang.items() if value}} if gang["queue"] else {}),
            },
            "pytorchReplicaSpecs": replicas,
        }

    def suspension(self) -> Object:
        return {"spec": {"runPolicy": {"suspend": True}}}

    def is_ignored(self, resource: Object) -> bool:
        return not resource.get("status")

    def selector(self, job: LaunchJob) -> str:
        return f"{_LABEL}/job-name={job.name}"

    def node_of(self, metadata: Object) -> int:
        labels: dict[str, str] = metadata["labels"]
        return int(labels[f"{_LABEL}/replica-index"]) + (labels[f"{_LABEL}/replica-type"].lower() == "worker")
