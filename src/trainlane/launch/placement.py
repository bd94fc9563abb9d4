"""How many nodes the next attempt asks for, and which machines it keeps off."""

import dataclasses
from collections import Counter

from trainlane import console
from trainlane.errors import MORE_NODES, TOO_FEW_NODES
from trainlane.launch.base import LaunchJob
from trainlane.settings import Settings
from trainlane.workspace import RunFolder
from trainlane.workspace.records import Failure, JobSpec

_BLAMES = 2


def _resized(spec: JobSpec, nodes: int) -> JobSpec:
    cluster = spec.settings["cluster"]
    return spec.model_copy(
        update={
            "settings": spec.settings | {"cluster": cluster | {"nodes": nodes}},
            "nodes_asked": cluster["nodes"],
            "then_score": spec.then_score and _resized(spec.then_score, nodes),
        }
    )


class Placement:
    def __init__(self, run: RunFolder, settings: Settings, nodes: int) -> None:
        self._run, self._asked, self._nodes = run, settings, nodes
        self._needed: set[str] = set()  # machines that are blamed, and without which the job does not fit
        self._told: set[str] = set()

    @property
    def settings(self) -> Settings:
        return self._asked.replace(cluster={"nodes": self._nodes})

    def sized(self, spec: JobSpec) -> JobSpec:
        """The global batch is the spec's own, so it stays."""
        return spec if self._nodes == self._asked.cluster.nodes else _resized(spec, self._nodes)

    def placed(self, job: LaunchJob) -> LaunchJob:
        blames = Counter(attempt.machine for attempt in self._run.state().attempts if attempt.machine)
        avoided = {machine for machine, count in blames.items() if count >= _BLAMES} - self._needed
        for machine in sorted(avoided - self._told):
            console.warn(f"leaving out the machine {machine}, where {blames[machine]} attempts have failed")
        self._told |= avoided
        return dataclasses.replace(job, avoided=tuple(sorted(avoided)))

    def adapt(self, job: LaunchJob, failure: Failure, available: int) -> str:
        """Learn from how a job ended. Gives the plan, if that changes anything."""
        if failure.code == MORE_NODES:
            self._nodes = self._asked.cluster.nodes
            return f"Asking for {self._nodes} nodes again"
        if failure.code != TOO_FEW_NODES:
            return ""
        if available >= (self._asked.cluster.min_nodes or self._nodes):
            self._nodes = available
            return f"Going on with {console.count(available, 'node')}, at the same global batch"
        self._needed.update(job.avoided)
        return f"Allowing {console.some(job.avoided)} again"
