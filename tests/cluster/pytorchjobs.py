"""A fake for the training operator 1.9, for jobs with a master whose pods never restart."""

import calendar
import contextlib
import copy
import time

from tests.cluster.api import BUSYBOX, Refused
from tests.cluster.controller import Controller, holds, now
from tests.cluster.project import restricted

PREFIX = "training.kubeflow.org"


def replicas(job):
    """Each pod's name, role and index, in the order of the nodes' ranks. This checks what the webhook would."""
    name, specs = job["metadata"]["name"], job["spec"]["pytorchReplicaSpecs"]
    assert specs.keys() <= {"Master", "Worker"} and specs["Master"]["replicas"] == 1
    for spec in specs.values():
        assert spec["replicas"] >= 1 and spec["restartPolicy"] == "Never"
        assert any(container["name"] == "pytorch" for container in spec["template"]["spec"]["containers"])
    return [(f"{name}-{role.lower()}-{n}", role, n) for role in sorted(specs) for n in range(specs[role]["replicas"])]


class PyTorchJobs(Controller):
    version, kind, job_label = "kubeflow.org/v1", "PyTorchJob", f"{PREFIX}/job-name"

    def suspension(self, value):
        return {"spec": {"runPolicy": {"suspend": value}}}

    def reconcile(self, job, pods):
        name, policy = job["metadata"]["name"], job["spec"].get("runPolicy", {})
        phases = {pod: pods[pod]["status"]["phase"] for pod in pods}
        self.set_condition(job, "Created", f"PyTorchJob {name} is created.", startTime=now())
        if holds(job, "Succeeded") or holds(job, "Failed"):
            doomed = {"None": (), "Running": ("Pending", "Running"), "All": phases.values()}
            self._remove(pod for pod in pods if phases[pod] in doomed[policy.get("cleanPodPolicy", "None")])
        elif policy.get("suspend"):
            self._remove(pods)
            self.set_condition(job, "Running", f"PyTorchJob {name} is suspended.", False)
            self.set_condition(job, "Suspended", f"PyTorchJob {name} is suspended.")
        else:
            self.set_condition(job, "Suspended", f"PyTorchJob {name} is resumed.", False, startTime=now())
            started = calendar.timegm(time.strptime(job["status"]["startTime"], "%Y-%m-%dT%H:%M:%SZ"))
            if time.time() - started >= policy.get("activeDeadlineSeconds", float("inf")):
                self._remove(pods)
                self._end(job, "Failed", f"Job {name} has failed because it was active longer than specified deadline")
            else:
                self._run(job, phases)

    def _run(self, job, phases):
        name, nodes = job["metadata"]["name"], replicas(job)
        for rank, (pod, _, _) in enumerate(nodes):
            if pod not in phases:  # also one that somebody has deleted
                self._start(job, rank)
        master = phases.get(nodes[0][0])
        failed = [role for pod, role, _ in nodes if phases.get(pod) == "Failed"]
        if master == "Succeeded":
            self._end(job, "Succeeded", f"PyTorchJob {name} is successfully completed.")
        elif failed:
            count = failed.count(failed[0])
            self._end(job, "Failed", f"PyTorchJob {name} is failed because {count} {failed[0]} replica(s) failed.")
        elif master == "Running":
            self.set_condition(job, "Running", f"PyTorchJob {name} is running.")

    def _end(self, job, kind, message):
        self.set_condition(job, "Running", message, False)
        self.set_condition(job, kind, message, completionTime=now())

    def _remove(self, pods):
        for pod in pods:
            self.api.delete(self.project.path("Pod", pod))
            self.api.delete(self.project.path("Service", pod))

    def _start(self, job, rank):
        metadata, spec = self.pod(job, rank)
        self.create_pod(job, metadata, spec)
        selector = {key: value for key, value in metadata["labels"].items() if key.startswith(PREFIX)}
        service = {"clusterIP": "None", "selector": selector, "ports": [{"name": "pytorchjob-port", "port": 23456}]}
        metadata = self.owned(job, {"name": metadata["name"], "labels": selector})
        with contextlib.suppress(Refused):  # a replaced pod has its service already
            self.project.create({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": service})

    def pod(self, job, rank):
        """The metadata and the spec of one node's pod."""
        nodes, specs = replicas(job), job["spec"]["pytorchReplicaSpecs"]
        (name, role, index), master = nodes[rank], nodes[0][0]
        template = copy.deepcopy(specs[role]["template"])
        metadata, spec = template.get("metadata", {}), template["spec"]
        labels = {
            self.job_label: job["metadata"]["name"],
            f"{PREFIX}/operator-name": "pytorchjob-controller",
            f"{PREFIX}/replica-type": role.lower(),
            f"{PREFIX}/replica-index": str(index),
        }
        ports = [port for c in specs["Master"]["template"]["spec"]["containers"] for port in c.get("ports", [])]
        port = next((port["containerPort"] for port in ports if port.get("name") == "pytorchjob-port"), 23456)
        processes = job["spec"].get("nprocPerNode", "auto")
        variables = {
            "PYTHONUNBUFFERED": 1,
            "MASTER_PORT": port,
            "PET_MASTER_PORT": port,
            "MASTER_ADDR": master,
            "PET_MASTER_ADDR": master,
            "WORLD_SIZE": len(nodes) * (int(processes) if processes.isdigit() else 1),
            "RANK": rank,
            "PET_NODE_RANK": rank,
            "PET_NPROC_PER_NODE": processes,
            "PET_NNODES": len(nodes),
        }
        for container in spec["containers"]:
            container.setdefault("env", []).extend({"name": key, "value": str(v)} for key, v in variables.items())
        if role == "Worker":
            spec.setdefault("initContainers", []).append(self._waiter(master))
        metadata |= {"name": name, "labels": metadata.get("labels", {}) | labels}
        return metadata, spec | {"restartPolicy": "Never"}

    def _waiter(self, master):
        """The operator's init container, with BusyBox for Alpine. Its nslookup needs the full name."""
        lookup = f"nslookup -type=a {master}.{self.project.name}.svc.cluster.local"
        container = {
            "name": "init-pytorch",
            "image": BUSYBOX,
            "resources": {"limits": {"cpu": "100m", "memory": "20Mi"}, "requests": {"cpu": "50m", "memory": "10Mi"}},
            "command": ["sh", "-c", f"for i in $(seq 100); do {lookup} && exit; sleep 2; done; exit 1"],
        }
        container = restricted({"containers": [container]})["containers"][0]
        container["securityContext"]["runAsNonRoot"] = True  # as OpenShift adds it
        return container
