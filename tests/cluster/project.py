"""A namespace as OpenShift would give it to a user: the restricted pod policy, and a random UID in group 0."""

import contextlib
import copy
import random
import re
import secrets
import stat

import psutil
import yaml

from tests.cluster.api import BUSYBOX, IMAGE, SERVER, Refused, path_of, state, wait_for
from trainlane import client
from trainlane.workspace import Workspace

ACCOUNT = CLAIM = "trainlane"
SECRET = "data-connection"


def restricted(pod):
    """Fill in what OpenShift would, for a pod that is not of Trainlane's making. Ours must pass as they are."""
    for container in pod["containers"]:
        container["securityContext"] = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    return pod | {"securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}}


def brief(log):
    return re.sub(r"(?ms)^\[KFP Executor.*^}\n", "", log)[-3000:]


class Project:
    policy, mode, annotations = "restricted", 0o2775, (("openshift.io/scc", "restricted-v2"),)
    access_mode = "ReadWriteMany"

    def __init__(self, api):
        self.api = api
        self.name = f"test-{secrets.token_hex(4)}"
        self.uid = random.randrange(1_000_000_000, 1_001_000_000)
        self.space = Workspace.at(state() / "volumes" / self.name)
        labels = {"pod-security.kubernetes.io/enforce": self.policy}
        api.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": self.name, "labels": labels}})
        wait_for(lambda: api.get(self.path("ServiceAccount", "default")))

    def path(self, kind, name="", version="v1"):
        return path_of(version, kind, self.name, name)

    def create(self, thing, **query):
        return self.api.create(thing, self.name, **query)

    def set_up(self):
        """Apply what `trainlane setup` prints, and give its claim a folder."""
        options = {"trainjob": True, "shell_image": BUSYBOX, "image": IMAGE, "access_mode": self.access_mode}
        for thing in yaml.safe_load_all(client.setup(namespace=self.name, secrets=[SECRET], **options)):
            if thing["kind"] == "PersistentVolumeClaim":
                self.provide(thing)
            self.create(thing)
        wait_for(lambda: self.api.get(self.path("PersistentVolumeClaim", CLAIM))["status"]["phase"] == "Bound")

    def provide(self, claim):
        self.space.root.mkdir(parents=True)
        self.space.root.chmod(self.mode)
        spec = {
            "capacity": claim["spec"]["resources"]["requests"],
            "accessModes": [self.access_mode],
            "claimRef": {"namespace": self.name, "name": claim["metadata"]["name"]},
            "hostPath": {"path": str(self.space.root)},
        }
        self.api.create({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": self.name}, "spec": spec})

    def admitted(self, spec):
        """A pod under the project's UID. Its root is read-only, which OpenShift allows but does not impose."""
        spec = copy.deepcopy(spec)
        containers = [*spec.get("initContainers", []), *spec["containers"]]
        assert not any("runAsUser" in part.get("securityContext", {}) for part in (spec, *containers))
        spec.setdefault("securityContext", {}).update(runAsUser=self.uid, runAsGroup=0, fsGroup=self.uid)
        for container in containers:
            container.setdefault("securityContext", {})["readOnlyRootFilesystem"] = True
        return spec

    def admit(self, metadata, spec, **query):
        metadata = metadata | {"annotations": metadata.get("annotations", {}) | dict(self.annotations)}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": self.admitted(spec)}
        return self.create(pod, **query)

    def workbench(self, *command):
        """Run a command in a pod that is no pipeline's step, and has the claim for its home. Gives code and log."""
        home = "/opt/app-root/src"
        container = {
            "name": "notebook",
            "image": IMAGE,
            "command": [str(part).replace("$", "$$") for part in command],
            "workingDir": home,
            "resources": {"requests": {"cpu": "1"}},
            "env": [{"name": "HOME", "value": home}],
            "volumeMounts": [{"name": "home", "mountPath": home}, {"name": "tmp", "mountPath": "/tmp"}],
        }
        volumes = [{"name": "home", "persistentVolumeClaim": {"claimName": CLAIM}}, {"name": "tmp", "emptyDir": {}}]
        spec = {"serviceAccountName": ACCOUNT, "restartPolicy": "Never", "containers": [container], "volumes": volumes}
        self.admit({"name": "workbench"}, restricted(spec))
        return self.end_of("workbench"), self.log("workbench")

    def pods(self, selector=""):
        return self.api.items(self.path("Pod"), labelSelector=selector)

    def log(self, pod):
        return self.api.send("GET", self.path("Pod", f"{pod}/log"))

    def end_of(self, pod, seconds=300):
        """Wait for a pod's container to end, and give its exit code."""

        def ended():
            statuses = self.api.get(self.path("Pod", pod))["status"].get("containerStatuses", [])
            return statuses and statuses[0]["state"].get("terminated")

        return wait_for(ended, seconds)["exitCode"]

    def processes(self, module):
        """The processes in this project's pods that run a module."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.uids().real == self.uid and module in process.cmdline():
                    found.append(process)
        return found

    def private_files(self):
        """What a pod under another UID, such as a model server, could not read."""
        return [path for path in self.space.root.rglob("*") if not path.stat().st_mode & stat.S_IRGRP]

    def kubeconfig(self, path, account=ACCOUNT):
        """Write a file with which a user outside the cluster has the rights of the service account, and no more."""
        request = {"apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest", "spec": {}}
        token = self.api.send("POST", self.path("ServiceAccount", f"{account}/token"), request)["status"]["token"]
        cluster = {"server": SERVER, "certificate-authority": str(state() / "pki/ca.crt")}
        config = {
            "current-context": "bed",
            "clusters": [{"name": "bed", "cluster": cluster}],
            "users": [{"name": "bed", "user": {"token": token}}],
            "contexts": [{"name": "bed", "context": {"cluster": "bed", "user": "bed", "namespace": self.name}}],
        }
        path.write_text(yaml.safe_dump(config))
        return str(path)

    def account_of_pods(self):
        parts = []
        for pod in self.pods():
            name = pod["metadata"]["name"]
            parts.append(f"--- {name}: {pod['status']['phase']}")
            with contextlib.suppress(Refused):
                parts.append(brief(self.log(name)))
        return "\n".join(parts)

    def remove(self):
        self.api.delete(self.path("Job", version="batch/v1"), propagationPolicy="Background")
        self.api.delete(self.path("Pod"), gracePeriodSeconds=1)
        self.api.delete(path_of("v1", "Namespace", name=self.name))


class PlainProject(Project):
    """A namespace of upstream KFP: a new PVC is root's alone, and an administrator has steps run as 1000:1000."""

    policy, mode, annotations = "baseline", 0o755, ()

    def admitted(self, spec):
        spec = copy.deepcopy(spec)
        if spec.get("serviceAccountName") == ACCOUNT:
            spec["containers"][0]["securityContext"] |= {"runAsUser": 1000, "runAsGroup": 1000}
        return spec
