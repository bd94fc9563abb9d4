"""Writes the README's picture of a report, from two real runs with a gate."""

import sys
import tempfile
from pathlib import Path

from PIL import Image

from tests.fabric import browser
from tests.support import steps
from trainlane.workspace import Workspace


def second_run(space):
    options = ["gate.metric=accuracy", "gate.confidence=0.95", "train.epochs=1"]
    steps.run(space, "monday", *options, "train.max_steps=70")
    return steps.run(space, "tuesday", *options, "gate.require=[macro_f1>=0.7]").run


def photograph(run, target):
    picture = run.path / "report.png"
    assert not browser.render(run.report, picture, (1200, 1152))
    Image.open(picture).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE).save(target, optimize=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        photograph(second_run(Workspace.at(folder)), Path(sys.argv[1]))
