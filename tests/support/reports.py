"""Runs' folders that are made by hand, and their reports as text."""

import json
from html.parser import HTMLParser

from tests.support.nccl_logs import log
from trainlane.settings import dump, load
from trainlane.workspace import nccl_log
from trainlane.workspace.observations import Observations, Survey
from trainlane.workspace.records import Attempt, JobSpec, Plan, RunState

MARKUP = '</pre></title>"><script>alert(1)</script><img src="http://example.invalid/x">{{ 7 * 7 }}'


class Parsed(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.links, self.pieces = set(), [], []
        self.feed(source)
        self.text = " ".join(" ".join(self.pieces).split())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href") or name.startswith("on")]

    def handle_data(self, data):
        if self.lasttag != "style":
            self.pieces.append(data)


def shown(run, pictures=0):
    parsed = Parsed(run.report.read_text())
    assert [link.partition("/")[0] for link in parsed.links] == ["data:,", *["data:image"] * pictures]
    assert not parsed.tags & {"script", "iframe"} and ("img" in parsed.tags) == bool(pictures)
    return parsed.text


def attempt(number=1, **fields):
    usual = {"stage": "train", "job": "job", "launcher": "local", "world_size": 2, "cause": "finished"}
    return Attempt(number=number, **usual | {"started": 0, "ended": 100} | fields)


def make_run(space, name="run", *overrides, attempts=None, rows=(), kinds=(), recipe="quickstart"):
    """A run's folder, with a node for each kind of NCCL log."""
    run, settings = space.run(name), load(recipe, overrides)
    run.plan.parent.mkdir(parents=True, exist_ok=True)
    Plan(owner="test", settings=settings.model_dump(mode="json")).save(run.plan)
    run.settings.write_text(dump(settings))
    run.save_state(RunState(attempts=[attempt()] if attempts is None else attempts))
    if rows:
        run.metrics.write_text("".join(json.dumps(row) + "\n" for row in rows))
    for folder in (run.attempt(item.name) for item in run.state().attempts):
        folder.path.mkdir(parents=True, exist_ok=True)
        JobSpec(stage="train", settings={}, dataset="datasets/key").save(folder.spec)
        files = Observations(folder)
        for node, kind in enumerate(kinds):
            survey = Survey(node=node, host=f"gpu{node}", label=f"gpu{node}", gpus=["H100"], expects_rdma=True)
            survey.transports = [nccl_log.transport(log(kind, node))]
            survey.save(files.survey(node))
    return run
