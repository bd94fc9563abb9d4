"""Follows jobs through the fake API server, on a clock that the test turns."""

import pytest

from tests.support.api_server import container, ended
from trainlane.errors import TrainlaneError
from trainlane.launch import restarts
from trainlane.launch.base import job_for
from trainlane.launch.registry import launcher_for
from trainlane.settings import load
from trainlane.workspace.records import JobSpec, Outcome

CREATING = container(waiting={"reason": "ContainerCreating"})
WORKFLOW = {"apiVersion": "argoproj.io/v1alpha1", "kind": "Workflow", "name": "run", "uid": "8", "controller": True}
TRAINER = "trainer.kubeflow.org/v1alpha1"


def settings_for(*overrides):
    given = ["launcher=pytorchjob", "image=trainlane:1", "volume=work", "max_restarts=0", *overrides]
    return load("quickstart", [f"cluster.{setting}" for setting in given])


class Run:
    """A stage of a run whose nodes the test plays."""

    def __init__(self, server, space, *overrides):
        self.server, self.settings, self.folder = server, settings_for(*overrides), space.run("a")
        self.attempt = self.folder.attempt("train-1")
        self.job = job_for(self.attempt, self.settings)
        self.folder.plan.parent.mkdir(parents=True, exist_ok=True)

    def pods(self, status, generation=0):
        for node in range(self.settings.cluster.nodes):
            self.server.set_pod(node, status, generation)

    def succeed(self, attempt="train-1", generation=0):
        Outcome(finished=True).save(self.folder.attempt(attempt).outcome)
        self.pods(ended(0, "Completed"), generation)

    def start(self, poll_seconds=None):
        made = launcher_for(self.settings)
        made.poll_seconds = poll_seconds or made.poll_seconds
        spec = JobSpec(stage="train", settings=self.settings.model_dump(mode="json"), dataset="", global_batch=12)
        restarts.run_job(made, self.folder, spec)
        return [attempt.cause for attempt in self.folder.state().attempts]

    def follow(self, poll_seconds=None):
        self.start(poll_seconds)
        assert [attempt.cause for attempt in self.folder.state().attempts] == ["finished"]
        assert len(self.server.created) == 1 and not self.server.jobs

    def error(self, poll_seconds=None):
        with pytest.raises(TrainlaneError) as caught:
            self.follow(poll_seconds)
        assert len(self.server.created) == 1 and not self.server.jobs
        return str(caught.value)
