"""What the fakes for operators share: the loop over one project's jobs, their pods, and their conditions."""

import threading
import time

import requests

from tests.cluster.api import Api, Refused, wait_for


def now():
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())


def holds(job, kind):
    return any(c["type"] == kind and c["status"] == "True" for c in job.get("status", {}).get("conditions", []))


class Controller:
    """A subclass names its kind of job, and has `reconcile(job, pods)`. For queues it needs `suspension(value)`."""

    version = kind = job_label = ""

    def __init__(self, project):
        self.project, self.api = project, Api()
        self.seen_jobs = {}  # by UID, as they were first seen
        self.seen_pods = []
        self.first_seen = None
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._loop, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self._thread.join()

    def path(self, name=""):
        return self.project.path(self.kind, name, self.version)

    def jobs(self):
        return self.api.items(self.path())

    def pods(self):
        return self.project.pods(self.job_label)

    def is_clear(self):
        """No job and no running pod is left. The garbage collector must then remove the other pods."""
        if self.jobs() or any(pod["status"]["phase"] == "Running" for pod in self.pods()):
            return False

        def is_ending(pod):  # a deleted worker's init container takes its grace period, and its node never starts
            return pod["status"]["phase"] == "Pending" and "deletionTimestamp" in pod["metadata"]

        return wait_for(lambda: all(map(is_ending, self.pods())))

    def suspend(self, name, value):
        return self.api.patch(self.path(name), self.suspension(value))

    def _loop(self):
        while not self._done.wait(0.5):
            try:
                for job in self.jobs():
                    self._attend(job)
            except (Refused, requests.RequestException) as fault:  # like any controller, it tries again
                print(f"{self.kind} controller: {fault}")

    def _attend(self, job):
        metadata = job["metadata"]
        if metadata["uid"] not in self.seen_jobs:
            self.seen_jobs[metadata["uid"]] = job
            self.first_seen = self.first_seen or time.time()
        if "deletionTimestamp" not in metadata:
            pods = self.project.pods(f"{self.job_label}={metadata['name']}")
            self.reconcile(job, {pod["metadata"]["name"]: pod for pod in pods})

    def owned(self, job, metadata):
        owner = {key: job["metadata"][key] for key in ("name", "uid")}
        owner |= {"apiVersion": self.version, "kind": self.kind, "controller": True, "blockOwnerDeletion": True}
        return metadata | {"ownerReferences": [owner]}

    def create_pod(self, job, metadata, spec):
        """Operators report a refused pod in an event, and nowhere else."""
        try:
            self.seen_pods.append(self.project.admit(self.owned(job, metadata), spec))
        except Refused as refusal:
            about = {key: job["metadata"][key] for key in ("name", "namespace", "uid")}
            event = {
                "apiVersion": "v1",
                "kind": "Event",
                "metadata": {"name": f"{about['name']}.refused"},
                "involvedObject": about | {"apiVersion": self.version, "kind": self.kind},
                "type": "Warning",
                "reason": "FailedCreatePod",
                "message": f"Error creating: {refusal.message}",
                "lastTimestamp": now(),
            }
            self.project.create(event)
            raise

    def set_condition(self, job, kind, message, value=True, **status):
        if holds(job, kind) == value:
            return
        conditions = [c for c in job.get("status", {}).get("conditions", []) if c["type"] != kind]
        conditions.append(
            {
                "type": kind,
                "status": str(value),
                "reason": f"{self.kind}{kind}",
                "message": message,
                "lastTransitionTime": now(),
            }
        )
        change = {"status": {"conditions": conditions, **status}}
        job["status"] = self.api.patch(self.path(f"{job['metadata']['name']}/status"), change)["status"]
