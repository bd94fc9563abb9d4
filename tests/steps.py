"""The pipeline's steps, called in this process. Its nodes are forked ranks, so a whole run takes a second or two.

Following, diagnosis and restarts are the product's own. KFP, the node command and torchrun are left out.
"""

import contextlib
from dataclasses import dataclass
from unittest import mock

from tests import ranks
from trainlane import console
from trainlane.launch import choose
from trainlane.launch.base import JobStatus, NodeStatus
from trainlane.stages import download, evaluate, plan, promote, shard, train
from trainlane.workspace import RunFolder
from trainlane.workspace.layout import VARIABLE
from trainlane.workspace.records import Failure, Result


class ForkedLauncher:
    name = "local"
    poll_seconds = 0.02

    def __init__(self, hook):
        self._hook, self._jobs, self._cancelled = hook, {}, set()

    def submit(self, job):
        self._jobs[job.name] = ranks.fork(job.folder.path, job.settings.cluster.nodes, self._hook)

    def status(self, job):
        codes = [process.exitcode for process in self._jobs.get(job.name, [])]
        if not codes or (job.name in self._cancelled and None not in codes):
            return None
        states = {None: NodeStatus("running"), 0: NodeStatus("succeeded"), 1: NodeStatus("failed")}
        lost = [Failure(cause="lost", message="was killed", node=node) for node in range(len(codes))]
        return JobStatus([states.get(code, NodeStatus("failed", lost[node])) for node, code in enumerate(codes)])

    def logs(self, job, node):
        return ""

    def cancel(self, job):
        self._cancelled.add(job.name)
        for process in self._jobs.get(job.name, []):
            if not job.folder.save_request.exists():
                process.kill()


@dataclass
class Ran:
    run: RunFolder
    events: list

    @property
    def result(self):
        return Result.load(self.run.result)

    def said(self, kind):
        return "\n".join(event.text for event in self.events if event.kind == kind)


def run(space, name, *overrides, code=0, hook=None, recipe="quickstart"):
    ran, ended = Ran(space.run(name), []), 0
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict("os.environ", {VARIABLE: str(space.root)}))
        stack.enter_context(mock.patch.object(choose, "LocalLauncher", lambda: ForkedLauncher(hook)))
        stack.enter_context(console.sent_to(ran.events.append))
        try:
            ticket = plan.plan(recipe, "\n".join(["cluster.accelerator=cpu", "cluster.nodes=1", *overrides]), name, {})
            downloads = download.download(ticket)
            data = shard.shard(ticket, downloads)
            trained = train.train(ticket, downloads, data)
            evaluate.evaluate(ticket, data, trained)
            promote.promote(ticket, data, trained)
        except SystemExit as exit:
            ended = exit.code
    assert ended == code, ran.said("error")
    return ran
