"""A built-in task takes one directory and one line of the registry. CONTRIBUTING.md shows this one."""

import re
import shutil

from tests.support import samples
from tests.support.command import ROOT, result, trainlane


def test_a_third_task_runs_through_the_pipeline_its_gate_and_its_report(space, digits, tmp_path):
    guide = (ROOT / "CONTRIBUTING.md").read_text()
    files = dict(re.findall(r"(?ms)^```python\n# src/(trainlane/tasks/autoencoder/\S+)\n(.*?)^```", guide))
    (line,) = re.findall(r'(?m)^```python\n( *"autoencoder": .*\n)```', guide)
    source = tmp_path / "src"
    shutil.copytree(ROOT / "src/trainlane", source / "trainlane")
    samples.write(source, files | {"trainlane/tasks/autoencoder/__init__.py": ""})
    registry = source / "trainlane/tasks/registry.py"
    registry.write_text(re.sub(r"(?m)^TASKS = .*\n", lambda start: start[0] + line, registry.read_text()))
    given = ["quickstart", "task=autoencoder", f"data.source={digits}", "cluster.nodes=1", "--workspace", space.root]
    changed = {"PYTHONPATH": str(source)}

    refusal = trainlane("run", *given, "gate.metric=accuracy", env=changed, code=2).stderr
    assert "The evaluation has psnr, loss" in refusal
    trainlane("run", *given, "gate.metric=psnr", "--name", "x", env=changed)
    ended = result(space.run("x"))
    assert ended["evaluation"]["samples"] == 31 and ended["evaluation"]["psnr"] > 0
    assert ended["gate"]["published"] == "models/quickstart/v0001"
    assert "Published: psnr" in space.run("x").report.read_text()
    card = (space.models / "quickstart/current/README.md").read_text()
    assert "pipeline_tag: image-to-image" in card and "better: higher" in card
    assert space.root / ended["dataset"]["path"] == samples.prepared(digits, space)  # one dataset serves both tasks
