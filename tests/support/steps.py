"""The pipeline's steps, called in this process. Its nodes are forked ranks, so a whole run takes a second or two.

Following, diagnosis and restarts are the product's own. KFP, the node command and torchrun are left out.
"""

from dataclasses import dataclass
from unittest import mock

from tests.support import ranks
from trainlane import console
from trainlane.launch import registry
from trainlane.launch.base import JobStatus, NodeStatus
from trainlane.launch.local import LocalLauncher
from trainlane.stages import download, evaluate, plan, promote, shard, train
from trainlane.workspace import RunFolder
from trainlane.workspace.layout import VARIABLE
from trainlane.workspace.records import Failure, Result


class ForkedLauncher(LocalLauncher):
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


def _pipeline(name, overrides, recipe):
    ticket = plan.plan(recipe, "\n".join(["cluster.accelerator=cpu", "cluster.nodes=1", *overrides]), name, {})
    yield "plan"
    downloads = download.download(ticket)
    yield "download"
    data = shard.shard(ticket, downloads)
    yield "shard"
    trained = train.train(ticket, downloads, data)
    yield "train"
    evaluate.evaluate(ticket, data, trained)
    yield "evaluate"
    promote.promote(ticket, data, trained)


class Stepwise(Ran):
    """A run that goes on only when asked, so that things can happen between its steps. `code` is set at its end."""

    def __init__(self, space, name, *overrides, hook=None, recipe="quickstart"):
        super().__init__(space.run(name), [])
        self.code, self.last_step = None, ""
        self._hook, self._steps = hook, _pipeline(name, overrides, recipe)

    def step(self):
        with (
            mock.patch.dict("os.environ", {VARIABLE: str(self.run.workspace.root)}),
            forked(self._hook),
            console.sent_to(self.events.append),
        ):
            try:
                self.last_step = next(self._steps)
            except StopIteration:
                self.code = 0
            except SystemExit as exit:
                self.code = exit.code

    def through(self, last_step):
        while self.last_step != last_step:
            assert self.code is None, self.said("error")
            self.step()
        return self

    def finish(self, code=0):
        while self.code is None:
            self.step()
        assert self.code == code, self.said("error")
        return self


def forked(hook=None):
    return mock.patch.dict(registry.LAUNCHERS, local=lambda _: ForkedLauncher(hook))


def run(space, name, *overrides, code=0, **options):
    return Stepwise(space, name, *overrides, **options).finish(code)
